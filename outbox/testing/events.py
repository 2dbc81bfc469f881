"""Reads events through the test's own transaction, and makes assertions about them."""

from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

import orjson

from outbox.database import DEFAULT_SCHEMA
from outbox.drivers import AsyncTx, SyncTx, Transaction, run_async, transaction_of
from outbox.schemas.event import Key, key_text
from outbox.schemas.payload import encode_payload
from outbox.schemas.received import ReceivedEvent

__all__ = ["Events", "aemitted", "assert_emitted", "assert_not_emitted", "emitted"]

_MOST_LISTED = 20

READ_EVENTS = """SELECT id::text, topic, key, type, created_at, content_type, dataschema,
    traceparent, tracestate, deliver_at, headers::text, payload FROM {schema}.event ORDER BY seq"""
_FIELDS = (
    *("id", "topic", "key", "type", "time", "content_type", "dataschema"),
    *("traceparent", "tracestate", "deliver_at"),
)


class Match(TypedDict, total=False):
    """What an event must have. A dict matches one that has at least its items, at any depth."""

    payload: object
    key: Key | None
    type: str | None
    headers: Mapping[str, str]


class Events(list[ReceivedEvent]):
    """Events in the order that they were written."""

    def matching(self, topic: str | None = None, **match: Unpack[Match]) -> "Events":
        if unknown := match.keys() - Match.__annotations__.keys():
            raise TypeError(f"Cannot match on {min(unknown)!r}. Use payload, key, type or headers.")
        return Events(e for e in self if topic in (None, e.topic) and _matches(e, match))

    def assert_emitted(
        self, topic: str | None = None, *, count: int | None = None, **match: Unpack[Match]
    ) -> ReceivedEvent:
        """Fails unless an event matches, or exactly `count` do. Returns the last of them."""
        __tracebackhide__ = True
        if count is not None and count < 1:
            raise ValueError("count must be at least 1. For none, use assert_not_emitted.")
        found = self.matching(topic, **match)
        if not found or count not in (None, len(found)):
            raise AssertionError(
                f"Expected {count or 'an'} event{'s' if (count or 1) > 1 else ''} with "
                f"{_wanted(topic, match)}, and found {len(found)}.\n{self._listing()}"
            )
        return found[-1]

    def assert_not_emitted(self, topic: str | None = None, **match: Unpack[Match]) -> None:
        __tracebackhide__ = True
        if found := self.matching(topic, **match):
            raise AssertionError(
                f"Expected no event with {_wanted(topic, match)}.\n{found._listing()}"
            )

    def _listing(self) -> str:
        lines = [
            f"  topic={e.topic!r} key={e.key!r} type={e.type!r} headers={e.headers!r:.200} "
            f"payload={e.payload!r:.500}"
            for e in self[-_MOST_LISTED:]
        ]
        if len(self) > _MOST_LISTED:
            lines.insert(0, f"  ({len(self) - _MOST_LISTED} earlier ones)")
        return "\n".join(["Emitted:", *lines]) if lines else "Nothing was emitted."


def emitted(tx: SyncTx, *, schema: str = DEFAULT_SCHEMA) -> Events:
    """Every event that `tx` can see, including those that it has not committed."""
    return _read(transaction_of(tx, writes=False), schema)


async def aemitted(tx: AsyncTx, *, schema: str = DEFAULT_SCHEMA) -> Events:
    """`emitted` for an async session or connection."""
    return await run_async(tx, lambda transaction: _read(transaction, schema), writes=False)


def assert_emitted(
    tx: SyncTx,
    topic: str | None = None,
    *,
    count: int | None = None,
    schema: str = DEFAULT_SCHEMA,
    **match: Unpack[Match],
) -> ReceivedEvent:
    """Fails, listing what was emitted, unless an event matches. Returns the last that does."""
    __tracebackhide__ = True
    return emitted(tx, schema=schema).assert_emitted(topic, count=count, **match)


def assert_not_emitted(
    tx: SyncTx, topic: str | None = None, *, schema: str = DEFAULT_SCHEMA, **match: Unpack[Match]
) -> None:
    __tracebackhide__ = True
    emitted(tx, schema=schema).assert_not_emitted(topic, **match)


def _read(transaction: Transaction, schema: str) -> Events:
    transaction.write_deferred()
    return Events(
        ReceivedEvent(
            **dict(zip(_FIELDS, fields, strict=True)),
            headers=orjson.loads(headers or "{}"),
            payload=None if payload is None else bytes(payload),
        )
        for *fields, headers, payload in transaction.execute(READ_EVENTS, schema)
    )


def _matches(event: ReceivedEvent, match: Match) -> bool:
    key = match.get("key", event.key)
    return (
        event.key == (None if key is None else key_text("key", key))
        and event.type == match.get("type", event.type)
        and _contains(event.headers, dict(match.get("headers", {})))
        and ("payload" not in match or _has_payload(event, match["payload"]))
    )


def _has_payload(event: ReceivedEvent, payload: object) -> bool:
    wanted, _ = encode_payload(payload)
    if wanted is None or event.payload is None or isinstance(payload, bytes):
        return event.payload == wanted
    try:
        return _contains(orjson.loads(event.payload), orjson.loads(wanted))
    except orjson.JSONDecodeError:
        return False


def _contains(actual: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict) and isinstance(actual, dict):
        return all(name in actual and _contains(actual[name], wanted[name]) for name in wanted)
    if isinstance(wanted, list) and isinstance(actual, list):
        return len(actual) == len(wanted) and all(map(_contains, actual, wanted))
    return bool(actual == wanted) and isinstance(actual, bool) == isinstance(wanted, bool)


def _wanted(topic: str | None, match: Match) -> str:
    return " ".join(
        ["any topic" if topic is None else f"topic={topic!r}"]
        + [f"{name}={value!r}" for name, value in match.items()]
    )
