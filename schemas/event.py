"""An event as the application gives it, and the rules for its fields.

migrations/versions/0001_emit.sql holds the same rules for the SQL function.
"""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime
from functools import lru_cache
from uuid import UUID

import orjson

from outbox.errors import InvalidEventError

__all__ = [
    "Event",
    "Key",
    "check_label",
    "check_topic",
    "encode_headers",
    "is_header_name",
    "is_reserved_header",
    "is_topic",
    "key_text",
    "utc_time",
]

Key = str | int | UUID

MAX_KEY_BYTES = 1_024
MAX_LABEL_BYTES = 255
MAX_HEADERS = 64
MAX_HEADER_BYTES = 16_384

_TOPIC = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
is_header_name = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+").fullmatch
# Many servers read `_` in a header's name as `-`.
_RESERVED_HEADER = re.compile(
    r"(ce|webhook|outbox|proxy)[-_].*|content[-_](type|length|encoding)|transfer[-_]encoding"
    r"|idempotency[-_]key|keep[-_]alive|authorization|connection|cookie|expect|host|te|trailer"
    r"|upgrade|traceparent|tracestate",
    re.IGNORECASE,
)


@dataclass(slots=True)
class Event:
    """One event for `emit_many`. The fields are the arguments of `emit`."""

    topic: str
    payload: object
    _: KW_ONLY
    key: Key | None = None
    type: str | None = None
    headers: Mapping[str, str] | None = None
    idempotency_key: Key | None = None
    deliver_at: datetime | None = None
    lock_key: bool = False
    content_type: str | None = None


def check_topic(topic: object) -> None:
    if not (isinstance(topic, str) and is_topic(topic)):
        raise InvalidEventError(
            f"{topic!r:.80} cannot be a topic. Use 1 to 249 letters, digits, dots, underscores "
            "and hyphens, as Kafka requires."
        )


@lru_cache(maxsize=1_024)
def is_topic(topic: str) -> bool:
    return _TOPIC.fullmatch(topic) is not None


def key_text(field: str, key: object) -> str:
    if isinstance(key, str):
        text = str.__str__(key)  # Drivers would store an enum member's name, not its value.
    elif isinstance(key, int | UUID) and not isinstance(key, bool):
        text = str(key)
    else:
        raise InvalidEventError(
            f"The {field} must be a str, an int or a UUID, not {type(key).__name__}."
        )
    if "\0" in text:
        raise InvalidEventError(f"The {field} holds a NUL, which PostgreSQL cannot store as text.")
    if (size := _utf8_size(field, text)) > MAX_KEY_BYTES:
        raise InvalidEventError(
            f"The {field} has {size:,} bytes and the limit is {MAX_KEY_BYTES:,}. Use a hash of it."
        )
    return text


def check_label(field: str, label: object) -> str:
    """A short name, fit to travel as a header's value."""
    text = _header_value(field, label)
    if not 0 < _utf8_size(field, text) <= MAX_LABEL_BYTES:
        raise InvalidEventError(f"The {field} must have 1 to {MAX_LABEL_BYTES} bytes.")
    return text


def encode_headers(headers: object) -> str | None:
    if not isinstance(headers, Mapping):
        raise InvalidEventError(f"The headers must be a mapping, not {type(headers).__name__}.")
    if len(headers) > MAX_HEADERS:
        raise InvalidEventError(
            f"There are {len(headers):,} headers and the limit is {MAX_HEADERS}. "
            "Move some into the payload."
        )
    checked, size = {}, 0
    for name, value in headers.items():
        if not (isinstance(name, str) and is_header_name(name)):
            raise InvalidEventError(
                f"{name!r:.80} cannot be a header name. Use letters, digits and hyphens."
            )
        if is_reserved_header(name):
            raise InvalidEventError(
                f"The header {name!r:.80} is reserved for the relay and its protocols. "
                "Give yours another name."
            )
        field = f"header {name!r:.80}"
        checked[str.__str__(name)] = text = _header_value(field, value)
        size += len(name) + _utf8_size(field, text)
    if size > MAX_HEADER_BYTES:
        raise InvalidEventError(
            f"The headers have {size:,} bytes and the limit is {MAX_HEADER_BYTES:,}. "
            "Move some into the payload."
        )
    return orjson.dumps(checked).decode() if checked else None


def is_reserved_header(name: str) -> bool:
    return _RESERVED_HEADER.fullmatch(name) is not None


def utc_time(deliver_at: object) -> datetime:
    if not isinstance(deliver_at, datetime) or deliver_at.utcoffset() is None:
        raise InvalidEventError(
            "deliver_at must be a datetime with a time zone, "
            "such as datetime.now(UTC) + timedelta(hours=1)."
        )
    if not datetime(1970, 1, 1, tzinfo=UTC) <= deliver_at < datetime(9999, 1, 1, tzinfo=UTC):
        raise InvalidEventError("deliver_at must lie in the years 1970 to 9998.")
    return deliver_at.astimezone(UTC)


def _header_value(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidEventError(f"The {field} must be a str, not {type(value).__name__}.")
    if _CONTROL.search(value):
        raise InvalidEventError(
            f"The {field} holds a line break or another control character, "
            "which a header cannot carry. Remove or encode it."
        )
    return str.__str__(value)


def _utf8_size(field: str, text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise InvalidEventError(
            f"The {field} holds a lone surrogate, which UTF-8 cannot encode."
        ) from None
