"""A Kafka destination's settings, and the librdkafka properties that they give."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

from confluent_kafka import KafkaException, Producer, consistent, fnv1a, murmur2
from pydantic import Field, SecretStr, field_validator

from outbox.adapters.settings import DestinationSettings
from outbox.schemas.event import is_topic

__all__ = ["KafkaSettings"]

_DEFAULTS = {
    "client.id": "outbox-relay",
    # Batches are flushed when complete, so this only shapes requests while one is being produced.
    "linger.ms": "5",
    # Well below a topic's default limit, which applies to the whole batch.
    "batch.size": "524288",
    # The topic's own limit decides.
    "message.max.bytes": "104857600",
    "socket.nagle.disable": "true",
    # Every transaction's first requests are refused until the previous one has been written out.
    "retry.backoff.ms": "5",
    "reconnect.backoff.max.ms": "2000",
    "topic.metadata.propagation.max.ms": "1000",
    "log_level": "0",
}

_DURABLE = "an event counts as sent only once every in-sync replica has it"
_ORDERED = "a later event could overtake one that failed"
_NO_EXPIRY = f"{_ORDERED}; the destination's `timeout` bounds the wait"
_MANAGED = "the relay sets it"
_MOST_RETRIES = ("2147483647",)
_GUARDED: dict[str, tuple[tuple[str, ...], str]] = {
    "acks": (("all", "-1"), _DURABLE),
    "request.required.acks": (("all", "-1"), _DURABLE),
    "enable.idempotence": (("true",), _ORDERED),
    "enable.gapless.guarantee": (("true",), _ORDERED),
    "queuing.strategy": (("fifo",), _ORDERED),
    "retries": (_MOST_RETRIES, _NO_EXPIRY),
    "message.send.max.retries": (_MOST_RETRIES, _NO_EXPIRY),
    "message.timeout.ms": (("0",), _NO_EXPIRY),
    "delivery.timeout.ms": (("0",), _NO_EXPIRY),
    "transactional.id": ((), "`exactly_once = true` turns transactions on"),
    "bootstrap.servers": ((), "the brokers belong in `bootstrap_servers`"),
    "metadata.broker.list": ((), "the brokers belong in `bootstrap_servers`"),
    "delivery.report.only.error": ((), _MANAGED),
    "default.topic.config": ((), "topic properties go directly in `producer`"),
    "test.mock.num.brokers": ((), "events would go to a broker in memory, and be lost"),
}

# The `_random` forms differ only for records without a key, which are spread by their id.
_PARTITIONERS = {
    f"{function.__name__}{suffix}": function
    for function in (murmur2, consistent, fnv1a)
    for suffix in ("", "_random")
}
_ALIASES = {"queue.buffering.max.ms": "linger.ms", "compression.codec": "compression.type"}
_SECRET = re.compile(r"password|passphrase|secret|key\.pem|jaas|oauthbearer\.config")
_ADDRESS = re.compile(r"(\w+://)?([\w.-]+|\[[\w:.%]+\])(:\d{1,5})?")


class KafkaSettings(DestinationSettings):
    bootstrap_servers: str
    format: Literal["binary", "cloudevents", "debezium"] = "binary"
    topic_template: str | None = None
    """The Kafka topic, with `{topic}` for the event's."""
    topic_map: dict[str, str] = Field(default_factory=dict)
    """Kafka topics by event topic. It comes before the template."""
    exactly_once: bool = False
    producer: dict[str, SecretStr | str] = Field(default_factory=dict)

    def kafka_topic(self, topic: str) -> str:
        default = "outbox.event.{topic}" if self.format == "debezium" else "{topic}"
        template = self.topic_template or default
        return self.topic_map.get(topic) or template.replace("{topic}", topic)

    def properties(self) -> dict[str, Any]:
        """What every client of this destination is made with, secrets included."""
        given = {name: _text(value) for name, value in self.producer.items()}
        return _DEFAULTS | given | {"bootstrap.servers": self.bootstrap_servers}

    @property
    def partitioner(self) -> Callable[[bytes, int], int]:
        return _PARTITIONERS[self.properties().get("partitioner", "murmur2")]

    def redact(self, text: str) -> str:
        for value in self.producer.values():
            if isinstance(value, SecretStr) and value.get_secret_value():
                text = text.replace(value.get_secret_value(), "***")
        return text

    @field_validator("bootstrap_servers", mode="before")
    @classmethod
    def _check_servers(cls, servers: object) -> str:
        listed = servers if isinstance(servers, list) else str(servers).split(",")
        addresses = [str(address).strip() for address in listed]
        if not addresses or not all(map(_ADDRESS.fullmatch, addresses)):
            raise ValueError('write the brokers as "host:port", with commas between them')
        return ",".join(addresses)

    @field_validator("topic_template")
    @classmethod
    def _check_template(cls, template: str) -> str:
        if not is_topic(template.replace("{topic}", "x")):
            raise ValueError(
                f"{template!r} gives no Kafka topic: use letters, digits, '.', '_' and '-', "
                "with {topic} for the event's topic"
            )
        return template

    @field_validator("topic_map", mode="before")
    @classmethod
    def _check_map(cls, table: object) -> dict[str, Any]:
        names = dict(_dotted(table))
        for name in (*names, *names.values()):
            if not is_topic(str(name)):
                raise ValueError(
                    f"{name!r} is not a topic: use letters, digits, '.', '_' and '-'. "
                    "To rename many topics at once, use topic_template"
                )
        return names

    @field_validator("producer", mode="before")
    @classmethod
    def _check_properties(cls, table: object) -> dict[str, SecretStr | str]:
        properties = {_ALIASES.get(name, name): _text(value) for name, value in _dotted(table)}
        # librdkafka also takes a topic's properties under this prefix.
        for name in [name for name in properties if name.removeprefix("topic.") in _GUARDED]:
            allowed, why = _GUARDED[name.removeprefix("topic.")]
            if properties.pop(name).lower() not in allowed:
                other = f" to anything but {allowed[0]}" if allowed else ""
                raise ValueError(f"{name} cannot be set{other}: {why}. Remove it")
        if properties.get("partitioner", "murmur2") not in _PARTITIONERS:
            raise ValueError(
                f"partitioner must keep a key in one partition: use {', '.join(_PARTITIONERS)}"
            )
        for name, value in properties.items():
            _check_property(name, value)
        return {
            name: SecretStr(value) if _SECRET.search(name) else value
            for name, value in properties.items()
        }


def _dotted(table: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """TOML reads an unquoted `linger.ms` as a table within a table."""
    if not isinstance(table, dict):
        raise ValueError('write a table, such as { "name" = "value" }')
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _text(value: object) -> str:
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _check_property(name: str, value: str) -> None:
    if name.endswith("_cb") or name in ("logger", "on_delivery"):
        raise ValueError(f"{name} takes a Python object, so it cannot be set here. Remove it")
    # Properties are applied in order. An unknown last one stops short of starting a client.
    stop = "outbox.end.of.properties"
    try:
        Producer({name: value, stop: ""})
    except KafkaException as error:
        problem = error.args[0].str()
        if stop not in problem:
            shown = problem.replace(value, "***") if value and _SECRET.search(name) else problem
            raise ValueError(f"{shown}. See librdkafka's CONFIGURATION.md") from None
