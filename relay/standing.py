"""One query that renews a relay's leases and says where it stands with each destination."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from uuid import UUID

from psycopg.rows import dict_row

from outbox.relay.breaker import Breaker
from outbox.relay.db import Clock, Database
from outbox.relay.journal import as_json
from outbox.relay.lease import Lease
from outbox.relay.replay_reader import Replay
from outbox.schemas.message import LANES

_STANDINGS = """
WITH mine AS (
    SELECT * FROM json_to_recordset(%(leases)s::json) AS given (
        token uuid, destination integer, renew boolean,
        last_failure_at float8, failing_since float8, problem text)
), renewed AS (
    UPDATE {schema}.lease SET
        expires_at = clock_timestamp() + make_interval(secs => %(seconds)s),
        last_failure_at = to_timestamp(mine.last_failure_at),
        failing_since = to_timestamp(mine.failing_since), problem = mine.problem
    FROM mine
    -- A lease that a long handover is ending must not hold up the others' renewal.
    WHERE lease.token = mine.token AND lease.token = ANY (ARRAY(
        SELECT token FROM {schema}.lease
        WHERE token IN (SELECT token FROM mine WHERE renew)
          AND server_started_at = pg_postmaster_start_time()
        FOR NO KEY UPDATE SKIP LOCKED))
    RETURNING lease.token
)
SELECT mine.token, mine.token IN (SELECT token FROM renewed) AS renewed,
       date_part('epoch', clock_timestamp()) AS now,
       d.forgotten_at IS NOT NULL AS forgotten, d.paused_at IS NOT NULL AS paused,
       coalesce(d.handover_until > now(), false) AS handing_over,
       d.needs_recovery, pg_sequence_last_value('{schema}.event_seq_seq') AS last_drawn,
       EXISTS (SELECT FROM {schema}.intent WHERE destination = d.id) AS has_intent,
       EXISTS (SELECT FROM {schema}.lease
               WHERE destination = d.id AND token <> ALL (peers.peers)) AS has_expired,
       peers.*, lanes.*,
       (SELECT date_part('epoch', max(acknowledged_at)) FROM {schema}.receipt
        WHERE destination = d.id) AS acknowledged_at,
       (SELECT json_agg(json_build_array(id, id_namespace, per_second)) FROM {schema}.replay
        WHERE destination = d.id AND EXISTS (
            SELECT FROM {schema}.replay_part WHERE replay = replay.id OFFSET 0)) AS replays
FROM mine JOIN {schema}.destination d ON d.id = mine.destination
CROSS JOIN LATERAL (
    SELECT array_agg(token ORDER BY exclusive DESC, joined_at, token) AS peers,
           bool_or(exclusive) AS exclusive,
           date_part('epoch', max(last_failure_at)) AS failed_at
    FROM {schema}.lease
    WHERE destination = d.id AND server_started_at = pg_postmaster_start_time()
      AND (expires_at > clock_timestamp() OR token = mine.token)
) peers
CROSS JOIN LATERAL (
    SELECT bool_or(owner IS NULL OR owner <> ALL (peers.peers)) AS free_lanes,
           date_part('epoch', min((
               SELECT due_at FROM {schema}.delivery
               WHERE destination = d.id AND lane = l.lane AND due_at IS NOT NULL
               ORDER BY due_at LIMIT 1)) FILTER (WHERE owner = mine.token)) AS next_due_at
    FROM {schema}.lane l WHERE l.destination = d.id
) lanes
"""


@dataclass(frozen=True, slots=True)
class Standing:
    holds: bool
    forgotten: bool
    paused: bool
    share: int
    """How many lanes this relay should hold."""
    whole: bool
    """The destination is worked by one relay, and only once that has every lane."""
    free_lanes: bool
    has_expired: bool
    needs_recovery: bool
    last_drawn: int
    next_due_at: float | None
    replays: dict[int, Replay]


def fair_share(rank: int, relays: int) -> int:
    return LANES // relays + (rank < LANES % relays)


async def read_standings(
    db: Database, clock: Clock, leases: Mapping[UUID, tuple[Lease, Breaker]], seconds: float
) -> dict[UUID, Standing]:
    asked_at = time.monotonic()
    reports = [
        {
            "token": token,
            "destination": lease.destination,
            "renew": lease.valid_until - asked_at < seconds - min(seconds / 5, 1.0),
            "last_failure_at": breaker.failed_at or None,
            "failing_since": breaker.opened_at,
            "problem": breaker.problem,
        }
        for token, (lease, breaker) in leases.items()
    ]
    params = {"leases": as_json(reports), "seconds": seconds}
    standings = {}
    for row in await db.fetch(_STANDINGS, params, rows=dict_row, prepare=True):
        clock.adjust(row["now"], asked_at)
        lease, breaker = leases[row["token"]]
        if row["renewed"]:
            if 0 < lease.valid_until < time.monotonic():
                lease.lapsed_at = time.monotonic()
            lease.valid_until = asked_at + seconds
        breaker.learn(row["acknowledged_at"] or 0.0, row["failed_at"] or 0.0)
        peers = row["peers"] or []
        holds = lease.token in peers
        whole = row["exclusive"] or row["has_intent"]
        if not holds:
            share, lease.valid_until = 0, 0.0
        elif row["paused"] or row["handing_over"] or row["forgotten"]:
            share = 0
        elif whole:
            share = LANES * (peers[0] == lease.token)
        else:
            share = fair_share(peers.index(lease.token), len(peers))
        standings[lease.token] = Standing(
            holds=holds,
            forgotten=row["forgotten"],
            paused=row["paused"],
            share=share,
            whole=whole,
            free_lanes=row["free_lanes"],
            has_expired=row["has_expired"],
            needs_recovery=row["needs_recovery"],
            last_drawn=row["last_drawn"] or 0,
            next_due_at=row["next_due_at"],
            replays={
                number: Replay(namespace and UUID(namespace), per_second)
                for number, namespace, per_second in row["replays"] or ()
            },
        )
    return standings
