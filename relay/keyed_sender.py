"""Drives an adapter that takes one event at a time: many keys at once, each key in turn."""

import asyncio
import heapq
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass

from outbox.adapters import Acknowledged, Failure, Outcome, Retry, Unknown
from outbox.relay.delivery import Delivery
from outbox.relay.journal import Journal
from outbox.relay.lease import Lease
from outbox.relay.pages import Room
from outbox.relay.sender import Sender, Shared, Which, describe
from outbox.schemas.message import LANES, Message

_OUTCOMES = (Acknowledged, Failure)


@dataclass(slots=True, eq=False)
class _Chain:
    """One key's events in order. The first is in flight, or the chain is waiting for its turn."""

    name: Hashable
    messages: deque[Message]

    def turn(self) -> "_Turn":
        """Live events go first, and the oldest first, which also keeps receipts compact."""
        first = self.messages[0]
        return first.replay, first.seq, self


_Turn = tuple[int, int, _Chain]


class KeyedSender(Sender):
    def __init__(
        self, shared: Shared, lease: Lease, journal: Journal, wake: Callable[[], None]
    ) -> None:
        super().__init__(shared, lease, journal, wake)
        self.window = Room(max(2_000, self._settings.concurrency * 16), shared.memory)
        self.depth = 250
        self.most_in_flight = self._settings.concurrency
        self.replay_share = 2
        self._chains: dict[Hashable, _Chain] = {}
        self._ready: list[_Turn] = []
        self._flying: set[_Chain] = set()
        self._nudge = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        async with asyncio.TaskGroup() as sends:
            while True:
                self._nudge.clear()
                while chain := self._take():
                    sends.create_task(self._keep_sending(chain))
                waits = self._ready and len(self._flying) < self._slots()
                timer = (
                    loop.call_later(self._seconds_until_allowed(), self._nudge.set)
                    if waits
                    else None
                )
                await self._nudge.wait()
                if timer:
                    timer.cancel()

    def in_flight(self, which: Which) -> bool:
        return any(which(chain.messages[0]) for chain in self._flying)

    def make_room(self) -> None:
        """Slots are idle only because a few slow keys fill the window: move those to the table."""
        if self._ready or len(self._flying) >= self._slots():
            return
        longest = max((len(chain.messages) for chain in self._flying), default=0)
        for chain in self._flying:
            if len(chain.messages) > max(longest // 2, 1):
                head, *rest = chain.messages
                chain.messages = deque([head])
                delivery = self._journal.delivery(head)
                if not delivery.queued:
                    self._journal.keep(delivery, "sending")
                self._journal.put_behind(rest)
                self._release(rest)

    def _enqueue(self, messages: Sequence[Message]) -> None:
        for message in messages:
            name = (message.seq, message.replay) if message.key is None else message[2:4]
            if chain := self._chains.get(name):
                chain.messages.append(message)
            else:
                chain = self._chains[name] = _Chain(name, deque([message]))
                heapq.heappush(self._ready, chain.turn())
        self._nudge.set()

    def _dequeue(self, which: Which) -> list[Message]:
        taken: list[Message] = []
        for chain in self._chains.values():
            kept = [chain.messages.popleft()] if chain in self._flying else []
            for message in chain.messages:
                (taken if which(message) else kept).append(message)
            chain.messages = deque(kept)
        self._chains = {name: chain for name, chain in self._chains.items() if chain.messages}
        self._ready = sorted(chain.turn() for *_, chain in self._ready if chain.messages)
        return taken

    def _slots(self) -> int:
        """This relay's part of the concurrency, which goes with its part of the lanes."""
        if self._shared.breaker.is_open:
            return 1
        return int(self._settings.concurrency * self._lease.lanes.bit_count() // LANES)

    def _take(self) -> _Chain | None:
        if (
            not self._ready
            or len(self._flying) >= self._slots()
            or self._seconds_until_allowed() > 0
        ):
            return None
        if self._shared.breaker.is_open:
            # An event that has failed before is the least likely to show a recovery.
            turn = min(self._ready, key=lambda t: self._journal.delivery(t[2].messages[0]).tries)
            self._ready.remove(turn)
            heapq.heapify(self._ready)
        else:
            turn = heapq.heappop(self._ready)
        chain = turn[2]
        self._flying.add(chain)
        if self._pacer:
            self._pacer.spend(1)
        return chain

    async def _keep_sending(self, chain: _Chain | None) -> None:
        while chain:
            acknowledged = await self._send(chain.messages[0])
            done = [chain.messages.popleft()]
            if not acknowledged:
                self._journal.put_behind(chain.messages)
                done += chain.messages
                chain.messages.clear()
            self._flying.remove(chain)
            if chain.messages:
                heapq.heappush(self._ready, chain.turn())
            else:
                del self._chains[chain.name]
            self._release(done)
            chain = self._take()
            if self._ready and len(self._flying) < self._slots():
                self._nudge.set()

    async def _send(self, message: Message) -> bool:
        """Records the outcome and returns without yielding, so the key's rest can follow suit."""
        delivery = self._journal.delivery(message)
        started_at = self._shared.clock.now()
        outcome: Outcome | Failure | None = self.policy.kills_the_relay(delivery)
        if outcome is None and self.policy.seconds_to_call(delivery):
            if self._shared.adapter.key_window is not None or self.careful or delivery.crashes:
                async with self._on_record([delivery]):
                    outcome = await self._call(delivery)
            else:
                outcome = await self._call(delivery)
        if isinstance(outcome, Failure) and self.policy.failed(delivery, outcome, started_at):
            return False
        if not isinstance(outcome, Acknowledged):
            outcome = await self._reconcile(delivery)
        if isinstance(outcome, Acknowledged):
            self._shared.breaker.succeeded()
            self._journal.acknowledge([message], outcome.response)
            return True
        if isinstance(outcome, Retry):
            self.policy.never_happened(delivery, outcome)
        else:
            self.policy.doubt(delivery)
        return False

    async def _call(self, delivery: Delivery) -> Outcome | None:
        """None if the key's window closed while the call was being recorded."""
        if not (seconds := self.policy.seconds_to_call(delivery)):
            return None
        adapter, message = self._shared.adapter, delivery.message
        started_ns = time.time_ns()
        self.calls += 1
        keeps_to_it = adapter.obeys_timeout and seconds == self._settings.timeout
        outcome = await _ask(adapter.send, message, None if keeps_to_it else seconds)
        self.calls -= 1
        failures = {} if isinstance(outcome, Acknowledged) else {0: outcome}
        self._shared.observer.sent(
            adapter.destination.name, self._settings.type, [message], started_ns, failures
        )
        return outcome

    async def _reconcile(self, delivery: Delivery) -> Outcome:
        return await _ask(self._shared.adapter.reconcile, delivery.message, self._settings.timeout)


async def _ask(
    method: Callable[[Message], Awaitable[Outcome]], message: Message, seconds: float | None
) -> Outcome:
    try:
        call = method(message)
        outcome = await (call if seconds is None else asyncio.wait_for(call, seconds))
    except Exception as error:
        return Unknown(describe(error))
    if isinstance(outcome, _OUTCOMES):
        return outcome
    return Unknown(f"the adapter returned {type(outcome).__name__}, not an outcome")
