"""Drives an adapter that takes thousands of events at once, one batch at a time."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from uuid import uuid4

from outbox.adapters import BatchAdapter, Failure, NotSent, Unavailable
from outbox.relay import intents
from outbox.relay.delivery import Queue, queue_of
from outbox.relay.journal import Journal
from outbox.relay.lease import Lease
from outbox.relay.pages import Room
from outbox.relay.sender import Sender, Shared, Which, adapter_errors
from outbox.schemas.message import Message

_CAREFUL_BATCH, _SUSPECT_BATCH = 128, 12

Failures = Mapping[int, Failure | NotSent]


class BatchSender(Sender):
    keys_keep_pace = True

    def __init__(
        self, shared: Shared, lease: Lease, journal: Journal, wake: Callable[[], None]
    ) -> None:
        super().__init__(shared, lease, journal, wake)
        assert isinstance(shared.adapter, BatchAdapter)
        self._adapter = shared.adapter
        # Small events cost far more memory than their payloads.
        self.window = Room(shared.memory // 1_000, shared.memory)
        self.depth = self.window.events
        # Half the window, so that the next batch is read while this one is in flight.
        self.most_in_flight = self.window.events // 2
        self._queued: list[Message] = []
        self._flying: list[Message] = []
        self._before_culprit: int | None = None
        self._nudge = asyncio.Event()

    async def run(self) -> None:
        while True:
            if not self._queued:
                self._nudge.clear()
                await self._nudge.wait()
            elif (wait := self._seconds_until_allowed()) > 0:
                await asyncio.sleep(wait)
            else:
                count = self._batch_size()
                self._flying, self._queued = self._queued[:count], self._queued[count:]
                await self._send(self._flying)
                self._flying = []

    def in_flight(self, which: Which) -> bool:
        return any(map(which, self._flying))

    def make_room(self) -> None:
        """No key is slower than another here."""

    def _enqueue(self, messages: Sequence[Message]) -> None:
        self._queued += messages
        self._nudge.set()

    def _dequeue(self, which: Which) -> list[Message]:
        taken = [message for message in self._queued if which(message)]
        self._queued = [message for message in self._queued if not which(message)]
        return taken

    def _batch_size(self) -> int:
        size = _CAREFUL_BATCH if self.careful else self.most_in_flight
        size, self._before_culprit = self._before_culprit or size, None
        if self._pacer:
            size = min(size, self._pacer.burst)
        if any(delivery.crashes for delivery in self._journal.held.values()):
            # Suspects go apart from the rest, in groups that shrink with each death.
            crashes = [self._journal.delivery(message).crashes for message in self._queued[:size]]
            alike = len(list(takewhile(crashes[0].__eq__, crashes)))
            return min(alike, {0: size, 1: _SUSPECT_BATCH}.get(crashes[0], 1))
        return size

    async def _send(self, batch: list[Message]) -> None:
        started_at = self._shared.clock.now()
        first = self._journal.delivery(batch[0])
        if verdict := self.policy.kills_the_relay(first):
            self._settle(batch, {0: verdict}, started_at, on_record=True)
            return
        if self._pacer:
            self._pacer.spend(len(batch))
        on_record = self.careful or first.crashes > 0
        async with (
            self._on_record(list(map(self._journal.delivery, batch)))
            if on_record
            else contextlib.nullcontext()
        ):
            started_ns = time.time_ns()
            failures = await self._call(batch)
        self._settle(batch, failures, started_at, on_record=on_record)
        self._shared.observer.sent(
            self._adapter.destination.name, self._settings.type, batch, started_ns, failures
        )

    async def _call(self, batch: list[Message]) -> Failures:
        token = str(uuid4()) if self._adapter.exactly_once else None
        if token:
            intents.record(self._journal, token, batch)
            await self._committed()
        with adapter_errors():
            failures = await self._adapter.send_batch(batch, token)
        if token:
            if 0 < len(failures) < len(batch):
                raise AssertionError("an exactly-once batch must commit whole or not at all")
            intents.clear(self._journal)
        return failures

    def _settle(
        self, batch: list[Message], failures: Failures, started_at: float, *, on_record: bool
    ) -> None:
        acknowledged = [m for i, m in enumerate(batch) if i not in failures] if failures else batch
        if acknowledged:
            self._shared.breaker.succeeded()
            self._journal.acknowledge(acknowledged)
            self._release(acknowledged)
        if not failures:
            return

        if outage := next((f for f in failures.values() if isinstance(f, Unavailable)), None):
            self.policy.unavailable(outage, certain=True)
        again: list[Message] = []
        moved: list[Message] = []
        delayed: set[Queue] = set()
        stopped: set[Queue] = set()
        for index, failure in sorted(failures.items()):
            message = batch[index]
            queue = queue_of(message)
            own_fault = isinstance(failure, Failure) and not isinstance(failure, Unavailable)
            if queue in delayed or not (own_fault or on_record or queue in stopped):
                if own_fault:
                    # Its predecessors were aborted with it, and must go out before it fails.
                    self._before_culprit = self._before_culprit or len(again)
                again.append(message)
                into = delayed
            else:
                delivery = self._journal.delivery(message)
                if own_fault and isinstance(failure, Failure) and queue not in stopped:
                    if not self.policy.failed(delivery, failure, started_at):
                        self.policy.doubt(delivery)
                else:
                    delivery.crashes = 0
                    self._journal.put_behind([message])
                moved.append(message)
                into = stopped
            if message.key is not None:
                into.add(queue)

        successors = self._dequeue(lambda message: queue_of(message) in stopped)
        self._journal.put_behind(successors)
        self._release(moved + successors)
        self._queued[:0] = again
