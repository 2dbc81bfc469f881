"""The value and headers of an event's record, in each format."""

from collections.abc import Callable

from outbox.schemas import cloudevents
from outbox.schemas.message import Message

__all__ = ["Encoder", "encoder"]

# The client copies a dict of bytes faster than any other form of headers.
Headers = dict[str, bytes]
Encoder = Callable[[Message], tuple[bytes | None, Headers]]


def encoder(format: str, source: str) -> Encoder:
    encoded_source = source.encode()

    # Spelt out because it runs for every event. A test holds it to `cloudevents.attributes`.
    def binary(message: Message) -> tuple[bytes | None, Headers]:
        _, _, topic, _, id, type, time, payload, content, extra, schema, trace, _, _, replay = (
            message
        )
        headers = {
            "ce_specversion": b"1.0",
            "ce_id": id.encode(),
            "ce_source": encoded_source,
            "ce_type": (type or topic).encode(),
            "ce_time": time.encode(),
        }
        if content:
            headers["content-type"] = content.encode()
        if schema:
            headers["ce_dataschema"] = schema.encode()
        if extra or trace or replay:
            return payload, _with_passed_on(message, headers)
        return payload, headers

    def structured(message: Message) -> tuple[bytes | None, Headers]:
        # An envelope would stop a tombstone from deleting its key.
        if message.payload is None:
            return binary(message)
        headers = _with_passed_on(message, {"content-type": cloudevents.STRUCTURED.encode()})
        return cloudevents.structured(message, source), headers

    def debezium(message: Message) -> tuple[bytes | None, Headers]:
        return message.payload, _with_passed_on(message, {"id": message.id.encode()})

    return {"binary": binary, "cloudevents": structured, "debezium": debezium}[format]


def _with_passed_on(message: Message, headers: Headers) -> Headers:
    if message.headers_json:
        headers = {name: value.encode() for name, value in message.headers.items()} | headers
    if message.traceparent and "traceparent" not in headers:
        headers["traceparent"] = message.traceparent.encode()
        if message.tracestate:
            headers["tracestate"] = message.tracestate.encode()
    if message.replay:
        headers["outbox-replay"] = b"%d" % message.replay
    return headers
