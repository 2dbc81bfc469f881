"""What `outbox doctor` asks of a Kafka cluster. Nothing here writes a record or creates a topic."""

from fnmatch import fnmatchcase

from confluent_kafka import KafkaException, TopicCollection
from confluent_kafka.admin import AclOperation, AdminClient, ConfigResource  # type: ignore[attr-defined]

from outbox.adapters.kafka.client import Client
from outbox.adapters.kafka.errors import Diagnosis, KafkaUnavailableError, topic_problem
from outbox.adapters.kafka.settings import KafkaSettings
from outbox.adapters.kafka.transactions import Transactions, read_token
from outbox.adapters.protocol import Finding
from outbox.adapters.threads import in_thread

__all__ = ["Cluster", "check_cluster"]


class Cluster:
    """A blocking view of the cluster. Raises `KafkaUnavailableError` if it does not answer."""

    def __init__(self, settings: KafkaSettings, timeout: float) -> None:
        self._settings = settings
        self._timeout = timeout
        diagnosis = Diagnosis(settings)
        self._admin = AdminClient(diagnosis.properties() | {"allow.auto.create.topics": False})
        try:
            self._metadata = self._admin.list_topics(timeout=timeout)
        except KafkaException:
            self._admin.poll(0)
            raise diagnosis.unavailable("did not answer") from None

    def routed_topics(self) -> list[str]:
        """The visible Kafka topics that this destination's events can go to."""
        settings = self._settings
        mapped = [
            name
            for topic, name in settings.topic_map.items()
            if any(fnmatchcase(topic, pattern) for pattern in settings.topics)
        ]
        patterns = [*map(settings.kafka_topic, settings.topics), *mapped]
        return sorted(
            name
            for name in self._metadata.topics
            if not name.startswith("__") and any(fnmatchcase(name, each) for each in patterns)
        )

    def topic_findings(self) -> list[Finding]:
        named = {self._settings.kafka_topic(topic) for topic in self._settings.topics}
        names = sorted({name for name in named if "*" not in name} | {*self.routed_topics()})
        if not names:
            return []
        needed = [AclOperation.WRITE]
        if self._settings.exactly_once:
            needed.append(AclOperation.READ)
        requests = self._admin.describe_topics(
            TopicCollection(names),
            include_authorized_operations=True,
            request_timeout=self._timeout,
        )
        findings = []
        for name, request in requests.items():
            grant = f"Grant {' and '.join(each.name.title() for each in needed)} on that topic."
            try:
                topic = request.result()
            except KafkaException as failure:
                error = failure.args[0]
                if error.code() == error.TOPIC_AUTHORIZATION_FAILED:
                    findings.append(Finding(topic_problem(name, error), grant))
                elif not self._creates_topics():
                    remedy = "Create it, or name another in topic_map."
                    findings.append(Finding(topic_problem(name, error), remedy))
                continue
            # Some brokers do not say what is allowed.
            allowed = topic.authorized_operations or needed
            if lacking := [each.name.lower() for each in needed if each not in allowed]:
                problem = (
                    f"The relay is not allowed to {' or '.join(lacking)} the Kafka topic {name}"
                )
                findings.append(Finding(problem, grant))
            if leaderless := [each.id for each in topic.partitions if each.leader is None]:
                problem = f"Partitions {leaderless} of the Kafka topic {name} have no leader"
                findings.append(Finding(problem, "Bring their brokers back."))
        return findings

    def _creates_topics(self) -> bool:
        broker = ConfigResource(ConfigResource.Type.BROKER, str(min(self._metadata.brokers)))
        request = self._admin.describe_configs([broker], request_timeout=self._timeout)[broker]
        try:
            return bool(request.result()["auto.create.topics.enable"].value == "true")
        except (KafkaException, KeyError):
            return False


async def check_cluster(settings: KafkaSettings, group: str) -> list[Finding]:
    # Half, so that the cause is reported before a caller's own `timeout` ends the check.
    timeout = settings.timeout / 2
    try:
        cluster = await in_thread(Cluster, settings, timeout)
    except KafkaUnavailableError as error:
        remedy = "Check bootstrap_servers, and the security properties in `producer`."
        return [Finding(str(error), remedy)]
    findings = await in_thread(cluster.topic_findings)
    if settings.exactly_once:
        topics = [] if findings else cluster.routed_topics()
        findings += await _try_transaction(settings, group, topics, timeout)
    return findings


async def _try_transaction(
    settings: KafkaSettings, group: str, topics: list[str], timeout: float
) -> list[Finding]:
    # The destination's own id would fence the running relay.
    client = Client(settings, 1, f"{group}-doctor")
    transactions = Transactions(client, group, timeout)
    remedy = "Grant Write on transactional ids with the prefix outbox-."
    try:
        await transactions.fence()
        remedy = "Grant Read on groups with the prefix outbox-."
        if topics:
            # This waits for the group's coordinator, without which storing a token would hang.
            await in_thread(read_token, settings.model_copy(update={"timeout": timeout}), group)
            transactions.begin()
            try:
                await transactions.add_token(topics[0], "doctor")
            finally:
                await transactions.abort()
    except KafkaUnavailableError as error:
        return [Finding(str(error), remedy)]
    finally:
        client.close()
    return []
