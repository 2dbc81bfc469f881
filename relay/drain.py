"""Decides when `outbox relay --drain` is finished."""

import asyncio
import time
from collections.abc import Mapping

from outbox.errors import OutboxError
from outbox.relay.db import Database
from outbox.relay.log_reader import load_receipts
from outbox.relay.progress import Progress
from outbox.relay.ranges import ALL_LANES
from outbox.relay.worker import Worker

_UNREAD = """
SELECT FROM unnest(%(ranges)s::int8multirange) unread
CROSS JOIN LATERAL (
    SELECT FROM {schema}.event
    WHERE seq >= lower(unread) AND seq < upper(unread) AND (%(lanes)s::bigint >> lane) & 1 = 1
    ORDER BY seq LIMIT 1) event
LIMIT 1
"""
# Not now(), which can be older than a row that became due before the snapshot was taken.
_DUE = """
SELECT FROM {schema}.lane l WHERE destination = %(destination)s AND clock_timestamp() >= (
    SELECT due_at FROM {schema}.delivery
    WHERE destination = l.destination AND lane = l.lane AND due_at IS NOT NULL
    ORDER BY due_at LIMIT 1)
UNION ALL
SELECT FROM {schema}.delivery WHERE destination = %(destination)s AND state = 'sending'
UNION ALL
SELECT FROM {schema}.replay JOIN {schema}.replay_part ON replay = id
WHERE destination = %(destination)s
LIMIT 1
"""


async def until_drained(db: Database, workers: Mapping[str, Worker], patience: float) -> None:
    """Returns once nothing is due, at this relay or any other. Raises if that is not in sight."""
    waiting = dict(workers)
    while waiting:
        await asyncio.sleep(0.02)
        if db.failing_since and time.monotonic() - db.failing_since > patience:
            raise OutboxError("PostgreSQL stayed unavailable. Run the drain again once it is back.")
        for name, worker in list(waiting.items()):
            breaker, timeout = worker.shared.breaker, worker.shared.adapter.settings.timeout
            if await _drained(db, worker, patience):
                del waiting[name]
            elif breaker.opened_at and worker.shared.clock.now() - breaker.opened_at > max(
                patience, timeout
            ):
                await until_drained(db, {n: w for n, w in waiting.items() if n != name}, patience)
                raise OutboxError(
                    f"Destination {name} keeps failing: {breaker.problem}. "
                    "Its events are kept. Run the drain again once it is mended."
                )


async def _drained(db: Database, worker: Worker, patience: float) -> bool:
    tenure = worker.tenure
    if worker.finished:
        return True
    if tenure is None or tenure.standing is None or not tenure.quiet:
        return False
    if tenure.standing.paused:
        return True
    try:
        async with asyncio.timeout(patience):
            return not await _anything_due(db, worker.destination)
    except TimeoutError:
        return False


async def _anything_due(db: Database, destination: int) -> bool:
    """Asks the database, since other relays, or a dead one, may hold some of the lanes."""
    progress = Progress()
    progress.add_lanes(ALL_LANES, await load_receipts(db, destination))
    for lanes, unread in progress.unread.groups.items():
        if await db.fetch(_UNREAD, {"ranges": str(unread), "lanes": lanes}):
            return True
    # Last, because events move from the log to the queues and never back.
    return bool(await db.fetch(_DUE, {"destination": destination}))
