"""The demo's Kafka topic, on librdkafka's embedded broker or on a real one."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from outbox.errors import OutboxError

__all__ = ["Topic", "embedded_topic", "real_topic"]

_TIMEOUT = 15


@dataclass(frozen=True)
class Topic:
    bootstrap_servers: str
    name: str

    def read(self) -> list[bytes]:
        """Return every record's value, in order within each partition."""
        consumer = Consumer(
            {
                "bootstrap.servers": self.bootstrap_servers,
                "group.id": self.name,
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "fetch.wait.max.ms": 10,
            }
        )
        values = []
        try:
            unfinished = set(consumer.list_topics(self.name, _TIMEOUT).topics[self.name].partitions)
            consumer.assign([TopicPartition(self.name, n, OFFSET_BEGINNING) for n in unfinished])
            while unfinished and (record := consumer.poll(_TIMEOUT)) is not None:
                if (error := record.error()) is None:
                    values.append(record.value() or b"")
                elif error.code() == KafkaError._PARTITION_EOF:
                    unfinished -= {record.partition()}
                else:
                    raise OutboxError(f"Kafka would not give back {self.name}: {error.str()}")
        finally:
            consumer.close()
        return values


@contextmanager
def embedded_topic() -> Iterator[Topic]:
    # The broker lives as long as the client that hosts it.
    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = host.list_topics("orders", _TIMEOUT).brokers.values()
    yield Topic(f"{broker.host}:{broker.port}", "orders")


@contextmanager
def real_topic(bootstrap_servers: str) -> Iterator[Topic]:
    """Create a topic with a unique name, and delete it afterwards."""
    name = f"outbox-demo-{uuid.uuid4().hex[:8]}"
    admin = AdminClient({"bootstrap.servers": bootstrap_servers, "log_level": 0})
    try:
        admin.create_topics([NewTopic(name, 3)], request_timeout=_TIMEOUT)[name].result()
    except KafkaException as error:
        raise OutboxError(
            f"Cannot create a topic at {bootstrap_servers!r}: {error.args[0].str()}. Give --kafka "
            "the host:port of a broker without TLS or SASL, or leave it out for the embedded one."
        ) from error
    try:
        yield Topic(bootstrap_servers, name)
    finally:
        admin.delete_topics([name], request_timeout=_TIMEOUT)[name].exception()
