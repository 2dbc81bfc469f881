"""Polls the end of the log once for all destinations: quickly while events flow, slowly if not.

Writers never NOTIFY, because that makes their commits queue behind each other.
"""

import asyncio
import time
from collections.abc import Callable

from outbox.relay.db import Database

_FASTEST, _SLOWEST = 0.001, 0.05
_POLLS_PER_CHANGE = 4


class Watcher:
    def __init__(self, db: Database, on_change: Callable[[], None]) -> None:
        self.changes = 0
        self._db = db
        self._on_change = on_change

    async def run(self) -> None:
        last = None
        changed_at = time.monotonic()
        usual_gap = longest_gap = _SLOWEST * _POLLS_PER_CHANGE
        while True:
            newest = await self._db.fetch("SELECT max(seq) FROM {schema}.event", {}, prepare=True)
            quiet = min(time.monotonic() - changed_at, longest_gap)
            if newest != last:
                last, changed_at = newest, time.monotonic()
                usual_gap = (usual_gap + quiet) / 2
                self.changes += 1
                self._on_change()
            await asyncio.sleep(max(max(usual_gap, quiet) / _POLLS_PER_CHANGE, _FASTEST))
