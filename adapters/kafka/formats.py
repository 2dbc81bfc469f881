"""The value and headers of an event's record, in each format."""

from collections.abc import Callable

from outbox.schemas import cloudevents
from outbox.schemas.message import Message

__all__ = ["Encoder", "encoder"]

# The client encodes a dict of strings faster than any other form of headers.
Headers = dict[str, str]
Encoder = Callable[[Message], tuple[bytes | None, Headers]]


def encoder(format: str, source: str) -> Encoder:
    # Spelt out because it runs for every event. A test holds it to `cloudevents.attributes`.
    def binary(message: Message) -> tuple[bytes | None, Headers]:
        _, _, topic, _, id, type, time, payload, content, extra, schema, trace, state, _, replay = (
            message
        )
        headers = {
            "ce_specversion": "1.0",
            "ce_id": id,
            "ce_source": source,
            "ce_type": type or topic,
            "ce_time": time,
        }
        if content:
            headers["content-type"] = content
        if schema:
            headers["ce_dataschema"] = schema
        if extra or state or replay:
            return payload, _with_passed_on(message, headers)
        if trace:
            headers["traceparent"] = trace
        return payload, headers

    def structured(message: Message) -> tuple[bytes | None, Headers]:
        # An envelope would stop a tombstone from deleting its key.
        if message.payload is None:
            return binary(message)
        headers = _with_passed_on(message, {"content-type": cloudevents.STRUCTURED})
        return cloudevents.structured(message, source), headers

    def debezium(message: Message) -> tuple[bytes | None, Headers]:
        return message.payload, _with_passed_on(message, {"id": message.id})

    return {"binary": binary, "cloudevents": structured, "debezium": debezium}[format]


def _with_passed_on(message: Message, headers: Headers) -> Headers:
    if message.headers_json:
        headers = message.headers | headers
    if message.traceparent and "traceparent" not in headers:
        headers["traceparent"] = message.traceparent
        if message.tracestate:
            headers["tracestate"] = message.tracestate
    if message.replay:
        headers["outbox-replay"] = str(message.replay)
    return headers
