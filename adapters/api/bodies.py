"""Turns a payload into a request's body. Numbers keep every digit that was emitted."""

import json
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, Literal, NoReturn
from urllib.parse import urlencode

import orjson

from outbox.adapters.http.headers import UnsendableError
from outbox.schemas.message import JSON, Message

__all__ = ["Encoding", "encode", "lookup", "parse_object", "scalar_text"]

Encoding = Literal["json", "form"]
_FORM = "application/x-www-form-urlencoded"
_LARGEST_EXPONENT = 400
_DEEPEST_FORM = 32


class _Number:
    """A JSON number as it was written."""

    def __init__(self, text: str) -> None:
        self.text = text


def encode(
    message: Message, encoding: Encoding, added: Mapping[str, str]
) -> tuple[bytes | None, str | None]:
    """Returns the body and its content type. `added` maps dotted paths to values to put in."""
    default_type = _FORM if encoding == "form" else JSON
    if not added:
        if message.payload is None or message.content_type in (None, "application/octet-stream"):
            return message.payload, default_type
        if encoding == "json" or message.content_type != JSON:
            return message.payload, message.content_type
    document = {} if message.payload is None else parse_object(message.payload)
    for path, value in added.items():
        _put(document, path, value)
    try:
        if encoding == "json":
            return orjson.dumps(document, default=lambda number: orjson.Fragment(number.text)), JSON
        pairs = [pair for name, value in document.items() for pair in _flatten(name, value, 0)]
        return urlencode(pairs, safe="[]").encode(), _FORM
    except (orjson.JSONEncodeError, UnicodeError) as error:
        raise UnsendableError(f"its payload cannot be encoded as {encoding}") from error


def parse_object(payload: bytes) -> dict[str, Any]:
    try:
        document = json.loads(payload, parse_int=_Number, parse_float=_Number, parse_constant=_nan)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise UnsendableError("this destination needs a payload that is a JSON object")
    return document


def lookup(document: Any, path: str) -> Any:
    """The value at a path such as `errors.0.code`, or None."""
    for step in path.split("."):
        if isinstance(document, list) and step.isdecimal() and int(step) < len(document):
            document = document[int(step)]
        elif isinstance(document, dict):
            document = document.get(step)
        else:
            return None
    return document


def scalar_text(value: object) -> str | None:
    """A string, boolean or number from `parse_object` as text, without an exponent."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, _Number):
        return value if isinstance(value, str) else None
    exponent = value.text.lower().partition("e")[2]
    if not exponent:
        return value.text
    if abs(float(exponent)) > _LARGEST_EXPONENT:
        raise UnsendableError(f"a number in its payload has an exponent past {_LARGEST_EXPONENT}")
    return format(Decimal(value.text), "f")


def _nan(name: str) -> NoReturn:
    raise ValueError(name)


def _put(document: dict[str, Any], path: str, value: str) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if document.get(parent) is None:
            document[parent] = {}
        document = document[parent]
        if not isinstance(document, dict):
            raise UnsendableError(f"{path} cannot be added: the payload's {parent} is no object")
    document[name] = value


def _flatten(name: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
    """`a[b]=x` and `items[0][price]=y`, as Stripe, Rails and PHP read them. Nulls are left out."""
    if depth > _DEEPEST_FORM:
        raise UnsendableError(f"a form cannot nest more than {_DEEPEST_FORM} deep")
    if isinstance(value, dict | list):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            # In metadata, a name such as "a][b" would become another field.
            if {"[", "]"} & set(str(step)):
                raise UnsendableError("a form cannot carry a nested name that holds [ or ]")
            yield from _flatten(f"{name}[{step}]", inner, depth + 1)
    elif (text := scalar_text(value)) is not None:
        yield name, text
