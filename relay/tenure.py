"""A relay's work on one destination for the life of one lease.

One task makes every query in turn (write the journal, trade lanes, read a page) while the sender
runs beside it. Nothing in memory outlives the lease.
"""

import asyncio
import contextlib
import logging
import time

from outbox.adapters import BatchAdapter
from outbox.relay import intents
from outbox.relay.backlog import Backlog
from outbox.relay.batch_sender import BatchSender
from outbox.relay.db import LeaseLostError
from outbox.relay.feeder import Feeder
from outbox.relay.journal import Journal
from outbox.relay.keyed_sender import KeyedSender
from outbox.relay.lease import CLEAR_CRASHES, Lease
from outbox.relay.log_reader import LogReader, load_receipts
from outbox.relay.pages import Selection
from outbox.relay.ranges import ALL_LANES, lanes_in
from outbox.relay.replay_reader import ReplayReader
from outbox.relay.rewind import Auditor
from outbox.relay.sender import AdapterError, Shared, adapter_errors
from outbox.relay.standing import Standing
from outbox.relay.watcher import Watcher
from outbox.schemas.message import Message

log = logging.getLogger("outbox.relay")

_CRASHES_BEFORE_CARE = 2
_GRACE_AFTER_OUTAGE = 1.5
_BASELINE_TOKEN = "none"


class Tenure:
    def __init__(self, shared: Shared, lease: Lease, routes: Selection, watcher: Watcher) -> None:
        self.lease = lease
        self.standing: Standing | None = None
        self.stopping = False
        self._shared = shared
        self._woken = asyncio.Event()
        self.wake = self._woken.set
        db, token, destination = lease.db, lease.token, lease.destination
        self.journal = Journal(db, shared.clock, token, destination, self.wake)
        kind = BatchSender if isinstance(shared.adapter, BatchAdapter) else KeyedSender
        self.sender = kind(shared, lease, self.journal, self.wake)
        self._log = LogReader(db, token, routes, watcher, self.journal)
        self._backlog = Backlog(db, shared.clock, destination, self.journal)
        self._replays = ReplayReader(db, token, self.journal)
        self._feeder = Feeder(self._log, self._backlog, self._replays, self.journal, self.sender)
        self._auditor = Auditor(db, token, destination)
        self._followed: Standing | None = None
        self._active = 0
        """The held lanes that are being worked. Others are on their way in or out."""
        self._leaving = 0
        self._adapter_open = False
        self._proven_at: int | None = None

    @property
    def quiet(self) -> bool:
        """Nothing is in hand, and nothing was left to read when last looked."""
        return (
            self._followed is not None
            and self.sender.events == 0
            and self.journal.due_at == float("inf")
            and (not self._active or self._feeder.exhausted)
        )

    async def run(self) -> None:
        """Returns once stopped, or forgotten, with every lane handed back."""
        await self._auditor.audit()
        sending = asyncio.create_task(self.sender.run())
        auditing = asyncio.create_task(self._auditor.run())
        working = asyncio.create_task(self._work())
        tasks = (sending, auditing, working)
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            working.cancel()
            if self._shared.adapter.key_window is not None:
                await self._await_answers(sending)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            if self._adapter_open:
                with contextlib.suppress(AdapterError), adapter_errors():
                    await self._shared.adapter.close()

    async def _await_answers(self, sending: asyncio.Task[None]) -> None:
        """A call that is cut short ends in doubt, so those under way are left to finish."""
        self.sender.withdraw(lambda _: True)
        while self.sender.calls and not sending.done():  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._woken.clear()
            if self.journal.due_at <= time.monotonic():
                await self._flush()
            if (standing := self.standing) is not None:
                await self._follow(standing)
                if (self.stopping or standing.forgotten) and not self.lease.lanes:
                    return
            elif self.stopping:
                return
            again_at = await self._feeder.feed(self._active) if self._active else float("inf")
            self._note_survival()
            wait = min(again_at, self.journal.due_at) - time.monotonic()
            if wait > 0:
                timer = loop.call_later(min(wait, 0.01 if self._leaving else 5.0), self.wake)
                await self._woken.wait()
                timer.cancel()

    async def _flush(self) -> None:
        self._backlog.note_flush(await self.journal.flush())

    async def _follow(self, standing: Standing) -> None:
        if not standing.holds:
            raise LeaseLostError
        share = 0 if self.stopping or self.sender.policy.asked_to_pause else standing.share
        if self._leaving or self.lease.lanes.bit_count() > share:
            await self._shed(share)
        if standing is self._followed:
            return
        self._followed = standing
        self._auditor.follow(standing)
        if not self._leaving:
            short = standing.free_lanes and self.lease.lanes.bit_count() < share
            # What kept this relay from renewing has probably kept the others too.
            patient = time.monotonic() - self.lease.lapsed_at < _GRACE_AFTER_OUTAGE
            if (short or standing.has_expired) and not patient:
                self._note_crashes(await self.lease.claim(share))
            if self.lease.lanes != self._active:
                await self._activate(standing)
        if ended := self._replays.follow(standing.replays, self._active):
            held = self.journal.held
            self.sender.withdraw(lambda m: m.replay in ended and (m.seq, m.replay) not in held)
        if standing.next_due_at is not None:
            self._backlog.expect(standing.next_due_at)

    async def _activate(self, standing: Standing) -> None:
        adapter, lease = self._shared.adapter, self.lease
        whole = standing.whole or bool(await lease.check(intents.LOAD))
        if whole and lease.lanes != ALL_LANES:
            return
        if not self._adapter_open or whole:
            if self._shared.breaker.ready_at > time.monotonic():
                return
            await self._open_adapter()
        new = lease.lanes & ~self._active
        await lease.take_over_sends(new, has_effects=adapter.key_window is not None)
        self._log.add_lanes(new, await load_receipts(lease.db, lease.destination))
        await self._backlog.survey()
        self._active |= new
        self._report_lanes()

    async def _open_adapter(self) -> None:
        adapter = self._shared.adapter
        if not self._adapter_open:
            self._adapter_open = True
            with adapter_errors():
                await adapter.open()
        if not isinstance(adapter, BatchAdapter):
            return
        if not (adapter.exactly_once or await self.lease.check(intents.LOAD)):
            return
        with adapter_errors():
            await adapter.take_over()
        # Under the fence: a relay that was paused until now has just displaced its successor's
        # producer, and must not go on to use its own.
        for intent in await self.lease.check(intents.LOAD):
            with adapter_errors():
                committed = await adapter.committed_token()
            await intents.settle(self.lease.db, self.lease.token, self.journal, intent, committed)
            await self._flush()
        if adapter.exactly_once:
            # From here on, finding no token can only mean that the broker has forgotten it.
            with adapter_errors():
                await adapter.commit_token(_BASELINE_TOKEN)

    async def _shed(self, share: int) -> None:
        """Stops sending on the lanes beyond `share`, and frees them once their sends settle."""
        staying = lanes_in(self.lease.lanes & ~self._leaving)
        self._leaving |= sum(1 << lane for lane in staying[share:])
        leaving = self._leaving
        if self._active & leaving:
            self._active &= ~leaving
            self._log.progress.drop_lanes(leaving)
            self._replays.follow(self._followed.replays if self._followed else {}, self._active)

        def is_leaving(message: Message) -> bool:
            return bool(leaving >> message.lane & 1)

        self.sender.withdraw(is_leaving)
        if not self.sender.in_flight(is_leaving):
            await self._flush()
            self.journal.drop_lanes(leaving)
            await self.lease.release(leaving)
            self._leaving = 0
            self._report_lanes()
            if self.sender.policy.asked_to_pause:
                raise LeaseLostError  # Starts afresh, from a standing that shows the pause.

    def _note_crashes(self, crashes: int) -> None:
        if crashes and self._proven_at is None:
            # What killed the last owner was in flight, so it comes up again among the first.
            self._proven_at = self.sender.settled + 2 * self.sender.most_in_flight
        self.sender.careful |= crashes >= _CRASHES_BEFORE_CARE

    def _note_survival(self) -> None:
        if self._proven_at is None or not self._active:
            return
        if self.sender.settled >= self._proven_at or (
            self.sender.events == 0 and self._feeder.exhausted
        ):
            self._proven_at, self.sender.careful = None, False
            self.journal.also("crashes", CLEAR_CRASHES)

    def _report_lanes(self) -> None:
        name = self._shared.adapter.destination.name
        log.info("Destination %s: holding %d lanes", name, self.lease.lanes.bit_count())
