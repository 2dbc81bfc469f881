"""Keeps a sender supplied from the log, from due deliveries and from replays, in turn."""

import time
from collections import deque
from collections.abc import Sequence
from operator import attrgetter

from outbox.relay.backlog import Backlog
from outbox.relay.delivery import queue_of
from outbox.relay.journal import Journal
from outbox.relay.log_reader import LogReader
from outbox.relay.pages import Room
from outbox.relay.replay_reader import ReplayReader
from outbox.relay.sender import Sender
from outbox.schemas.message import Message

_LONGEST_STALL = 0.25
_deliver_at = attrgetter("deliver_at")

Source = LogReader | Backlog | ReplayReader


class Feeder:
    def __init__(
        self,
        log: LogReader,
        backlog: Backlog,
        replays: ReplayReader,
        journal: Journal,
        sender: Sender,
    ) -> None:
        self._sources: deque[Source] = deque([backlog, log, replays])
        self._backlog = backlog
        self._journal = journal
        self._sender = sender
        self._fed_at = time.monotonic()
        self._rows_owed = 0

    @property
    def exhausted(self) -> bool:
        now = time.monotonic()
        return all(source.due_at > now for source in self._sources)

    async def feed(self, lanes: int) -> float:
        """Reads at most one page. Returns when, on the monotonic clock, to be called again."""
        now = time.monotonic()
        again_at = float("inf")
        for source in self._sources:
            share = self._sender.replay_share if isinstance(source, ReplayReader) else 1
            if (due_at := source.due_at) > now:
                again_at = min(again_at, due_at)
            elif source is not self._backlog and self._queues_go_first(now):
                again_at = min(again_at, now + _LONGEST_STALL)
            elif room := self._sender.room(share):
                self._sources.remove(source)
                self._sources.append(source)
                await self._read(source, lanes, room)
                self._fed_at = time.monotonic()
                return 0.0
            elif share == 1:
                if now - self._fed_at >= _LONGEST_STALL:
                    self._sender.make_room()
                    self._fed_at = now
                again_at = min(again_at, self._fed_at + _LONGEST_STALL)
        return again_at

    def _queues_go_first(self, now: float) -> bool:
        """While queues are moving, two rows leave for each that joins.

        Otherwise one failure would send a busy key through the table for good, at a tenth of the
        speed: its queue would grow faster than it drains.
        """
        moving = self._journal.held or self._journal.next.rows or self._backlog.due_at <= now
        self._rows_owed = max(self._rows_owed, 0) if moving else 0
        # A few stuck keys amid the rest owe little, and are not worth waiting for.
        return self._sender.keys_keep_pace and self._rows_owed > self._sender.window.events // 8

    async def _read(self, source: Source, lanes: int, room: Room) -> None:
        if isinstance(source, LogReader):
            await self._admit(self._without_scheduled(await source.read(lanes, room)))
        elif isinstance(source, ReplayReader):
            await self._admit(await source.read(room))
        else:
            due = await source.due(lanes, room, self._sender.depth)
            queued = [d.message for d in due if d.queued]
            self._rows_owed -= len(queued)
            self._sender.submit(queued)
            await self._admit([d.message for d in due if not d.queued])

    def _without_scheduled(self, messages: list[Message]) -> list[Message]:
        if not any(map(_deliver_at, messages)):
            return messages
        for message in filter(_deliver_at, messages):
            delivery = self._journal.delivery(message)
            self._journal.move(delivery, "scheduled", due_at=message.deliver_at, queued=False)
        return [message for message in messages if not message.deliver_at]

    async def _admit(self, messages: Sequence[Message]) -> None:
        """Events join their keys here: in memory, or in the table if earlier ones wait there."""
        if not messages:
            return
        if blocked := await self._backlog.blocked(messages):
            behind = [m for m in messages if queue_of(m) in blocked]
            self._journal.put_behind(behind)
            self._rows_owed += 2 * len(behind)
            messages = [m for m in messages if queue_of(m) not in blocked]
        self._sender.submit(messages)
