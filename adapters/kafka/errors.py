"""What the client's errors mean, in words that an operator can act on."""

import logging
from typing import Any

from confluent_kafka import KafkaError

from outbox.adapters.kafka.settings import KafkaSettings
from outbox.errors import OutboxError

__all__ = ["Diagnosis", "KafkaUnavailableError", "is_about_topic", "topic_problem"]

logger = logging.getLogger("outbox.relay.kafka")

_MISSING = {
    # Given to the records queued for a partition when its topic is deleted.
    KafkaError._DESTROY,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
}
# The broker's ways of saying that it no longer accepts this producer.
_ABOUT_PRODUCER = {
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.DUPLICATE_SEQUENCE_NUMBER,
    KafkaError.INVALID_PRODUCER_EPOCH,
    KafkaError.INVALID_PRODUCER_ID_MAPPING,
    KafkaError.INVALID_TXN_STATE,
    KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER,
    KafkaError.PRODUCER_FENCED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    KafkaError.UNKNOWN_PRODUCER_ID,
}


class KafkaUnavailableError(OutboxError):
    """The cluster takes nothing from this producer."""


class Diagnosis:
    """Remembers a client's last error, which says more than the timeout that follows it."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._last: str | None = None

    def properties(self) -> dict[str, Any]:
        """The destination's properties, for a client that reports here."""
        return self._settings.properties() | {"error_cb": self.note, "logger": self}

    def log(self, _level: int, template: str, *arguments: object) -> None:
        """Takes librdkafka's log, which calls a refused record fatal."""
        logger.debug("librdkafka: %s", self._settings.redact(template % arguments))

    def note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last = error.str()

    def forget(self) -> None:
        self._last = None

    def unavailable(self, what: str) -> KafkaUnavailableError:
        cause = f": {self._last}" if self._last else ""
        text = f"Kafka at {self._settings.bootstrap_servers} {what}{cause}"
        return KafkaUnavailableError(self._settings.redact(text))


def is_about_topic(error: KafkaError) -> bool:
    code = error.code()
    if code in _MISSING:
        return True
    return code >= KafkaError.UNKNOWN and code not in _ABOUT_PRODUCER


def topic_problem(topic: str, error: KafkaError) -> str:
    if error.code() in _MISSING:
        return f"The Kafka topic {topic} does not exist"
    if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
        return f"The relay is not allowed to write to the Kafka topic {topic}"
    return f"The Kafka topic {topic} takes no records: {error.str()}"
