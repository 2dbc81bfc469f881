"""Reads the events that operators have asked to send again."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple
from uuid import UUID

from outbox.relay.db import Database, LeaseLostError
from outbox.relay.journal import Journal
from outbox.relay.pacing import Pacer
from outbox.relay.pages import PageReader, Room, Selection, under_new_id
from outbox.relay.ranges import Ranges
from outbox.schemas.message import Message

_NEXT_PART = """
SELECT part, seqs::text FROM {schema}.replay_part
WHERE replay = %(replay)s AND part > %(after)s ORDER BY part LIMIT 1
"""

# Left alone, events that no longer exist would keep their replay unfinished.
_FORGET_MISSING = """
UPDATE {schema}.replay_part SET seqs = seqs - %(missing)s::int8multirange
WHERE replay = %(replay)s AND part = %(part)s;
DELETE FROM {schema}.replay_part WHERE replay = %(replay)s AND part = %(part)s AND isempty(seqs)
"""


class Replay(NamedTuple):
    id_namespace: UUID | None
    per_second: float | None


@dataclass(slots=True)
class _Cursor:
    """One pass over a replay for some lanes. Lanes taken later get a pass of their own."""

    replay: int
    lanes: int
    id_namespace: UUID | None
    pages: PageReader
    per_second: float | None = None
    pacer: Pacer | None = None
    part: int = -1
    left: Ranges = Ranges()  # noqa: RUF009
    finished: bool = False

    @property
    def due_at(self) -> float:
        if self.finished:
            return float("inf")
        return self.pacer.ready_at if self.pacer else 0.0


class ReplayReader:
    def __init__(self, db: Database, token: UUID, journal: Journal) -> None:
        self._db = db
        self._token = token
        self._journal = journal
        self._cursors: list[_Cursor] = []

    @property
    def due_at(self) -> float:
        """When, on the monotonic clock, there is more to read."""
        return min([cursor.due_at for cursor in self._cursors], default=float("inf"))

    def follow(self, replays: Mapping[int, Replay], lanes: int) -> set[int]:
        """Matches the running replays and the lanes held. Returns the replays that have ended."""
        ended = {cursor.replay for cursor in self._cursors} - replays.keys()
        for cursor in self._cursors:
            cursor.lanes &= lanes
        self._cursors = [c for c in self._cursors if c.lanes and c.replay in replays]
        for number, (id_namespace, per_second) in replays.items():
            if new := lanes - sum(c.lanes for c in self._cursors if c.replay == number):
                pages = PageReader(self._db, self._token, Selection(replay=number))
                self._cursors.append(_Cursor(number, new, id_namespace, pages))
            for cursor in self._cursors:
                if cursor.replay == number and cursor.per_second != per_second:
                    cursor.per_second = per_second
                    cursor.pacer = Pacer(per_second) if per_second else None
        return ended

    async def read(self, room: Room) -> list[Message]:
        cursor = next(c for c in self._cursors if c.due_at <= time.monotonic())
        self._cursors.remove(cursor)
        self._cursors.append(cursor)
        if not cursor.left and not await self._next_part(cursor):
            return []
        if cursor.pacer:
            room = room._replace(events=min(room.events, cursor.pacer.burst))
        page = await cursor.pages.read(cursor.left, cursor.lanes, room)
        if page is None:
            raise LeaseLostError
        asked = cursor.left & Ranges.span(0, page.end)
        cursor.left -= asked
        if missing := asked - page.seen:
            params = {"replay": cursor.replay, "part": cursor.part, "missing": str(missing)}
            await self._db.transact([_FORGET_MISSING], params)
        if cursor.pacer:
            # Other relays' events count too, so that all of them together keep to the rate.
            cursor.pacer.spend(page.seen.count)
        if cursor.id_namespace:
            return [under_new_id(message, cursor.id_namespace) for message in page.messages]
        return page.messages

    async def _next_part(self, cursor: _Cursor) -> bool:
        rows = await self._db.fetch(_NEXT_PART, {"replay": cursor.replay, "after": cursor.part})
        cursor.finished = not rows
        for cursor.part, seqs in rows:
            cursor.left = Ranges.parse(seqs)
            reach = self._journal.replay_reach
            reach[cursor.replay] = max(reach.get(cursor.replay, cursor.part), cursor.part)
        return bool(rows)
