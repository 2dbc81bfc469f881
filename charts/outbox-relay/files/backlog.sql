-- Events beyond each lane's furthest receipt, counted only as far as the largest scale needs.
-- More relays cannot help a destination that is paused or failing, so those are left out.
WITH reached AS (
    SELECT destination, lanes, max(upper(seqs)) AS seq FROM {schema}.receipt GROUP BY 1, 2
), marks AS MATERIALIZED (
    SELECT id, min(seq) AS lowest, array_agg(seq ORDER BY lane) AS by_lane
    FROM (
        SELECT d.id, lane, coalesce(max(r.seq), 0) AS seq
        FROM {schema}.destination d
        CROSS JOIN generate_series(0, 31) lane
        LEFT JOIN reached r ON r.destination = d.id AND (r.lanes >> lane) & 1 = 1
        WHERE d.forgotten_at IS NULL AND d.paused_at IS NULL AND NOT EXISTS (
            SELECT FROM {schema}.lease l
            WHERE l.destination = d.id AND l.failing_since IS NOT NULL AND l.expires_at > now())
        GROUP BY d.id, lane
    ) each_lane
    GROUP BY id
)
SELECT count(*) FROM (
    SELECT FROM marks m
    CROSS JOIN LATERAL (
        SELECT seq, lane, topic, created_at FROM {schema}.event
        WHERE seq >= m.lowest ORDER BY seq OFFSET 0
    ) e
    WHERE e.seq >= m.by_lane[e.lane + 1] AND EXISTS (
        SELECT FROM {schema}.route r
        WHERE r.destination = m.id AND {schema}.takes(r, e.seq, e.lane, e.topic, e.created_at))
    LIMIT {limit}
) backlog
