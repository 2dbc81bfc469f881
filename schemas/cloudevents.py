"""An event as a CloudEvent 1.0: its attributes, and the structured JSON encoding."""

from base64 import b64encode

import orjson

from outbox.schemas.message import JSON, Message

__all__ = ["STRUCTURED", "attributes", "structured"]

STRUCTURED = "application/cloudevents+json"


def attributes(message: Message, source: str) -> dict[str, str]:
    """The attributes that are set, by their bare names. The topic stands in for a missing type."""
    every = {
        "specversion": "1.0",
        "id": message.id,
        "source": source,
        "type": message.type or message.topic,
        "time": message.time,
        "datacontenttype": message.content_type,
        "dataschema": message.dataschema,
        "partitionkey": message.key,
        "traceparent": message.traceparent,
        "tracestate": message.tracestate,
    }
    return {name: value for name, value in every.items() if value}


def structured(message: Message, source: str) -> bytes:
    """The whole event as JSON. A JSON payload is embedded byte for byte, any other as base64."""
    event: dict[str, object] = {**attributes(message, source)}
    if message.payload is not None:
        if message.content_type == JSON:
            event["data"] = orjson.Fragment(message.payload)
        else:
            event["data_base64"] = b64encode(message.payload).decode()
    return orjson.dumps(event)
