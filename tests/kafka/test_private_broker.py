"""Outages, credentials and ACLs, on a broker behind a proxy and with an authorizer."""

import tomllib
import uuid

import psycopg
import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

import outbox.migrations
from outbox.adapters import Retry, Unavailable
from tests.kafka.support import (
    Driver,
    arrived,
    emit_series,
    expected,
    first_arrivals,
    message,
    relay_config,
    states,
    wait_for_states,
)
from tests.rig import wait_until
from tests.rig.docs import ROOT, code_block
from tests.rig.kafka import KafkaCluster
from tests.rig.proxy import Proxy
from tests.rig.tls import Authority

PASSWORD = "s3cret-of-the-relay"


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """Clients reach its plain listener, where everything is allowed, through `broker.link`."""
    certificate = Authority(tmp_path_factory.mktemp("tls")).issue()
    cluster = KafkaCluster(
        listeners={"SECURE": "SASL_SSL"},
        tls=certificate,
        scram={"relay": PASSWORD},
        properties={
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "auto.create.topics.enable": "true",
        },
    )
    with Proxy(cluster.bootstrap_servers) as link:
        cluster.advertise(cluster.brokers[0], link.port)
        cluster.link, cluster.certificate = link, certificate
        with cluster:
            yield cluster


@pytest.fixture
def link(broker):
    yield broker.link
    broker.link.restore()


@pytest.fixture
def grant(broker):
    """Gives the user `relay` these (resource, name, operation) rights and no others."""

    def grant_only(*rights):
        any_acl = AclBindingFilter(
            *(ResourceType.ANY, None, ResourcePatternType.ANY, None, None),
            *(AclOperation.ANY, AclPermissionType.ANY),
        )
        broker.admin.delete_acls([any_acl])[any_acl].result()
        acls = [
            AclBinding(
                *(resource, name, ResourcePatternType.PREFIXED, "User:relay", "*"),
                *(operation, AclPermissionType.ALLOW),
            )
            for resource, name, operation in rights
        ]
        for request in broker.admin.create_acls(acls).values():
            request.result()
        wait_until(lambda: set(broker.admin.describe_acls(any_acl).result()) == set(acls))

    return grant_only


def documented_rights(topic, *, exactly_once):
    resources = {"Topic": "TOPIC", "TransactionalId": "TRANSACTIONAL_ID", "Group": "GROUP"}
    lines = (ROOT / "docs/kafka.md").read_text().splitlines()
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]
    return [
        (resources[row[0]], row[1].partition("`")[2] or topic, row[2].upper())
        for row in rows
        if row and row[0] in resources and (exactly_once or row[3] == "Always")
    ]


def credentials(broker, password=PASSWORD):
    text = code_block("docs/kafka.md", "SASL_SSL").replace("${KAFKA_PASSWORD}", password)
    text = text.replace("${KAFKA_CA_FILE}", str(broker.certificate.ca))
    return tomllib.loads(text)["destinations"]["secure"]["producer"]


def secure_driver(broker, password=PASSWORD, **options):
    return Driver(broker.address("SECURE"), producer=credentials(broker, password), **options)


@pytest.mark.parametrize("exactly_once", [False, True])
def test_the_documented_acls_deliver_over_scram_and_tls_from_postgresql_over_tls(
    broker, grant, new_postgres, relays, exactly_once
):
    topic = broker.create_topic()
    grant(*documented_rights(topic, exactly_once=exactly_once))
    url = new_postgres(tls=broker.certificate).create_database()
    url += f"?sslmode=verify-full&sslrootcert={broker.certificate.ca}"
    outbox.migrations.migrate(url, schema="outbox")
    producer = credentials(broker) | {"debug": "security,conf"}
    config = relay_config(
        url, broker.address("SECURE"), topic, producer=producer, exactly_once=exactly_once
    )
    with psycopg.connect(url, autocommit=True) as sql:
        events = emit_series(sql, topic, 30)
        relay = relays.start(config | {"log_level": "debug"})
        wait_for_states(sql, sent=30)
        sessions = """SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
                      WHERE pid <> pg_backend_pid() AND backend_type = 'client backend'"""
        assert sql.execute(sessions).fetchall() == [(True,)]
    assert arrived(broker.wait_for(topic, 30)) == expected(events)
    assert "librdkafka" in relay.log
    assert PASSWORD not in relay.log


def test_the_check_names_each_missing_acl_and_writes_nothing(broker, grant):
    topic = broker.create_topic()
    rights = documented_rights(topic, exactly_once=True)
    remedies = ["Write and Read on that topic"] * 2 + ["transactional ids", "groups"]
    with secure_driver(broker, topics=[topic], exactly_once=True, timeout="60s") as driver:
        for missing, remedy in zip(rights, remedies, strict=True):
            grant(*(right for right in rights if right != missing))
            (finding,) = driver.check()
            assert remedy in finding.remedy, finding
        grant(*rights)
        assert driver.check() == []
    assert broker.read(topic, isolation="read_uncommitted") == []


def test_doctor_shows_a_missing_acl(broker, grant, db, relays, cli):
    topic = broker.create_topic()
    grant(*documented_rights(topic, exactly_once=True)[:-1])
    config = relay_config(
        db, broker.address("SECURE"), topic, producer=credentials(broker), exactly_once=True
    )
    result = cli("doctor", "--config", relays.write_config(config))
    assert result.returncode == 1
    assert "Grant Read on groups" in " ".join(result.stdout.split())


def test_forbidden_topics_fail_blamelessly_while_others_flow(broker, grant):
    good, hidden, read_only = (broker.create_topic() for _ in range(3))
    grant(("TOPIC", good, "WRITE"), ("TOPIC", read_only, "READ"))
    topics = [hidden, read_only, good]
    messages = [message(topics[n % 3], str(n)) for n in range(90)]
    with secure_driver(broker) as driver:
        failures = driver.send_batch(messages)
    assert failures == {
        index: Retry(
            f"The relay is not allowed to write to the Kafka topic {event.topic}", blameless=True
        )
        for index, event in enumerate(messages)
        if event.topic != good
    }
    assert arrived(broker.read(good)) == expected(messages[2::3])


def test_a_wrong_password_is_an_outage_with_its_cause(broker):
    with secure_driver(broker, "wrong-password", timeout="3s") as driver:
        (failure,) = driver.send_batch([message("orders")]).values()
        (finding,) = driver.check()
    assert isinstance(failure, Unavailable)
    for text in failure.reason, finding.problem:
        assert "Authentication failed" in text
        assert "wrong-password" not in text


def test_a_broker_that_creates_topics_does_so_for_an_event_but_not_for_the_check(broker):
    topic = f"new-{uuid.uuid4().hex}"
    with Driver(broker.bootstrap_servers, topics=[topic]) as driver:
        assert driver.check() == []
        assert topic not in broker.admin.list_topics().topics
        event = message(topic)
        wait_until(lambda: driver.send_batch([event]) == {}, interval=0.2)
    assert arrived(broker.read(topic)) == expected([event])


@pytest.mark.parametrize("exactly_once", [False, True])
def test_a_broker_that_stalls_past_the_timeout_gets_the_same_events_in_order(
    broker, db, sql, relays, exactly_once
):
    topic = broker.create_topic()
    relays.start(
        relay_config(db, broker.bootstrap_servers, topic, timeout="2s", exactly_once=exactly_once)
    )
    events = emit_series(sql, topic, 20)
    wait_for_states(sql, sent=20)

    broker.brokers[0].pause()
    try:
        events += emit_series(sql, topic, 100)
        problem = "SELECT max(problem) FROM outbox.lease"
        assert "Kafka at" in wait_until(lambda: sql.execute(problem).fetchone()[0])
        events += emit_series(sql, topic, 100)
        assert states(sql) == {"sent": 20, "pending": 200}
    finally:
        broker.brokers[0].resume()
    wait_for_states(sql, sent=220)
    records = broker.wait_for(topic, 220)
    assert (arrived if exactly_once else first_arrivals)(records) == expected(events)
    assert sql.execute("SELECT max(attempts) FROM outbox.event_state").fetchone() == (0,)


def test_records_whose_replies_are_lost_are_not_acknowledged(broker, link):
    topic = broker.create_topic()
    messages = [message(topic, str(n % 5)) for n in range(60)]
    with Driver(link.url, timeout="2s") as driver:
        wait_until(lambda: driver.send_batch(messages[:10]) == {})
        link.freeze(replies_only=True)
        failures = driver.send_batch(messages[10:])
        link.restore()
        assert sorted(failures) == list(range(50))
        assert {type(failure) for failure in failures.values()} == {Unavailable}
        wait_until(lambda: driver.send_batch(messages[10:]) == {})
    assert first_arrivals(broker.read(topic)) == expected(messages)
