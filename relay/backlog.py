"""Reads `delivery`: the rows that are due, and the keys that have rows waiting."""

import heapq
import time
from collections.abc import Iterable, Sequence
from typing import Any

from outbox.relay.db import Clock, Database
from outbox.relay.delivery import Delivery, Queue, queue_of
from outbox.relay.journal import Entries, Journal, as_json
from outbox.relay.pages import EVENT_FIELDS, EVENT_SIZE, Room, under_new_id
from outbox.relay.ranges import lanes_in
from outbox.schemas.message import Message

# Past this many blocked keys the table is asked about every key, to keep memory bounded.
_MOST_REMEMBERED = 50_000
_RECOUNT_SECONDS = 60.0
_MESSAGE_WIDTH = len(Message._fields)

_NOT_IN_HAND = """(seq, replay) NOT IN (
    SELECT * FROM unnest(%(seqs)s::bigint[], %(replays)s::bigint[]))"""

# Each due head brings along the rows behind it, so that a long queue drains in batches. Every
# step is a bounded walk along an index, however many rows are waiting, scheduled or dead.
_DUE = f"""
WITH due AS MATERIALIZED (
    SELECT head.* FROM unnest(%(lanes)s::smallint[]) held (lane)
    CROSS JOIN LATERAL (
        SELECT * FROM {{schema}}.delivery
        WHERE destination = %(destination)s AND lane = held.lane AND due_at <= now()
          AND {_NOT_IN_HAND}
        ORDER BY due_at, seq LIMIT %(per_lane)s
    ) head
    ORDER BY due_at, seq LIMIT %(events)s
)
SELECT v.seq, v.lane, {", ".join(EVENT_FIELDS)}, NULL::float8, v.replay,
       v.state, v.position IS NOT NULL, date_part('epoch', v.first_attempt_at),
       CASE WHEN v.tries > 0 THEN date_part('epoch', v.first_failure_at) END,
       v.tries, v.attempts, v.crashes, v.uncertain, v.error,
       (SELECT id_namespace FROM {{schema}}.replay WHERE id = v.replay AND v.replay > 0)
FROM (
    SELECT v.*, sum(size) OVER (ORDER BY due.due_at, due.seq, due.replay, v.position) - size
                AS bytes_before
    FROM due
    CROSS JOIN LATERAL (
        SELECT due.*
        UNION ALL (
            SELECT * FROM {{schema}}.delivery
            WHERE destination = %(destination)s AND key = due.key AND topic = due.topic
              AND position > due.position
            ORDER BY position
            LIMIT least(%(depth)s, %(events)s / (SELECT count(*) FROM due)) - 1)
    ) v
    CROSS JOIN LATERAL (
        SELECT {EVENT_SIZE} AS size FROM {{schema}}.event e WHERE e.seq = v.seq OFFSET 0
    ) measured
) v
CROSS JOIN LATERAL (SELECT * FROM {{schema}}.event WHERE seq = v.seq OFFSET 0) e
WHERE bytes_before < %(bytes)s
"""

_BLOCKED = f"""
SELECT queue ->> 0, queue ->> 1
FROM json_array_elements(%(queues)s::json) queue
CROSS JOIN LATERAL (
    SELECT FROM {{schema}}.delivery
    WHERE destination = %(destination)s AND key = queue ->> 1 AND topic = queue ->> 0
      AND position IS NOT NULL AND {_NOT_IN_HAND}
    ORDER BY position LIMIT 1
) waiting
"""

# Hops from one queue to the next, so a million rows behind one key cost one step.
_QUEUES = """
WITH RECURSIVE queue AS (
    (SELECT key, topic FROM {schema}.delivery
     WHERE destination = %(destination)s AND position IS NOT NULL ORDER BY key, topic LIMIT 1)
    UNION ALL
    SELECT next.* FROM queue CROSS JOIN LATERAL (
        SELECT key, topic FROM {schema}.delivery
        WHERE destination = %(destination)s AND position IS NOT NULL
          AND (key, topic) > (queue.key, queue.topic)
        ORDER BY key, topic LIMIT 1
    ) next
)
SELECT topic, key FROM queue LIMIT %(most)s
"""


class Backlog:
    def __init__(self, db: Database, clock: Clock, destination: int, journal: Journal) -> None:
        self._db = db
        self._clock = clock
        self._destination = destination
        self._journal = journal
        self._maybe_blocked: set[Queue] | None = set()
        self._surveyed_at = 0.0
        self._looks: list[float] = []

    @property
    def due_at(self) -> float:
        """When, on the monotonic clock, to look for due rows."""
        return self._looks[0] if self._looks else float("inf")

    def expect(self, due_at: float) -> None:
        """A row falls due at this database time. The regular tick announces distant ones."""
        wait = max(due_at - self._clock.now(), 0.0)
        if wait < 0.5 and (wait or self.due_at > time.monotonic()):
            heapq.heappush(self._looks, time.monotonic() + wait)

    def note_flush(self, entries: Entries) -> None:
        self._remember(entries.blocked)
        if entries.rows and self._maybe_blocked != set():
            self.expect(0.0)  # A row may have become its queue's head.
        for due_at in {round(d.due_at, 2) for d in entries.rows.values() if d.due_at}:
            self.expect(due_at + 0.005)

    async def survey(self) -> None:
        """Learns which keys have queues."""
        params = {"destination": self._destination, "most": _MOST_REMEMBERED + 1}
        self._maybe_blocked = set()
        self._remember(await self._db.fetch(_QUEUES, params))
        self._surveyed_at = time.monotonic()
        self.expect(0.0)

    async def due(self, lanes: int, room: Room, depth: int) -> list[Delivery]:
        """Due rows, each followed by up to `depth` of its queue, now in the journal's hands."""
        while self._looks and self._looks[0] <= time.monotonic():
            heapq.heappop(self._looks)
        params = self._in_hand() | {
            "lanes": lanes_in(lanes),
            "events": room.events,
            "per_lane": room.events // min(lanes.bit_count(), 8) + 1,
            "bytes": room.bytes,
            "depth": depth,
        }
        deliveries = []
        stopped: set[Queue] = set()
        for row in await self._db.fetch(_DUE, params):
            message = Message._make(row[:_MESSAGE_WIDTH])
            *progress, id_namespace = row[_MESSAGE_WIDTH:]
            if id_namespace:
                message = under_new_id(message, id_namespace)
            delivery = Delivery(message, *progress)
            if delivery.state in ("dead", "in_doubt"):
                stopped.add(queue_of(message))
            if not (stopped and delivery.queued and queue_of(message) in stopped):
                self._journal.held[message.seq, message.replay] = delivery
                deliveries.append(delivery)
        if deliveries:
            self.expect(0.0)
        return deliveries

    async def blocked(self, messages: Sequence[Message]) -> set[Queue]:
        """The keys among these that have earlier rows which are not in the sender's hands."""
        if self._maybe_blocked is None and time.monotonic() - self._surveyed_at > _RECOUNT_SECONDS:
            await self.survey()
        found: set[Queue] = set()
        if self._maybe_blocked != set():
            doubtful = {queue_of(m) for m in messages if m.key is not None}
            if self._maybe_blocked is not None:
                doubtful &= self._maybe_blocked
            if doubtful:
                params = self._in_hand() | {"queues": as_json(list(doubtful))}
                found = set(await self._db.fetch(_BLOCKED, params))
                if self._maybe_blocked is not None:
                    self._maybe_blocked -= doubtful - found
        # Read last, since a send may have failed during the query.
        return found | self._journal.next.blocked

    def _remember(self, queues: Iterable[Queue]) -> None:
        if self._maybe_blocked is not None:
            self._maybe_blocked.update(queues)
            if len(self._maybe_blocked) > _MOST_REMEMBERED:
                self._maybe_blocked = None

    def _in_hand(self) -> dict[str, Any]:
        keys = self._journal.in_hand
        return {
            "destination": self._destination,
            "seqs": "{" + ",".join([str(seq) for seq, _ in keys]) + "}",
            "replays": "{" + ",".join([str(replay) for _, replay in keys]) + "}",
        }
