"""SQL for the events that a destination's relays have yet to read: those outside its receipts."""

__all__ = ["ALL_SEQS", "UNREAD"]

ALL_SEQS = {"low": 0, "high": 2**63 - 1}

# Formatted with `destination`, an expression for its id, `condition` on the event `e`, and `page`,
# an ORDER BY and LIMIT for each gap. It takes the parameters `low` and `high`, which bound `seq`.
# The cost follows the backlog and the number of receipts, not the size of the log.
UNREAD = """
WITH by_mask AS MATERIALIZED (
    SELECT lanes, range_agg(span) AS seqs
    FROM {{schema}}.receipt, unnest(seqs) span WHERE destination = {destination} GROUP BY lanes
), by_lane AS MATERIALIZED (
    SELECT lane, int8multirange(int8range(%(low)s, %(high)s)) - coalesce((
        SELECT range_agg(span) FROM by_mask, unnest(seqs) span WHERE (lanes >> lane) & 1 = 1
    ), int8multirange()) AS gaps
    FROM generate_series(0, 31) lane
), lanes AS MATERIALIZED (
    SELECT array_agg(gaps ORDER BY lane) AS gaps FROM by_lane
), routes AS MATERIALIZED (
    SELECT route FROM {{schema}}.route WHERE destination = {destination}
)
SELECT e.seq, e.created_at, e.deliver_at
FROM (SELECT unnest(range_agg(gap)) AS gap FROM by_lane, unnest(gaps) gap) open
CROSS JOIN LATERAL (
    SELECT e.seq, e.created_at, e.deliver_at FROM {{schema}}.event e
    WHERE e.seq >= lower(gap) AND e.seq < upper(gap) AND {condition}
      AND e.seq <@ (SELECT gaps FROM lanes)[e.lane + 1]
      AND EXISTS (SELECT FROM routes
                  WHERE {{schema}}.takes(route, e.seq, e.lane, e.topic, e.created_at))
      -- As a join, stale statistics would have this scan the gap's deliveries for every event.
      AND NOT EXISTS (SELECT FROM {{schema}}.delivery v
                      WHERE v.seq = e.seq AND v.destination = {destination} AND v.replay = 0
                      OFFSET 0)
    {page} OFFSET 0
) e
UNION ALL
-- A rewound sequence writes events under old receipts, which do not speak for them. The upper
-- bound tells the planner that the range is narrow.
SELECT e.seq, e.created_at, e.deliver_at FROM (
    SELECT * FROM {{schema}}.event e
    WHERE created_at > (SELECT max(at) FROM {{schema}}.receipt WHERE destination = {destination})
      AND created_at < (SELECT 'infinity'::timestamptz)
      AND NOT seq <@ (SELECT gaps FROM lanes)[lane + 1]
    OFFSET 0
) e
WHERE e.seq >= %(low)s AND e.seq < %(high)s AND {condition}
  AND EXISTS (SELECT FROM routes
              WHERE {{schema}}.takes(route, e.seq, e.lane, e.topic, e.created_at))
  AND NOT EXISTS (SELECT FROM {{schema}}.delivery v
                  WHERE v.seq = e.seq AND v.destination = {destination} AND v.replay = 0 OFFSET 0)
"""
