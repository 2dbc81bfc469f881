"""Detects and repairs a sequence that was set back, as a logical-replication cutover leaves it.

New events then take values that old receipts cover. The sign that remains, even after the sequence
has caught up, is an event written later than every receipt that covers it.
"""

import asyncio
import contextlib
import logging
from datetime import datetime
from functools import partial
from typing import Any
from uuid import UUID

from psycopg import Connection

from outbox.database import execute
from outbox.relay.db import Database
from outbox.relay.handover import handed_over
from outbox.relay.log_reader import list_writers
from outbox.relay.queues import ENQUEUE
from outbox.relay.ranges import ALL_LANES
from outbox.relay.standing import Standing

log = logging.getLogger("outbox.relay")

# Receipts are merged only once audited, which can take two audits. The first ones come soon, so
# that this happens under short-lived leases too.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0

_HIGHEST_USED = """greatest(
    (SELECT max(seq) FROM {schema}.event),
    (SELECT max(upper(seqs)) - 1 FROM {schema}.receipt WHERE destination = %(destination)s))"""
_BEHIND = f"{_HIGHEST_USED} > coalesce(pg_sequence_last_value('{{schema}}.event_seq_seq'), 0)"

# Over `event_state s`: no relay has this event in a queue, and none has sent it.
_UNSENT = """s.destination_id = %(destination)s AND s.state IN ('pending', 'scheduled')
    AND NOT EXISTS (SELECT FROM {schema}.delivery v
                    WHERE v.seq = s.seq AND v.destination = s.destination_id AND v.replay = 0)"""
_COVERED = """EXISTS (
    SELECT FROM {schema}.receipt r
    WHERE r.seqs @> s.seq AND r.destination = s.destination_id AND (r.lanes >> s.lane) & 1 = 1)"""

# Only events written since a moment, below what was covered by that moment, need a closer look.
# The latest receipt is such a moment for a rewind while no relay ran, the last audit for the rest.
_AUDIT = f"""
SELECT coalesce({_BEHIND}, false) OR needs_recovery OR EXISTS (
    SELECT FROM unnest(ARRAY[
        audited_at, (SELECT max(at) FROM {{schema}}.receipt WHERE destination = d.id)]) since
    CROSS JOIN LATERAL (
        SELECT max(upper(seqs)) AS top FROM {{schema}}.receipt
        WHERE destination = d.id AND at <= since) covered
    CROSS JOIN LATERAL (
        SELECT seq FROM {{schema}}.event WHERE created_at > since AND seq < top
        ORDER BY created_at OFFSET 0) suspect
    CROSS JOIN LATERAL (
        SELECT FROM {{schema}}.event_state s
        WHERE s.seq = suspect.seq AND {_UNSENT} AND {_COVERED} OFFSET 0) hidden)
FROM {{schema}}.destination d WHERE id = %(destination)s
"""
_ADVANCE = """
UPDATE {schema}.destination SET audited_at = greatest(audited_at, %(at)s) WHERE id = %(destination)s
"""

_FLAG = "UPDATE {schema}.destination SET needs_recovery = %(needed)s WHERE id = %(destination)s"
# Writers may draw values between the test and the jump, so it lands well beyond them.
_MOVE_SEQUENCE = f"""
SELECT setval('{{schema}}.event_seq_seq', {_HIGHEST_USED} + 1000000) WHERE {_BEHIND}
"""
# Older events that still wait in the log go too, or the hidden ones would overtake them.
_TO_RECOVER = f"""
WITH unsent AS MATERIALIZED (
    SELECT seq, lane, topic, key, deliver_at, created_at, {_COVERED} AS hidden
    FROM {{schema}}.event_state s WHERE {_UNSENT})
SELECT seq, lane, topic, key, deliver_at, row_number() OVER (ORDER BY created_at, seq) AS rank
FROM unsent WHERE created_at <= (SELECT max(created_at) FROM unsent WHERE hidden)
"""
_RECOVER = f"""
WITH queued AS ({ENQUEUE.replace("{events}", _TO_RECOVER)} RETURNING seq), covered AS (
    INSERT INTO {{schema}}.receipt (destination, lanes, seqs, at)
    SELECT %(destination)s, {ALL_LANES}, range_agg(int8range(seq, seq + 1)), clock_timestamp()
    FROM queued HAVING count(*) > 0
)
SELECT count(*) FROM queued
"""


class RewoundError(Exception):
    """The destination must be recovered before anything more is read."""


class Auditor:
    def __init__(self, db: Database, token: UUID, destination: int) -> None:
        self._db = db
        self._token = token
        self._params = {"destination": destination}
        self._alarm = asyncio.Event()
        self._last_drawn = 0
        self._waiting: tuple[datetime, set[str]] | None = None

    def follow(self, standing: Standing) -> None:
        if standing.needs_recovery or standing.last_drawn < self._last_drawn:
            self._alarm.set()
        self._last_drawn = standing.last_drawn

    async def run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._alarm.wait(), pause)
            pause = min(pause * 3, _LONGEST_PAUSE)
            self._alarm.clear()
            await self.audit()

    async def audit(self) -> None:
        [(started_at,)] = await self._db.fetch("SELECT now()", {})
        writers = set(await list_writers(self._db, self._token))
        [(rewound,)] = await self._db.fetch(_AUDIT, self._params)
        if rewound:
            raise RewoundError
        # An event is written before it is visible, so a moment is cleared only by an audit made
        # after the writers that were open at that moment have finished.
        cleared_at = None
        if not writers:
            cleared_at, self._waiting = started_at, None
        elif self._waiting is None or self._waiting[1].isdisjoint(writers):
            cleared_at, self._waiting = self._waiting and self._waiting[0], (started_at, writers)
        if cleared_at:
            await self._db.transact([_ADVANCE], self._params | {"at": cleared_at})


def recover(schema: str, destination: int, connection: Connection[Any]) -> None:
    """Moves the sequence past everything used, and queues the events that it had hidden."""
    run = partial(execute, connection, schema)
    params = {"destination": destination}
    run(_FLAG, params | {"needed": True})
    run(_MOVE_SEQUENCE, params)
    with handed_over(connection, schema, [destination]):
        [(count,)] = run(_RECOVER, params)
        run(_FLAG, params | {"needed": False})
    log.warning(
        "The event sequence had been set back. It is repaired, and %d events requeued", count
    )
