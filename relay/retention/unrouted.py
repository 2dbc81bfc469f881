"""Keeps the table `unrouted` up to date, so that nobody has to search the log for such events."""

from typing import TYPE_CHECKING

from outbox.relay import coverage

if TYPE_CHECKING:
    from outbox.relay.admin.store import Store

__all__ = ["settle_replayed", "survey"]

BATCH_SURVEYED = 50_000
BATCH_SETTLED = 5_000

# Once all 32 lanes of any destination have dealt with a `seq`, no event can appear there later.
_SURVEY = f"""
WITH old AS MATERIALIZED (
    SELECT seqs, at, int8multirange(int8range(0, 9223372036854775807)) - seqs AS rest
    FROM {{schema}}.survey
), touching AS (
    -- An open writer amid rollbacks leaves `rest` in thousands of pieces. Comparing it with a range
    -- is a binary search, but with a whole receipt it would be a walk through all of them.
    SELECT destination, lanes, int8multirange(part) AS seqs
    FROM {{schema}}.receipt, unnest(seqs) part
    WHERE seqs && (SELECT range_merge(rest) FROM old) AND part && (SELECT rest FROM old)
), recent AS (
    SELECT destination, lanes, seqs * (SELECT rest FROM old) AS seqs
    FROM ({coverage.by_mask("touching")}) by_mask
), closed AS MATERIALIZED (
    SELECT coalesce(range_agg(part), int8multirange()) AS seqs
    FROM (SELECT range_intersect_agg(seqs) AS seqs
          FROM ({coverage.by_lane("recent")}) by_lane
          GROUP BY destination HAVING count(*) = 32) by_destination, unnest(seqs) part
), batch AS MATERIALIZED (
    -- unnest() gives the ranges in ascending order, so this counts from the first event.
    SELECT seqs * int8multirange(int8range(0, %(limit)s + (
        SELECT e.seq FROM unnest(seqs) part CROSS JOIN LATERAL (
            SELECT seq FROM {{schema}}.event
            WHERE seq >= lower(part) AND seq < upper(part) ORDER BY seq LIMIT 1) e
        LIMIT 1))) AS seqs
    FROM closed
), written AS NOT MATERIALIZED (
    SELECT seq, lane, topic, created_at FROM {{schema}}.event
    WHERE created_at > (SELECT at FROM old) AND created_at < (SELECT 'infinity'::timestamptz)
), noted AS (
    INSERT INTO {{schema}}.unrouted (seq)
    SELECT seq FROM (
        SELECT e.* FROM unnest((SELECT seqs FROM batch)) part CROSS JOIN LATERAL (
            SELECT seq, lane, topic, created_at FROM {{schema}}.event
            WHERE seq >= lower(part) AND seq < upper(part)
              -- The quick test, which clears nearly every event.
              AND topic NOT LIKE ALL (ARRAY(SELECT like_pattern FROM {{schema}}.route
                                            WHERE ended_at IS NULL AND seqs @> part))
            OFFSET 0) e
        UNION ALL
        SELECT * FROM written WHERE seq <@ (SELECT seqs FROM old)) e
    WHERE NOT EXISTS (SELECT FROM {{schema}}.route r
                      WHERE {{schema}}.takes(r, e.seq, e.lane, e.topic, e.created_at))
      AND NOT EXISTS (SELECT FROM {{schema}}.delivery v
                      WHERE v.seq = e.seq AND v.replay = 0 OFFSET 0)
    ON CONFLICT DO NOTHING
)
UPDATE {{schema}}.housekeeping
SET surveyed = old.seqs + batch.seqs,
    surveyed_at = now(),
    surveyed_routes = ARRAY(SELECT id FROM {{schema}}.route WHERE ended_at IS NULL)
FROM old, closed, batch
WHERE NOT isempty(closed.seqs) OR EXISTS (SELECT FROM written)
RETURNING batch.seqs <> closed.seqs
"""

# Below a replay's first remaining part, an event without a `delivery` row was acknowledged.
_SETTLE = """
WITH outcome AS MATERIALIZED (
    SELECT u.seq, p.destination, u.sent
    FROM {schema}.replay p CROSS JOIN LATERAL (
        SELECT seq, coalesce(state, 'sent') = 'sent' AS sent FROM (
            SELECT seq, (SELECT state FROM {schema}.delivery v
                         WHERE (v.seq, v.destination, v.replay) = (u.seq, p.destination, p.id))
            FROM {schema}.unrouted u
            WHERE u.replay = p.id AND u.seq < coalesce(
                (SELECT lower(seqs) FROM {schema}.replay_part
                 WHERE replay = p.id AND NOT isempty(seqs) ORDER BY part LIMIT 1),
                9223372036854775807)
            OFFSET 0) passed
        WHERE coalesce(state, 'sent') IN ('sent', 'discarded')) u
    LIMIT %(limit)s
), recorded AS (
    INSERT INTO {schema}.delivery (seq, destination, lane, topic, key, state)
    SELECT seq, destination, lane, topic, key, 'sent'
    FROM outcome JOIN {schema}.event USING (seq) WHERE sent
    ON CONFLICT DO NOTHING
), routed AS (
    DELETE FROM {schema}.unrouted WHERE seq = ANY (ARRAY(SELECT seq FROM outcome WHERE sent))
), still_unrouted AS (
    UPDATE {schema}.unrouted SET replay = NULL
    WHERE seq = ANY (ARRAY(SELECT seq FROM outcome WHERE NOT sent))
)
SELECT count(*) FROM outcome
"""

_ANY_REPLAYED = "SELECT EXISTS (SELECT FROM {schema}.unrouted WHERE replay IS NOT NULL)"


def survey(store: "Store") -> bool:
    """Notes the unrouted events in the next stretch of the log. Returns whether there is more."""
    return bool(store.scalar(_SURVEY, {"limit": BATCH_SURVEYED}))


def settle_replayed(store: "Store") -> bool:
    """Records unrouted events that a replay delivered as sent. Returns whether there are more."""
    return bool(
        store.scalar(_ANY_REPLAYED)
        and store.scalar(_SETTLE, {"limit": BATCH_SETTLED}) == BATCH_SETTLED
    )
