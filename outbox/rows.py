"""Turns an event into its row. Everything that can be refused is refused here, before any SQL.

Ids, lanes and lock numbers are stored or shared with other writers. They must never change, and
must match migrations/versions/0001_emit.sql.
"""

import os
import time
from datetime import datetime
from hashlib import sha256
from typing import NamedTuple

from outbox.errors import InvalidEventError
from outbox.schemas.event import (
    Event,
    check_label,
    check_topic,
    encode_headers,
    key_text,
    utc_time,
)
from outbox.schemas.message import LANES
from outbox.schemas.payload import encode_payload
from outbox.schemas.registry import SchemaRegistry

__all__ = ["COLUMN_COUNT", "Row", "TraceHeaders", "build_row"]

TraceHeaders = tuple[str | None, str | None]

_VERSION_AND_VARIANT = 0xF << 76 | 0b11 << 62
_VERSION_7 = 7 << 76 | 0b10 << 62
_VERSION_8 = 8 << 76 | 0b10 << 62


class Row(NamedTuple):
    """The columns of `event` that a writer fills, and then how to write them."""

    id: bytes
    lane: int
    topic: str
    key: str | None
    type: str | None
    content_type: str | None
    dataschema: str | None
    traceparent: str | None
    tracestate: str | None
    headers: str | None
    deliver_at: datetime | None
    payload: bytes | None
    may_exist: bool
    lock: int | None


COLUMN_COUNT = Row._fields.index("may_exist")


def build_row(
    event: Event, trace: TraceHeaders, max_payload_bytes: int, schemas: SchemaRegistry
) -> Row:
    check_topic(event.topic)
    topic = str.__str__(event.topic)
    key = None if event.key is None else key_text("key", event.key)
    type = None if event.type is None else check_label("type", event.type)
    if event.lock_key and key is None:
        raise InvalidEventError("lock_key=True needs a key to lock. Pass key=... as well.")

    content_type = event.content_type
    if content_type is not None:
        content_type = check_label("content_type", content_type)
    payload, content_type = encode_payload(event.payload, content_type)
    if payload is not None and len(payload) > max_payload_bytes:
        raise InvalidEventError(
            f"The payload has {len(payload):,} bytes and the limit is {max_payload_bytes:,}. "
            "Store it elsewhere and emit a reference, or raise Outbox(max_payload_bytes=...) "
            "along with the destination's limit."
        )
    dataschema = schemas.check(type, event.payload, payload) if type in schemas.types else None

    id = _new_id() if event.idempotency_key is None else _derived_id(topic, event.idempotency_key)
    return Row(
        id,
        (id[-1] if key is None else sha256(key.encode()).digest()[0]) % LANES,
        topic,
        key,
        type,
        content_type,
        dataschema,
        *trace,
        None if event.headers is None else encode_headers(event.headers),
        None if event.deliver_at is None else utc_time(event.deliver_at),
        payload,
        event.idempotency_key is not None,
        int.from_bytes(_digest(topic, key)[:8], signed=True) if event.lock_key else None,
    )


def _new_id() -> bytes:
    bits = time.time_ns() // 1_000_000 << 80 | int.from_bytes(os.urandom(10))
    return (bits & ~_VERSION_AND_VARIANT | _VERSION_7).to_bytes(16)


def _derived_id(topic: str, idempotency_key: object) -> bytes:
    if not (text := key_text("idempotency_key", idempotency_key)):
        raise InvalidEventError(
            "The idempotency_key is empty, so every such event would count as the same one. "
            "Pass a real key, or None."
        )
    bits = int.from_bytes(_digest(topic, text)[:16])
    return (bits & ~_VERSION_AND_VARIANT | _VERSION_8).to_bytes(16)


def _digest(topic: str, text: str | None) -> bytes:
    # No topic holds a space, so no two pairs join into the same text.
    return sha256(f"{topic} {text}".encode()).digest()
