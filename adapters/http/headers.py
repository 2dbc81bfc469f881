"""The headers that an event brings to a request, and the wait that an answer asks for."""

import re
import time
from base64 import b64encode
from collections.abc import Iterable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

from outbox.schemas.event import is_header_name
from outbox.schemas.message import Message

__all__ = [
    "FRAMING",
    "EventHeaders",
    "UnsendableError",
    "basic_authorization",
    "is_value",
    "retry_after",
]

is_value = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f]*").fullmatch

FRAMING = frozenset(
    {"connection", "content-length", "expect", "keep-alive", "te", "trailer", "transfer-encoding"}
    | {"upgrade", "accept-encoding"}
)
# These would let an event pick the host, the path, the method or the caller.
_PROTECTED = FRAMING | {"host", "authorization", "cookie", "content-type", "forwarded"}
_PROTECTED_PREFIXES = (
    *("proxy-", "webhook-", "outbox-replay", "x-forwarded-", "x-http-method", "x-method-override"),
    *("x-original-url", "x-rewrite-url"),
)


class UnsendableError(Exception):
    """No valid request can be made from this event."""


class EventHeaders:
    """Passes on an event's headers, except those that belong to HTTP or to the destination."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._protected = _PROTECTED | {name.lower() for name in taken}

    def of(self, message: Message, body: bytes | None, content_type: str | None) -> dict[str, str]:
        headers = self._own(message, body) if message.headers_json else {}
        if content_type:
            headers["content-type"] = content_type
        if message.traceparent:
            headers["traceparent"] = message.traceparent
        if message.tracestate:
            headers["tracestate"] = message.tracestate
        if message.replay:
            headers["outbox-replay"] = str(message.replay)
        if not is_value("".join(headers.values())):
            raise UnsendableError("one of its headers holds a control character")
        return headers

    def _own(self, message: Message, body: bytes | None) -> dict[str, str]:
        headers = {}
        for given, value in message.headers.items():
            if not is_header_name(given):
                raise UnsendableError(f"HTTP cannot carry a header named {given[:80]!a}")
            name = given.lower()
            # CGI-style servers read "_" as "-".
            seen_as = name.replace("_", "-")
            if not (
                name in self._protected
                or seen_as in self._protected
                or seen_as.startswith(_PROTECTED_PREFIXES)
            ):
                headers[name] = value
        if body is not message.payload:
            headers.pop("content-encoding", None)
        return headers


def basic_authorization(user: str | None, password: str | None) -> str:
    return "Basic " + b64encode(f"{user or ''}:{password or ''}".encode()).decode()


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds in `Retry-After`, or None to leave the wait to the backoff. The relay caps it."""
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        seconds = float(text)
    else:
        try:
            when = parsedate_to_datetime(text)
        except (ValueError, OverflowError):
            return None
        seconds = when.replace(tzinfo=when.tzinfo or UTC).timestamp() - time.time()
    # No wait at all would turn an outage into a busy loop.
    return min(seconds, 86_400.0) if seconds > 0 else None
