"""Fills a request's method, path and query from an event. The host is never the event's choice."""

import re
from urllib.parse import quote

from yarl import URL

from outbox.adapters.api.bodies import lookup, parse_object, scalar_text
from outbox.adapters.http.headers import UnsendableError
from outbox.schemas.message import Message

__all__ = ["Target"]

_METHODS = ("POST", "PUT", "PATCH", "DELETE")
_PLACEHOLDER = re.compile(r"\{(id|key|topic|type|(?:payload|headers)\.[^{}/?#]+)\}")
_ORIGIN = re.compile(r"[^/]*//[^/?#]*")
_LONGEST_TARGET = 8_000


class Target:
    def __init__(self, method: str, url: str) -> None:
        """Raises ValueError for a template that no event could fill."""
        placeholder = _PLACEHOLDER.fullmatch(method)
        self._method_from = placeholder[1] if placeholder else None
        self._method = method.upper()
        if not placeholder and self._method not in _METHODS:
            raise ValueError(f"method must be {', '.join(_METHODS)}, or one {{placeholder}}")
        rest = _ORIGIN.sub("", url, count=1).partition("#")[0]
        pieces = _PLACEHOLDER.split(rest)
        self._names = pieces[1::2]
        if {"{", "}"} & set("".join(pieces[::2])):
            raise ValueError(
                "url has an unknown placeholder: use {id}, {key}, {topic}, {type}, "
                "{payload.FIELD} or {headers.NAME}"
            )
        self._texts = [quote(text, safe="/?&=%:@!$'()*+,;[]") for text in pieces[::2]]
        self._origin = str(URL(url).origin())
        self._fixed_url = URL(self._origin + self._texts[0], encoded=True)
        self._reads_payload = any(
            name.startswith("payload.") for name in (*self._names, self._method_from or "")
        )

    def fill(self, message: Message) -> tuple[str, URL]:
        payload = parse_object(message.payload or b"") if self._reads_payload else None
        method = self._method
        if self._method_from:
            method = _value(self._method_from, message, payload).upper()
            if method not in _METHODS:
                raise UnsendableError(f"{{{self._method_from}}} is none of {', '.join(_METHODS)}")
        if not self._names:
            return method, self._fixed_url
        target = self._texts[0]
        for name, text in zip(self._names, self._texts[1:], strict=True):
            target += _segment(name, _value(name, message, payload)) + text
        if len(target) > _LONGEST_TARGET:
            raise UnsendableError(f"its URL would be longer than {_LONGEST_TARGET} characters")
        return method, URL(self._origin + target, encoded=True)


def _value(name: str, message: Message, payload: object) -> str:
    source, _, path = name.partition(".")
    if source == "payload":
        value = scalar_text(lookup(payload, path))
    elif source == "headers":
        value = {k.lower(): v for k, v in message.headers.items()}.get(path.lower())
    else:
        value = getattr(message, source)
    if not value:
        raise UnsendableError(f"the event has no text or number for {{{name}}}")
    return value


def _segment(name: str, value: str) -> str:
    # Encoding is not enough: some servers decode first and then resolve dots.
    if {".", ".."} & set(re.split(r"[/\\;]", value)):
        raise UnsendableError(f"{{{name}}} holds '.' or '..' as a step of a path")
    try:
        return quote(value, safe="")
    except UnicodeError as error:
        raise UnsendableError(f"{{{name}}} is not valid Unicode") from error
