"""Delivers events in process, inside the test's own transaction."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from outbox.database import DEFAULT_SCHEMA
from outbox.drivers import AsyncTx, SyncTx
from outbox.schemas.received import ReceivedEvent
from outbox.testing.events import Events, aemitted, emitted

__all__ = ["RecordingDestination", "adrain", "drain"]

_MOST_ROUNDS = 100


class RecordingDestination:
    """Keeps what it is sent in `events`, after `handler`, if there is one, has accepted it."""

    def __init__(
        self,
        handler: Callable[[ReceivedEvent], object] | None = None,
        *,
        topics: Iterable[str] = ("*",),
    ) -> None:
        self.handler = handler
        self.topics = [topics] if isinstance(topics, str) else list(topics)
        self.events = Events()

    def _due(self, events: Events, now: datetime | None) -> list[ReceivedEvent]:
        now = now or datetime.now(UTC)
        sent = {event.id for event in self.events}
        return [
            event
            for event in events
            if event.id not in sent
            and (event.deliver_at or now) <= now
            and any(fnmatchcase(event.topic or "", pattern) for pattern in self.topics)
        ]


def drain(
    tx: SyncTx,
    destination: RecordingDestination | None = None,
    *,
    now: datetime | None = None,
    schema: str = DEFAULT_SCHEMA,
) -> Events:
    """Sends `destination` what it has not had and is due at `now`, and returns that.

    Events that its handler emits are sent too. If the handler raises, so does this, and the next
    call starts with that event.
    """
    destination = destination or RecordingDestination()
    before = len(destination.events)
    for _ in _rounds():
        if not (due := destination._due(emitted(tx, schema=schema), now)):
            break
        for event in due:
            if destination.handler and inspect.iscoroutine(result := destination.handler(event)):
                result.close()
                raise TypeError("The handler is async. Use `await adrain(...)`.")
            destination.events.append(event)
    return Events(destination.events[before:])


async def adrain(
    tx: AsyncTx,
    destination: RecordingDestination | None = None,
    *,
    now: datetime | None = None,
    schema: str = DEFAULT_SCHEMA,
) -> Events:
    """`drain` for an async session or connection. The handler may be async."""
    destination = destination or RecordingDestination()
    before = len(destination.events)
    for _ in _rounds():
        if not (due := destination._due(await aemitted(tx, schema=schema), now)):
            break
        for event in due:
            if destination.handler and inspect.isawaitable(result := destination.handler(event)):
                await result
            destination.events.append(event)
    return Events(destination.events[before:])


def _rounds() -> Iterator[int]:
    yield from range(_MOST_ROUNDS)
    raise AssertionError(f"The handler still emits events to itself after {_MOST_ROUNDS} rounds.")
