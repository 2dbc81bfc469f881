"""Deletes expired events that every destination has finished with."""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from outbox.relay.admin.store import Store

__all__ = ["Batch", "Place", "advance_frontier", "delete", "examine", "sweep_kept"]

BATCH_EVENTS = 5_000
BATCH_BYTES = 32 * 2**20

# The same judgement as the `event_state` view, made with set operations on a whole batch: the
# view's probes for each event are too slow to keep up with writers.
_EXAMINE = """
WITH expired AS MATERIALIZED (
    SELECT seq, lane, topic, created_at, pg_column_size(payload) AS bytes
    FROM {schema}.event
    WHERE (created_at, seq) > (coalesce(%(after_at)s::timestamptz, '-infinity'), %(after_seq)s)
      AND created_at <= %(through)s
    ORDER BY created_at, seq LIMIT %(events)s
), batch AS MATERIALIZED (
    SELECT * FROM (
        SELECT *, sum(bytes) OVER (ORDER BY created_at, seq) - coalesce(bytes, 0) AS earlier_bytes
        FROM expired) sized
    WHERE coalesce(earlier_bytes, 0) < %(bytes)s
), whole AS MATERIALIZED (
    SELECT range_agg(int8range(seq, seq + 1)) AS seqs FROM batch
), span AS MATERIALIZED (
    SELECT unnest(seqs) AS seqs FROM whole
), owed AS MATERIALIZED (
    SELECT e.seq, r.destination FROM batch e
    JOIN {schema}.route r ON {schema}.takes(r, e.seq, e.lane, e.topic, e.created_at)
), owed_to AS MATERIALIZED (
    SELECT destination, range_agg(int8range(seq, seq + 1)) AS seqs FROM owed GROUP BY destination
), covered AS MATERIALIZED (
    SELECT e.seq, r.destination, r.at >= e.created_at AS in_time
    -- One probe for the whole batch: a merged receipt is too large to unpack for each span.
    FROM (SELECT * FROM {schema}.receipt WHERE seqs && (SELECT seqs FROM whole) OFFSET 0) r
    JOIN owed_to USING (destination)
    CROSS JOIN LATERAL unnest(r.seqs * owed_to.seqs) part
    CROSS JOIN LATERAL (
        SELECT seq, lane, created_at FROM {schema}.event
        WHERE seq >= lower(part) AND seq < upper(part) OFFSET 0) e
    WHERE (r.lanes >> e.lane) & 1 = 1
), delivery AS MATERIALIZED (
    SELECT v.* FROM span CROSS JOIN LATERAL (
        SELECT seq, destination, replay, state, updated_at FROM {schema}.delivery
        WHERE seq >= lower(span.seqs) AND seq < upper(span.seqs) OFFSET 0) v
), dismissed AS (
    SELECT u.* FROM span CROSS JOIN LATERAL (
        SELECT seq, dismissed_at FROM {schema}.unrouted
        WHERE seq >= lower(span.seqs) AND seq < upper(span.seqs) AND dismissed_at IS NOT NULL
        OFFSET 0) u
), replaying AS (
    SELECT seqs FROM {schema}.replay_part
    UNION ALL
    -- A relay may yet report on what it was sending when the replay was cancelled.
    SELECT int8multirange(q.dropped_span)
    FROM {schema}.replay p JOIN {schema}.replay_request q ON q.replay = p.id
    WHERE q.dropped_span IS NOT NULL AND p.cancelled_at + interval '10 minutes' > least(
        now(), (SELECT at FROM {schema}.intent WHERE destination = p.destination))
), unsent AS MATERIALIZED (
    SELECT seq, destination FROM owed
    EXCEPT SELECT seq, destination FROM delivery WHERE replay = 0
    EXCEPT SELECT seq, destination FROM covered WHERE in_time
), finished AS (
    SELECT seq FROM owed
    UNION ALL SELECT seq FROM delivery WHERE replay = 0
    UNION ALL SELECT seq FROM dismissed WHERE dismissed_at <= %(cutoff)s
    EXCEPT SELECT seq FROM unsent
    EXCEPT SELECT seq FROM delivery
           WHERE state NOT IN ('sent', 'discarded') OR updated_at > %(cutoff)s
    EXCEPT SELECT generate_series(lower(part), upper(part) - 1)
           FROM replaying, unnest(replaying.seqs * (SELECT seqs FROM whole)) part
)
SELECT created_at, seq,
       (SELECT count(*) FROM batch) AS examined,
       (SELECT count(*) FROM batch) < (SELECT count(*) FROM expired)
           OR (SELECT count(*) FROM expired) = %(events)s AS more,
       ARRAY(SELECT seq FROM finished) AS finished,
       ARRAY(SELECT DISTINCT destination FROM (
           SELECT seq, destination FROM unsent
           INTERSECT SELECT seq, destination FROM covered WHERE NOT in_time) late) AS rewound
FROM batch ORDER BY created_at DESC, seq DESC LIMIT 1
"""

_DELETE = """
WITH deliveries AS (DELETE FROM {schema}.delivery WHERE seq = ANY (%(seqs)s::bigint[])),
     attempts AS (DELETE FROM {schema}.attempt WHERE seq = ANY (%(seqs)s::bigint[])),
     unrouted AS (DELETE FROM {schema}.unrouted WHERE seq = ANY (%(seqs)s::bigint[]))
DELETE FROM {schema}.event WHERE seq = ANY (%(seqs)s::bigint[])
"""

_ASK_FOR_RECOVERY = """
UPDATE {schema}.destination SET needs_recovery = true
WHERE id = ANY (%(destinations)s) AND NOT needs_recovery
"""

_PLACES = """
SELECT frontier_at, frontier_seq, sweep_at, sweep_seq,
       now() - make_interval(secs => %(period)s) AS cutoff
FROM {schema}.housekeeping
"""
_MOVE_FRONTIER = "UPDATE {schema}.housekeeping SET frontier_at = %(at)s, frontier_seq = %(seq)s"
_MOVE_SWEEP = "UPDATE {schema}.housekeeping SET sweep_at = %(at)s, sweep_seq = %(seq)s"


class Place(NamedTuple):
    """A place in the log, by time. The default is before every event."""

    at: datetime | None = None
    seq: int | None = None


@dataclass(frozen=True)
class Batch:
    end: Place
    examined: int
    more: bool
    finished: list[int]
    rewound: list[int]
    """Destinations for which an event was written after the receipt that covers it."""


def examine(
    store: "Store", after: Place, cutoff: datetime, through: datetime | None = None
) -> Batch:
    """Judges the next expired events. The verdict holds while the retention locks are held."""
    row = store.execute(
        _EXAMINE,
        {
            "after_at": after.at,
            "after_seq": after.seq or 0,
            "cutoff": cutoff,
            "through": min(cutoff, through or cutoff),
            "events": BATCH_EVENTS,
            "bytes": BATCH_BYTES,
        },
    ).fetchone()
    if row is None:
        return Batch(after, 0, False, [], [])
    return Batch(Place(row.created_at, row.seq), row.examined, row.more, row.finished, row.rewound)


def delete(store: "Store", batch: Batch) -> None:
    if batch.rewound:
        store.execute(_ASK_FOR_RECOVERY, {"destinations": batch.rewound})
    if batch.finished:
        store.execute(_DELETE, {"seqs": batch.finished})


def advance_frontier(store: "Store", period: float) -> bool:
    """Prunes a batch of events that have just expired. Returns whether there are more."""
    [places] = store.execute(_PLACES, {"period": period})
    batch = examine(store, Place(places.frontier_at, places.frontier_seq), places.cutoff)
    if batch.examined:
        store.execute(_MOVE_FRONTIER, batch.end._asdict())
        delete(store, batch)
    return batch.more


def sweep_kept(store: "Store", period: float) -> bool:
    """Looks again at a batch of events that had to be kept. Returns whether to hurry on.

    It hurries only while that pays, so a million kept events cost no more than a batch of them.
    """
    [places] = store.execute(_PLACES, {"period": period})
    if places.frontier_at is None:
        return False
    start = Place(places.sweep_at, places.sweep_seq)
    batch = examine(store, start, places.cutoff, through=places.frontier_at)
    end = batch.end if batch.more else Place()
    if end != start:
        store.execute(_MOVE_SWEEP, end._asdict())
    delete(store, batch)
    return batch.more and len(batch.finished) * 10 >= batch.examined
