"""An event as a CloudEvent 1.0: its attributes, and the structured JSON encoding."""

import orjson

from outbox.schemas.embedding import data_members
from outbox.schemas.message import Message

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
    return orjson.dumps(attributes(message, source) | data_members(message))
