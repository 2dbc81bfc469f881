"""Polls the end of the log once for all destinations: quickly while events flow, slowly if not.

Writers never NOTIFY, because that makes their commits queue behind each other.
"""

import asyncio
import time
from collections.abc import Callable

from outbox.relay.db import Database

_NEWEST = "SELECT coalesce(max(seq), 0) FROM {schema}.event"
_FASTEST, _SLOWEST = 0.001, 0.05
_POLLS_PER_CHANGE = 4
# In a flood every poll would find something, so readers are woken without one, at a pace that lets
# batches form.
_FLOOD_PER_SECOND = 800
_FLOOD_INTERVAL = 0.0025
_FLOOD_READS_PER_POLL = 10


class Watcher:
    def __init__(self, db: Database, on_change: Callable[[], None]) -> None:
        self.changes = 0
        self._db = db
        self._on_change = on_change
        self._newest = 0
        self._changed_at = time.monotonic()

    async def run(self) -> None:
        usual_gap = longest_gap = _SLOWEST * _POLLS_PER_CHANGE
        while True:
            growth, quiet = await self._poll()
            if growth:
                usual_gap = (usual_gap + min(quiet, longest_gap)) / 2
            while usual_gap < 2 * _FLOOD_INTERVAL and growth > quiet * _FLOOD_PER_SECOND:
                for _ in range(_FLOOD_READS_PER_POLL):
                    await asyncio.sleep(_FLOOD_INTERVAL)
                    self._announce()
                growth, quiet = await self._poll()
            gap = min(max(usual_gap, quiet), longest_gap)
            await asyncio.sleep(max(gap / _POLLS_PER_CHANGE, _FASTEST))

    async def _poll(self) -> tuple[int, float]:
        """How far the end of the log has moved, and the seconds since it last did."""
        [(newest,)] = await self._db.fetch(_NEWEST, {}, prepare=True)
        growth, quiet = newest - self._newest, time.monotonic() - self._changed_at
        if growth:
            self._newest, self._changed_at = newest, time.monotonic()
            self._announce()
        return growth, quiet

    def _announce(self) -> None:
        self.changes += 1
        self._on_change()
