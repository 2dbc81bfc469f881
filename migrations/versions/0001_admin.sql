-- Every change that an operator made.
CREATE TABLE {schema}.change (
    id bigint GENERATED ALWAYS AS IDENTITY CONSTRAINT change_pkey PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- `actor` is what the client says, `role` what the server knows.
    actor text NOT NULL,
    role text NOT NULL DEFAULT session_user,
    action text NOT NULL,
    details jsonb NOT NULL,
    count bigint NOT NULL DEFAULT 0
);

-- What was asked for, so that asking again joins a replay instead of doubling it.
CREATE TABLE {schema}.replay_request (
    replay bigint CONSTRAINT replay_request_pkey PRIMARY KEY
        CONSTRAINT replay_request_replay_fkey REFERENCES {schema}.replay ON DELETE CASCADE,
    -- One command makes a replay for each destination.
    change bigint NOT NULL,
    request jsonb NOT NULL,
    -- Someone set out to wait for the end, and has not seen it.
    awaited boolean NOT NULL,
    -- What was left when it was cancelled. Relays may still have some of it in flight.
    dropped bigint NOT NULL DEFAULT 0,
    dropped_span int8range
);

CREATE INDEX delivery_by_replay ON {schema}.delivery (replay, state)
    WHERE replay <> 0 AND state NOT IN ('sent', 'discarded');

-- The replay that is taking an unrouted event somewhere.
ALTER TABLE {schema}.unrouted ADD COLUMN replay bigint;
CREATE INDEX unrouted_by_replay ON {schema}.unrouted (replay, seq) WHERE replay IS NOT NULL;

ALTER TABLE {schema}.receipt ADD COLUMN merged boolean NOT NULL DEFAULT false;
CREATE INDEX receipt_unmerged ON {schema}.receipt (destination, at) WHERE NOT merged;

-- Where housekeeping has got to, so that any relay can take the next turn. One row.
CREATE TABLE {schema}.housekeeping (
    only_row boolean DEFAULT true CONSTRAINT housekeeping_pkey PRIMARY KEY
        CONSTRAINT housekeeping_only_row_check CHECK (only_row),
    worked_at timestamptz NOT NULL DEFAULT '-infinity',
    folded_at timestamptz NOT NULL DEFAULT '-infinity',
    -- The relays' retention periods, for an `outbox prune` that has no configuration file.
    periods jsonb,
    -- Two places in the index `event_by_time`. Events up to the frontier were looked at when they
    -- expired; the sweep goes round those that had to be kept.
    frontier_at timestamptz,
    frontier_seq bigint,
    sweep_at timestamptz,
    sweep_seq bigint,
    -- `unrouted` lists every unrouted event in `surveyed` that was written by `surveyed_at`,
    -- for as long as none of `surveyed_routes` has ended.
    surveyed int8multirange NOT NULL DEFAULT int8multirange(),
    surveyed_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    surveyed_routes integer[] NOT NULL DEFAULT ARRAY[]::integer[]
) WITH (fillfactor = 10);
INSERT INTO {schema}.housekeeping DEFAULT VALUES;

-- The part of the survey that still holds.
CREATE VIEW {schema}.survey AS
SELECT CASE WHEN surveyed_routes <@ ARRAY(SELECT id FROM {schema}.route WHERE ended_at IS NULL)
            -- The sum unpacks it once, or every use would.
            THEN surveyed + int8multirange() ELSE int8multirange() END AS seqs,
       surveyed_at AS at
FROM {schema}.housekeeping LIMIT 1;

-- Exactly the events that `event_state` calls unrouted, without reading the surveyed log.
-- Asking for those that are `noted` spares reading the rest of it too.
CREATE VIEW {schema}.unrouted_event AS
SELECT e.*
FROM (
    SELECT e.*, true AS noted FROM {schema}.unrouted u
    CROSS JOIN LATERAL (SELECT * FROM {schema}.event WHERE seq = u.seq OFFSET 0) e
    WHERE u.dismissed_at IS NULL
    UNION ALL
    SELECT e.*, false FROM (
        SELECT e.*
        FROM unnest((SELECT int8multirange(int8range(0, 9223372036854775807)) - seqs
                     FROM {schema}.survey)) gap
        CROSS JOIN LATERAL (
            SELECT * FROM {schema}.event
            WHERE seq >= lower(gap) AND seq < upper(gap)
              -- The quick test, which clears nearly every event.
              AND topic NOT LIKE ALL (ARRAY(SELECT like_pattern FROM {schema}.route
                                            WHERE ended_at IS NULL AND seqs @> gap))
            OFFSET 0) e
        UNION ALL
        -- Only a rewound sequence puts new events among the surveyed. The upper bound tells the
        -- planner that the range is narrow.
        SELECT * FROM {schema}.event
        WHERE created_at > (SELECT at FROM {schema}.survey)
          AND created_at < (SELECT 'infinity'::timestamptz)
          AND seq <@ (SELECT seqs FROM {schema}.survey)
    ) e
    WHERE NOT EXISTS (SELECT FROM {schema}.route r
                      WHERE {schema}.takes(r, e.seq, e.lane, e.topic, e.created_at))
      AND NOT EXISTS (SELECT FROM {schema}.unrouted u WHERE u.seq = e.seq OFFSET 0)
) e
WHERE NOT EXISTS (SELECT FROM {schema}.route r
                  WHERE {schema}.takes(r, e.seq, e.lane, e.topic, e.created_at))
  AND NOT EXISTS (SELECT FROM {schema}.delivery v WHERE v.seq = e.seq AND v.replay = 0 OFFSET 0);
