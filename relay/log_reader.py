"""Follows the event log for the lanes that a relay holds of one destination."""

import time
from uuid import UUID

from outbox.relay import coverage
from outbox.relay.db import Database, LeaseLostError
from outbox.relay.journal import Journal
from outbox.relay.pages import LEASE_HOLDS, PageReader, Room, Selection
from outbox.relay.progress import Progress
from outbox.relay.ranges import END, Ranges
from outbox.relay.watcher import Watcher
from outbox.schemas.message import Message

_LISTING_INTERVAL = 0.05

_RECEIPTS = f"SELECT lanes, seqs::text FROM ({coverage.by_mask(coverage.OWN_RECEIPTS)}) covered"

_WRITERS = f"""
WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE locktype IN ('relation', 'transactionid'))
SELECT {LEASE_HOLDS}, pg_current_snapshot()::text, (
    SELECT json_object_agg(writer.virtualtransaction, ARRAY(
        SELECT own.transactionid::text::bigint FROM locks own
        WHERE own.virtualtransaction = writer.virtualtransaction
          AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock'))
    FROM locks writer
    WHERE writer.relation = '{{schema}}.event'::regclass AND writer.mode = 'RowExclusiveLock'
      AND writer.database = (SELECT oid FROM pg_database WHERE datname = current_database()))
"""


async def list_writers(db: Database, token: UUID) -> dict[str, int | None]:
    """The transactions that may have drawn a `seq`, each with its xid if that is still running."""
    [(holds, snapshot, writers)] = await db.fetch(_WRITERS, {"token": token}, prepare=True)
    if not holds:
        raise LeaseLostError
    _, horizon, in_progress = snapshot.split(":")
    xmax, running = int(horizon), in_progress.split(",")

    def running_xid(own: list[int]) -> int | None:
        # Locks name xids without their epoch. The oldest is the top-level transaction's.
        xid = min((xmax + (short - xmax + 2**31) % 2**32 - 2**31 for short in own), default=None)
        return xid if xid is not None and (xid >= xmax or str(xid) in running) else None

    return {name: running_xid(own) for name, own in (writers or {}).items()}


async def load_receipts(db: Database, destination: int) -> dict[int, Ranges]:
    rows = await db.fetch(_RECEIPTS, {"destination": destination})
    return {lanes: Ranges.parse(covered) for lanes, covered in rows}


class LogReader:
    def __init__(
        self, db: Database, token: UUID, routes: Selection, watcher: Watcher, journal: Journal
    ) -> None:
        self.progress = Progress()
        self.caught_up = False
        self._db = db
        self._token = token
        self._pages = PageReader(db, token, routes)
        self._watcher = watcher
        self._journal = journal
        self._changes_seen = -1
        self._read_at = self._listed_at = self._found_at = 0.0

    @property
    def due_at(self) -> float:
        """When, on the monotonic clock, the next read is worth making."""
        if not self.caught_up or self._changes_seen != self._watcher.changes:
            return 0.0
        # The watcher cannot see a commit that fills a gap.
        if self.progress.has_gaps:
            return self._read_at + min(max(self._read_at - self._found_at, 0.002), 0.05)
        return self._read_at + (0.05 if self.progress.awaited_xids else 5.0)

    def add_lanes(self, lanes: int, receipts: dict[int, Ranges]) -> None:
        self.progress.add_lanes(lanes, receipts)
        self.caught_up = False

    async def read(self, lanes: int, room: Room) -> list[Message]:
        progress = self.progress
        self._changes_seen = self._watcher.changes
        if progress.has_gaps and time.monotonic() - self._listed_at >= _LISTING_INTERVAL:
            await self._list_writers()
        while not (
            page := await self._pages.read(
                progress.unread.of_any_lane(), lanes, room, progress.awaited_xids
            )
        ):
            await self._list_writers()

        messages = page.messages
        if len(progress.unread.groups) > 1:
            messages = [m for m in messages if progress.unread.holds(m.lane, m.seq)]
        self._journal.passed(progress.note_read(page.seen, page.end), messages)
        self.caught_up = page.end == END
        self._read_at = time.monotonic()
        if page.seen:
            self._found_at = self._read_at
        return messages

    async def _list_writers(self) -> None:
        writers = await list_writers(self._db, self._token)
        self._listed_at = time.monotonic()
        self.progress.note_writers(writers, self._listed_at)
