"""What the two ways of driving an adapter have in common."""

import asyncio
import contextlib
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outbox.adapters import Adapter
from outbox.errors import OutboxError
from outbox.relay.breaker import Breaker
from outbox.relay.db import Clock
from outbox.relay.delivery import Delivery
from outbox.relay.journal import Journal
from outbox.relay.lease import Lease
from outbox.relay.observer import Observer
from outbox.relay.pacing import Pacer
from outbox.relay.pages import Room, size_of
from outbox.relay.policy import Policy
from outbox.schemas.message import Message

Which = Callable[[Message], bool]


@dataclass(slots=True)
class Shared:
    """What a sender works with. Only the lease and the journal end with it."""

    adapter: Adapter[Any]
    breaker: Breaker
    clock: Clock
    observer: Observer
    suspects: asyncio.Lock
    """Held, across all destinations, while sending an event that may have killed a relay."""
    memory: int
    """The bytes of payloads and headers that this destination may hold."""


def describe(error: BaseException) -> str:
    if isinstance(error, OutboxError):
        return str(error)
    if isinstance(error, TimeoutError):
        return "no answer in time"
    # A library's own message may quote a URL or a credential, so say only what and where.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"


class AdapterError(Exception):
    """The adapter is in an unknown state. The relay starts afresh with it, from the database."""


@contextlib.contextmanager
def adapter_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AdapterError(describe(error)) from error


class Sender(ABC):
    window: Room
    """The most that it holds, queued and in flight together."""
    most_in_flight: int
    depth: int
    """The most rows of one key's queue that are worth loading at once."""
    keys_keep_pace = False
    """No key is slower than another, so waiting for one key's queue is waiting for the sender."""
    replay_share = 1
    """Replays fill at most one part in this many of the window, which live events wait behind."""

    def __init__(
        self, shared: Shared, lease: Lease, journal: Journal, wake: Callable[[], None]
    ) -> None:
        self.policy = Policy(shared.adapter, shared.breaker, journal, shared.clock)
        self.events = 0
        self.settled = 0
        self.calls = 0
        """Single sends that await an answer."""
        self.careful = False
        """Relays keep dying here, so record each send first to learn which event does it."""
        self._shared = shared
        self._settings = shared.adapter.settings
        self._lease = lease
        self._journal = journal
        self._wake = wake
        self._bytes = 0
        self._pacer = Pacer(self._settings.rate_limit) if self._settings.rate_limit else None

    def room(self, share: int = 1) -> Room | None:
        """The size of the next page, or None while more than 1/`share` of the window would fill."""
        page = Room(self.window.events // 4, self.window.bytes // 4)
        fits = (
            self.events + page.events <= self.window.events // share
            and self._bytes + page.bytes <= self.window.bytes // share
        )
        return page if fits else None

    def submit(self, messages: Sequence[Message]) -> None:
        self.events += len(messages)
        self._bytes += size_of(messages)
        self._enqueue(messages)

    def withdraw(self, which: Which) -> None:
        """Gives up the chosen events that are not in flight."""
        withdrawn = self._dequeue(which)
        self._journal.abandon(withdrawn)
        self._release(withdrawn)

    @abstractmethod
    async def run(self) -> None: ...

    @abstractmethod
    def in_flight(self, which: Which) -> bool: ...

    @abstractmethod
    def make_room(self) -> None:
        """Called when the window has stayed full for a while."""

    @abstractmethod
    def _enqueue(self, messages: Sequence[Message]) -> None: ...

    @abstractmethod
    def _dequeue(self, which: Which) -> list[Message]: ...

    def _release(self, messages: Sequence[Message]) -> None:
        before = self.events
        self.events -= len(messages)
        self.settled += len(messages)
        self._bytes -= (size := size_of(messages))
        # Waking the reader for every event would cost as much as sending it.
        events, size_step = self.window.events // 4, self.window.bytes // 4
        if (before - 1) // events != (self.events - 1) // events or (
            self._bytes + size - 1
        ) // size_step != (self._bytes - 1) // size_step:
            self._wake()

    def _seconds_until_allowed(self) -> float:
        now = time.monotonic()
        if now >= self._lease.valid_until or self.policy.asked_to_pause:
            return 0.05
        return max(self._shared.breaker.ready_at, self._pacer.ready_at if self._pacer else 0) - now

    @contextlib.asynccontextmanager
    async def _on_record(self, deliveries: Sequence[Delivery]) -> AsyncIterator[None]:
        """Commits the start of a send, so that a successor knows of it if this process dies."""
        suspect = any(delivery.crashes for delivery in deliveries)
        async with self._shared.suspects if suspect else contextlib.nullcontext():
            for delivery in deliveries:
                delivery.first_attempt_at = delivery.first_attempt_at or self._shared.clock.now()
                delivery.watched = suspect or self.careful
                self._journal.keep(delivery, "sending")
            await self._committed()
            yield

    async def _committed(self) -> None:
        await self._journal.committed()
        while time.monotonic() >= self._lease.valid_until:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
