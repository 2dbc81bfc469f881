"""A relay's lease on one destination, and the lanes that it holds under it."""

from dataclasses import dataclass, field
from typing import Any
from uuid import UUID, uuid4

from outbox.relay.db import Database
from outbox.relay.journal import as_json
from outbox.relay.journal_sql import FENCE
from outbox.relay.pages import Selection
from outbox.relay.queues import LOCK_SHARED, PROMOTE_HEADS
from outbox.relay.ranges import lanes_in

# A route change locks the destination and then ends its leases. Sharing that lock means that a
# lease never outlives the routes which were read with it.
_JOIN = [
    "SELECT FROM {schema}.destination WHERE id = %(destination)s FOR SHARE",
    """INSERT INTO {schema}.lease (token, destination, relay, exclusive, expires_at)
       VALUES (%(token)s, %(destination)s, %(relay)s, %(exclusive)s,
               clock_timestamp() + make_interval(secs => %(seconds)s))
       ON CONFLICT DO NOTHING""",
    """SELECT like_pattern, seqs::text, created_at FROM {schema}.route
       WHERE destination = %(destination)s AND ended_at IS NULL ORDER BY id""",
]

# Deleting a lease, not its passing time, is what fences its holder: the row's lock orders that
# against the holder's renewals and writes. Only a lease that ran out counts as a crash: one that
# a restart of PostgreSQL or a route change ended says nothing about the events in flight.
_END_EXPIRED = """
WITH ended AS (
    DELETE FROM {schema}.lease WHERE token = ANY (ARRAY(
        SELECT token FROM {schema}.lease
        WHERE destination = %(destination)s AND token <> %(token)s
          AND (expires_at < clock_timestamp() OR server_started_at <> pg_postmaster_start_time())
        FOR UPDATE SKIP LOCKED))
    RETURNING token, server_started_at
), orphaned AS (
    UPDATE {schema}.lane SET owner = NULL, crashes = crashes + 1
    WHERE destination = %(destination)s AND owner = ANY (ARRAY(
        SELECT token FROM ended WHERE server_started_at = pg_postmaster_start_time()))
    RETURNING lane
)
UPDATE {schema}.delivery SET crashes = crashes + 1, watched = false
WHERE destination = %(destination)s AND state = 'sending' AND watched
  AND lane = ANY (ARRAY(SELECT lane FROM orphaned))
"""

# The vanished owners are listed first. As a join, the test would not be made again on a lane that
# someone else has just claimed.
_CLAIM = """
WITH free AS (
    SELECT lane FROM {schema}.lane
    WHERE destination = %(destination)s AND (owner IS NULL OR owner = ANY (ARRAY(
        SELECT owner FROM {schema}.lane
        WHERE destination = %(destination)s
          AND NOT EXISTS (SELECT FROM {schema}.lease WHERE token = owner))))
    ORDER BY lane
    LIMIT greatest(0, %(share)s - (
        SELECT count(*) FROM {schema}.lane
        WHERE destination = %(destination)s AND owner = %(token)s))
    FOR UPDATE SKIP LOCKED
)
UPDATE {schema}.lane SET owner = %(token)s
WHERE destination = %(destination)s AND lane = ANY (ARRAY(SELECT lane FROM free))
"""
_OWNED = """
SELECT coalesce(sum(1::bigint << lane), 0)::bigint, coalesce(max(crashes), 0) FROM {schema}.lane
WHERE destination = %(destination)s AND owner = %(token)s
"""

# The previous owner's sends. Their queues are promoted again afterwards.
_TAKE_OVER_SENDS = """
WITH interrupted AS (
    UPDATE {schema}.delivery SET
        state = CASE WHEN position IS NULL THEN 'retrying' ELSE 'waiting' END,
        due_at = CASE WHEN position IS NULL THEN now() END,
        uncertain = uncertain OR %(has_effects)s, tries = tries + 1, updated_at = now(),
        error = 'the relay stopped before it had an answer'
    WHERE destination = %(destination)s AND state = 'sending' AND lane = ANY (%(lanes)s)
    RETURNING seq, replay, error
)
INSERT INTO {schema}.attempt (seq, replay, destination, at, outcome, reason)
SELECT seq, replay, %(destination)s, now(), 'unknown', error FROM interrupted
"""
_INTERRUPTED_QUEUES = """
SELECT DISTINCT topic, key FROM {schema}.delivery
WHERE destination = %(destination)s AND state = 'sending' AND lane = ANY (%(lanes)s)
"""

_RELEASE = """
UPDATE {schema}.lane SET owner = NULL
WHERE destination = %(destination)s AND owner = %(token)s AND lane = ANY (%(lanes)s)
"""
CLEAR_CRASHES = """
UPDATE {schema}.lane SET crashes = 0
WHERE destination = %(destination)s AND owner = %(token)s AND crashes > 0
"""
_LEAVE = "DELETE FROM {schema}.lease WHERE token = %(token)s"


@dataclass(slots=True)
class Lease:
    db: Database
    destination: int
    token: UUID = field(default_factory=uuid4)
    lanes: int = 0
    valid_until: float = 0.0
    """On the monotonic clock. No other relay can have the lanes before then."""
    lapsed_at: float = float("-inf")

    async def join(self, relay: str, seconds: float, *, exclusive: bool) -> Selection:
        """Returns the destination's recorded routes."""
        routes = await self._run(_JOIN, relay=relay, seconds=seconds, exclusive=exclusive)
        conditions, params = [], dict[str, Any]()
        for n, (pattern, seqs, since) in enumerate(routes):
            conditions.append(
                f"topic LIKE %(pattern{n})s AND "
                f"(seq <@ %(seqs{n})s::int8multirange OR created_at > %(since{n})s)"
            )
            params |= {f"pattern{n}": pattern, f"seqs{n}": seqs, f"since{n}": since}
        return Selection(" OR ".join(conditions) or "false", params)

    async def claim(self, share: int) -> int:
        """Takes free lanes, up to `share` in all. Returns the most crashes that any has seen."""
        [(self.lanes, crashes)] = await self._run(
            [FENCE, _END_EXPIRED, _CLAIM, _OWNED], share=share
        )
        return int(crashes)

    async def take_over_sends(self, lanes: int, *, has_effects: bool) -> None:
        """Makes the sends that the last owner of `lanes` left unanswered due again."""
        if queues := await self._run([_INTERRUPTED_QUEUES], lanes=lanes_in(lanes)):
            await self._run(
                [FENCE, LOCK_SHARED, _TAKE_OVER_SENDS, PROMOTE_HEADS],
                lanes=lanes_in(lanes),
                has_effects=has_effects,
                queues=as_json(queues),
            )

    async def check(self, statement: str) -> list[Any]:
        """Runs a query, provided that the lease still holds."""
        return await self._run([FENCE, statement])

    async def release(self, lanes: int) -> None:
        self.lanes &= ~lanes
        await self._run([FENCE, _RELEASE], lanes=lanes_in(lanes))

    async def leave(self) -> None:
        self.lanes, self.valid_until = 0, 0.0
        await self._run([_LEAVE])

    async def _run(self, statements: list[str], **params: Any) -> list[Any]:
        own = {"token": self.token, "destination": self.destination}
        return await self.db.transact(statements, own | params)
