-- Which consumer has handled which event. Retention prunes by `claimed_at`.
CREATE TABLE {schema}.inbox (
    claimed_at timestamptz NOT NULL DEFAULT now(),
    consumer text COLLATE "C" NOT NULL,
    -- Text, because other producers' ids need not be UUIDs.
    event_id text COLLATE "C" NOT NULL,
    CONSTRAINT inbox_pkey PRIMARY KEY (consumer, event_id)
);
CREATE INDEX inbox_by_time ON {schema}.inbox (claimed_at);
