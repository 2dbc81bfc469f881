"""Encodes a payload, once. These bytes are stored, signed and sent."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

import orjson

from outbox.errors import InvalidEventError
from outbox.schemas.message import JSON

__all__ = ["BINARY", "encode_payload"]

BINARY = "application/octet-stream"

_CANNOT_BE_NAN = frozenset({str, int, bool, type(None)})


def encode_payload(
    payload: object, content_type: str | None = None
) -> tuple[bytes | None, str | None]:
    """The bytes and their content type."""
    if payload is None:
        return None, content_type
    if isinstance(payload, (bytes, bytearray, memoryview)):
        if content_type == JSON:
            _require_json(bytes(payload))
        return bytes(payload), content_type or BINARY
    try:
        encoded = orjson.dumps(payload, _to_json)
    except orjson.JSONEncodeError as error:
        raise InvalidEventError(
            f"The payload cannot be encoded as JSON: {error.__cause__ or error}. "
            "Convert that value, or encode the payload yourself and pass bytes."
        ) from error
    # orjson and pydantic write NaN and the infinities as null.
    if b"null" in encoded and (path := _find_non_finite(payload)) is not None:
        raise InvalidEventError(
            f"payload{path} is NaN or infinite, which JSON cannot hold. Use None or a string."
        )
    return encoded, content_type or JSON


def _require_json(payload: bytes) -> None:
    """Envelopes embed a JSON payload unparsed, so anything else could rewrite them."""
    try:
        orjson.loads(payload)
    except orjson.JSONDecodeError as error:
        raise InvalidEventError(
            f"The content_type is {JSON}, but the bytes are not JSON: {error}."
        ) from None


def _to_json(value: Any) -> object:
    if isinstance(value, Decimal):
        if not value.is_finite():
            raise TypeError(f"{value!r} is not a finite number")
        return str(value)  # As a number, most consumers would round it to a float.
    if hasattr(value, "model_dump_json"):
        return orjson.Fragment(value.model_dump_json(by_alias=True))
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _find_non_finite(value: Any) -> str | None:
    """The path to the first NaN or infinity."""
    children: Iterable[tuple[object, object]]
    if isinstance(value, float):
        return None if math.isfinite(value) else ""
    if isinstance(value, (dict, Mapping)):
        children = value.items()
    elif isinstance(value, (list, tuple, set, frozenset, deque)):
        children = enumerate(value)
    elif isinstance(value, Enum):
        return _find_non_finite(value.value)
    elif hasattr(value, "model_dump"):
        return _find_non_finite(value.model_dump(by_alias=True))
    elif dataclasses.is_dataclass(value):
        # orjson writes whatever is in an instance's __dict__, apart from private names.
        names = getattr(value, "__dict__", None) or [f.name for f in dataclasses.fields(value)]
        children = ((name, getattr(value, name)) for name in names if not name.startswith("_"))
    else:
        return None
    for name, child in children:
        if type(child) not in _CANNOT_BE_NAN and (path := _find_non_finite(child)) is not None:
            return f"[{name!r}]{path}"
    return None
