"""An event as its consumer sees it, read back from any of the wire formats."""

import hmac
import time
from base64 import b64decode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Protocol

import orjson

from outbox.errors import ConfigError, InvalidMessageError, SignatureError
from outbox.schemas.cloudevents import STRUCTURED
from outbox.schemas.event import is_reserved_header
from outbox.schemas.message import JSON
from outbox.schemas.webhooks import Signer

__all__ = ["KafkaMessage", "ReceivedEvent", "from_kafka", "from_webhook"]

WebhookFormat = Literal["standard", "cloudevents", "raw"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReceivedEvent:
    """A field that the wire format does not carry is None."""

    id: str
    topic: str | None = None
    key: str | None = None
    type: str | None = None
    time: datetime | None = None
    source: str | None = None
    payload: bytes | None = field(default=None, repr=False)
    content_type: str | None = None
    dataschema: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    traceparent: str | None = None
    tracestate: str | None = None
    deliver_at: datetime | None = None
    replayed: bool = False

    def json(self) -> Any:
        """The payload, parsed. None for a tombstone."""
        with _reading(f"The payload of event {self.id!r:.80}"):
            return None if self.payload is None else orjson.loads(self.payload)


class KafkaMessage(Protocol):
    """A message from confluent-kafka."""

    def error(self) -> Any: ...
    def topic(self) -> Any: ...
    def key(self) -> Any: ...
    def value(self) -> Any: ...
    def headers(self) -> Any: ...


def from_kafka(message: KafkaMessage) -> ReceivedEvent:
    """Reads a message in the default, `cloudevents` or `debezium` format."""
    if message.error():
        raise InvalidMessageError(f"Kafka reported an error, not a message: {message.error()}")
    headers = {name: _text(value) for name, value in message.headers() or () if value is not None}
    fields = _transport_fields(headers)
    fields |= {"topic": message.topic(), "payload": message.value()}
    if message.key() is not None:
        fields["key"] = _text(message.key())
    with _reading("The Kafka message"):
        if "ce_id" in headers:
            fields |= _attributes({k[3:]: v for k, v in headers.items() if k.startswith("ce_")})
        elif headers.get("content-type", "").startswith(STRUCTURED):
            fields |= _structured(message.value())
        elif "id" in headers:
            fields |= {"id": fields["headers"].pop("id"), "type": headers.get("type")}
        if not fields.get("id"):
            raise ValueError("it has no event id, in a ce_id or id header or in an envelope")
        return ReceivedEvent(**fields)


def from_webhook(
    headers: Mapping[str, str],
    body: bytes,
    *,
    secrets: str | Iterable[str],
    format: WebhookFormat = "standard",
    tolerance: float = 300,
) -> ReceivedEvent:
    """Verifies a request's signature and age, and reads it. `body` is its raw bytes.

    Any one of `secrets` will do. `format` is the destination's: no signed part of a request says
    which it is.
    """
    if format not in ("standard", "cloudevents", "raw"):
        raise ConfigError(f"{format!r} is not a webhook format: use standard, cloudevents or raw.")
    if not isinstance(body, bytes | bytearray):
        raise ConfigError("Pass the request's raw bytes as the body. The signature covers those.")
    headers = {name.lower(): value for name, value in headers.items()}
    _verify(headers, body, [secrets] if isinstance(secrets, str) else list(secrets), tolerance)
    fields = _transport_fields(headers)
    with _reading(f"The webhook's body, in the {format} format,"):
        if format == "standard":
            envelope = orjson.loads(body)
            fields |= _attributes({"type": envelope["type"], "time": envelope.get("timestamp")})
            fields |= _data(envelope, body)
        elif format == "cloudevents":
            fields |= _structured(body)
        else:
            fields["payload"] = bytes(body) or None
        fields["id"] = headers["webhook-id"]
        return ReceivedEvent(**fields)


def _verify(headers: Mapping[str, str], body: bytes, secrets: list[str], tolerance: float) -> None:
    if not secrets:
        raise ConfigError("Pass at least one secret to verify webhooks with.")
    try:
        signer = Signer(secrets)
    except ValueError as error:
        raise ConfigError(f"Cannot verify webhooks: {error}.") from None
    id, timestamp, signatures = (
        headers.get(f"webhook-{part}", "") for part in ("id", "timestamp", "signature")
    )
    # A dot in the id would let the start of a signed body pass as part of the id.
    if not (id and "." not in id and id.isascii() and timestamp.isascii() and signatures.isascii()):
        raise SignatureError("The request has no valid webhook-id, -timestamp and -signature.")
    expected = signer.sign(id, timestamp, bytes(body)).split()
    if not any(hmac.compare_digest(a, b) for a in signatures.split() for b in expected):
        raise SignatureError("No signature matches. Check the secret, and pass the raw body.")
    if not (timestamp.isdigit() and abs(time.time() - float(timestamp)) <= tolerance):
        raise SignatureError(
            f"The request was signed more than {tolerance:g} s from now. "
            "It is a repeat of an old one, or a clock is wrong."
        )


def _transport_fields(headers: Mapping[str, str]) -> dict[str, Any]:
    return {
        "headers": {name: value for name, value in headers.items() if not is_reserved_header(name)},
        "content_type": headers.get("content-type"),
        "traceparent": headers.get("traceparent"),
        "tracestate": headers.get("tracestate"),
        "replayed": "outbox-replay" in headers,
    }


def _attributes(given: Mapping[str, Any]) -> dict[str, Any]:
    names = {"datacontenttype": "content_type", "partitionkey": "key"}
    same = ("id", "type", "source", "time", "dataschema", "traceparent", "tracestate")
    fields = {names.get(n, n): given[n] for n in (*same, *names) if given.get(n) is not None}
    if not all(isinstance(value, str) for value in fields.values()):
        raise ValueError("an attribute is not a string")
    if "time" in fields:
        fields["time"] = datetime.fromisoformat(fields["time"])
    return fields


def _structured(body: bytes) -> dict[str, Any]:
    envelope = orjson.loads(body)
    if not isinstance(envelope, dict) or "specversion" not in envelope:
        raise ValueError("it is not a CloudEvent")
    return _data(envelope, body) | _attributes(envelope)


def _data(envelope: Mapping[str, Any], body: bytes) -> dict[str, Any]:
    if "data_base64" in envelope:
        return {"payload": b64decode(envelope["data_base64"], validate=True), "content_type": None}
    if envelope.get("data") is None:
        return {"payload": None, "content_type": None}
    # The relay puts `data` last, after strings only. Cutting it out keeps every digit of it.
    exact = bytes(body).partition(b',"data":')[2][:-1]
    try:
        is_exact = orjson.loads(exact) == envelope["data"]
    except orjson.JSONDecodeError:
        is_exact = False
    return {"payload": exact if is_exact else orjson.dumps(envelope["data"]), "content_type": JSON}


def _text(value: bytes | str) -> str:
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InvalidMessageError(f"{what} cannot be read: it has no {error}.") from None
    except (ValueError, TypeError) as error:
        raise InvalidMessageError(f"{what} cannot be read: {error}.") from None
