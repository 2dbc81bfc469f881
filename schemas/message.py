"""A stored event, as adapters receive it."""

from typing import NamedTuple

import orjson

__all__ = ["JSON", "LANES", "Message"]

JSON = "application/json"
LANES = 32


class Message(NamedTuple):
    """One event on its way to one destination. Every resend of it has equal fields."""

    seq: int
    lane: int
    topic: str
    key: str | None
    id: str
    type: str | None
    time: str
    """When it was written, in RFC 3339 form and UTC."""
    payload: bytes | None
    """The exact bytes that were emitted. None is a tombstone."""
    content_type: str | None
    headers_json: str | None = None
    dataschema: str | None = None
    traceparent: str | None = None
    tracestate: str | None = None
    deliver_at: float | None = None
    replay: int = 0
    """The number of the replay that is sending it, or 0."""

    @property
    def headers(self) -> dict[str, str]:
        """The headers given to `emit`."""
        return orjson.loads(self.headers_json) if self.headers_json else {}
