"""Merges receipts. No lane ever loses a range, and no receipt's time moves earlier.

Only receipts from before their destination's last audit are touched: a later time would otherwise
hide an event that a rewound sequence wrote under them.
"""

from typing import TYPE_CHECKING

from outbox.relay import coverage

if TYPE_CHECKING:
    from outbox.relay.admin.store import Store

__all__ = ["fold_emptied", "merge_by_minute"]

BATCH_RECEIPTS = 2_000

# The last minute is left alone, because the recent rate is read from it.
_AUDITED = """
SELECT id, date_trunc('minute', least(
    now() - interval '1 minute', CASE WHEN forgotten_at IS NULL THEN audited_at END)) AS before
FROM {schema}.destination WHERE NOT needs_recovery
"""

_MERGE = f"""
WITH gone AS (
    DELETE FROM {{schema}}.receipt WHERE id = ANY (ARRAY(
        SELECT r.id FROM ({_AUDITED}) d CROSS JOIN LATERAL (
            -- A batch runs on to the end of its last minute.
            SELECT date_trunc('minute', max(at)) + interval '1 minute' AS before FROM (
                SELECT at FROM {{schema}}.receipt
                WHERE destination = d.id AND NOT merged AND at < d.before
                ORDER BY at LIMIT %(limit)s) oldest
        ) batch CROSS JOIN LATERAL (
            SELECT id FROM {{schema}}.receipt
            WHERE destination = d.id AND NOT merged AND at < batch.before OFFSET 0) r))
    RETURNING destination, lanes, seqs, at, sent, acknowledged_at
), made AS (
    INSERT INTO {{schema}}.receipt (destination, lanes, seqs, at, sent, acknowledged_at, merged)
    SELECT destination, lanes,
           coalesce(range_agg(part.seqs) FILTER (WHERE part.seqs IS NOT NULL), int8multirange()),
           max(at), sum(sent) FILTER (WHERE coalesce(part.number, 1) = 1), max(acknowledged_at),
           true
    FROM gone LEFT JOIN LATERAL unnest(gone.seqs) WITH ORDINALITY part (seqs, number) ON true
    GROUP BY destination, lanes, date_trunc('minute', at)
    RETURNING id
)
SELECT (SELECT count(*) FROM gone) AS gone, (SELECT count(*) FROM made) AS made
"""

# Lanes with equal ranges share a row, so the masks of past rebalancings leave nothing behind.
_FOLD = f"""
WITH emptied AS MATERIALIZED (
    SELECT r.* FROM ({_AUDITED}) d CROSS JOIN LATERAL (
        SELECT id, destination, lanes, seqs, at, sent, acknowledged_at FROM {{schema}}.receipt r
        WHERE destination = d.id AND at < least(d.before, now() - make_interval(secs => %(period)s))
          AND NOT EXISTS (
              SELECT FROM unnest(r.seqs) part CROSS JOIN LATERAL (
                  SELECT FROM {{schema}}.event WHERE seq >= lower(part) AND seq < upper(part)
                  ORDER BY seq LIMIT 1) retained)
        ORDER BY at LIMIT %(limit)s) r
), folded AS (
    SELECT destination, sum(1::bigint << lane) AS lanes, seqs,
           row_number() OVER (PARTITION BY destination) = 1 AS first,
           count(*) OVER (PARTITION BY destination) AS size
    FROM ({coverage.by_lane("emptied")}) by_lane GROUP BY destination, seqs
), made AS (
    INSERT INTO {{schema}}.receipt (destination, lanes, seqs, at, sent, acknowledged_at, merged)
    SELECT destination, lanes, seqs, at, CASE WHEN first THEN sent ELSE 0 END, acknowledged_at, true
    FROM folded JOIN (
        SELECT destination, count(*) AS size, max(at) AS at, sum(sent) AS sent,
               max(acknowledged_at) AS acknowledged_at
        FROM emptied GROUP BY destination) total USING (destination)
    WHERE folded.size < total.size
    RETURNING destination
), gone AS (
    DELETE FROM {{schema}}.receipt WHERE id = ANY (ARRAY(
        SELECT id FROM emptied WHERE destination IN (SELECT destination FROM made)))
    RETURNING id
)
SELECT (SELECT count(*) FROM gone) AS gone, (SELECT count(*) FROM made) AS made
"""


def merge_by_minute(store: "Store") -> tuple[int, bool]:
    """Returns how many fewer receipts there are, and whether more may be left to merge."""
    [row] = store.execute(_MERGE, {"limit": BATCH_RECEIPTS})
    return row.gone - row.made, row.gone >= BATCH_RECEIPTS


def fold_emptied(store: "Store", period: float) -> tuple[int, bool]:
    """The same for receipts whose events are all pruned, so that their times no longer matter."""
    [row] = store.execute(_FOLD, {"limit": BATCH_RECEIPTS, "period": period})
    return row.gone - row.made, row.gone >= BATCH_RECEIPTS
