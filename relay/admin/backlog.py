"""SQL for the events that a destination's relays have yet to read: those outside its receipts."""

from outbox.relay import coverage

__all__ = ["ALL_SEQS", "unread"]

ALL_SEQS = {"low": 0, "high": 2**63 - 1}

_TAKEN = """EXISTS (SELECT FROM routes
                   WHERE {schema}.takes(route, e.seq, e.lane, e.topic, e.created_at))"""


def unread(destination: object, condition: str = "true", page: str = "") -> str:
    """A query for (seq, created_at, deliver_at), with the parameters `low` and `high` for `seq`.

    `destination` is an expression for its id, `condition` is on the event `e`, and `page` is an
    ORDER BY and LIMIT for each stretch. The cost follows the backlog and the number of receipts,
    not the size of the log.
    """
    deliveries = f"{{schema}}.delivery v WHERE v.destination = {destination} AND v.replay = 0"
    # As a join, stale statistics would have this scan the stretch's deliveries for every event.
    no_delivery = f"NOT EXISTS (SELECT FROM {deliveries} AND v.seq = e.seq OFFSET 0)"
    return f"""
WITH dealt_with AS MATERIALIZED ({coverage.by_lane(coverage.receipts_of(destination))}
), alike AS MATERIALIZED (
    SELECT sum(1::bigint << lane)::bigint AS lanes,
           int8multirange(int8range(%(low)s, %(high)s)) - coalesce(seqs, int8multirange()) AS gaps
    FROM generate_series(0, 31) lane LEFT JOIN dealt_with USING (lane) GROUP BY gaps
), stretch AS MATERIALIZED (
    -- Within a stretch the same lanes are unread throughout.
    SELECT seq AS low, lead(seq) OVER (ORDER BY seq) AS high,
           (sum(sum(change)) OVER (ORDER BY seq))::bigint AS lanes
    FROM alike, unnest(gaps) gap,
         LATERAL (VALUES (lower(gap), lanes), (upper(gap), -lanes)) edge (seq, change)
    GROUP BY seq
), routes AS MATERIALIZED (
    SELECT route, like_pattern, CASE WHEN ended_at IS NULL THEN seqs END AS live_seqs
    FROM {{schema}}.route WHERE destination = {destination}
)
SELECT e.seq, e.created_at, e.deliver_at
FROM stretch CROSS JOIN LATERAL (
    SELECT e.seq, e.created_at, e.deliver_at FROM {{schema}}.event e
    WHERE stretch.lanes > 0 AND e.seq >= stretch.low AND e.seq < stretch.high
      AND (stretch.lanes >> e.lane) & 1 = 1 AND {condition}
      -- What holds for a whole stretch is asked once. Asking of each event costs ten times more.
      AND (e.topic LIKE ANY (ARRAY(SELECT like_pattern FROM routes
                                   WHERE live_seqs @> int8range(stretch.low, stretch.high)))
           OR e.topic LIKE ANY (ARRAY(SELECT like_pattern FROM routes)) AND {_TAKEN})
      AND (coalesce((SELECT min(v.seq) FROM {deliveries} AND v.seq >= stretch.low) >= stretch.high,
                    true)
           OR {no_delivery})
    {page} OFFSET 0
) e
UNION ALL
-- A rewound sequence writes events under old receipts, which do not speak for them. The upper
-- bound tells the planner that the range is narrow, and `+ 0` keeps it off the index on `seq`.
SELECT e.seq, e.created_at, e.deliver_at FROM (
    SELECT * FROM {{schema}}.event e
    WHERE created_at > (SELECT max(at) FROM {{schema}}.receipt WHERE destination = {destination})
      AND created_at < (SELECT 'infinity'::timestamptz)
      AND seq + 0 < (SELECT max(upper(seqs)) FROM dealt_with)
    OFFSET 0
) e
WHERE e.seq >= %(low)s AND e.seq < %(high)s AND {condition}
  AND NOT EXISTS (SELECT FROM alike WHERE (lanes >> e.lane) & 1 = 1 AND e.seq <@ gaps OFFSET 0)
  AND {_TAKEN} AND {no_delivery}
"""
