-- Written once, by the application. Only retention deletes from it.
CREATE TABLE {schema}.event (
    -- Closing holes relies on values being drawn one at a time, in order.
    seq bigint GENERATED ALWAYS AS IDENTITY (CACHE 1) CONSTRAINT event_pkey PRIMARY KEY,
    -- The database's clock, never the writer's: it is compared with receipts' times.
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    deliver_at timestamptz,
    id uuid NOT NULL CONSTRAINT event_id_key UNIQUE,
    -- The first byte of SHA-256 of the key, or the id's last byte without a key, modulo 32.
    lane smallint NOT NULL,
    topic text COLLATE "C" NOT NULL,
    key text COLLATE "C",
    type text COLLATE "C",
    content_type text,
    dataschema text,
    traceparent text,
    tracestate text,
    headers json,
    payload bytea
);
CREATE INDEX event_by_time ON {schema}.event (created_at, seq);
CREATE INDEX event_by_key ON {schema}.event (key, seq) WHERE key IS NOT NULL;

CREATE TABLE {schema}.destination (
    id integer GENERATED ALWAYS AS IDENTITY CONSTRAINT destination_pkey PRIMARY KEY,
    -- Idempotency keys and the transactional id derive from this, so they survive a rename.
    identity uuid NOT NULL DEFAULT gen_random_uuid(),
    name text NOT NULL,
    former_names text[] NOT NULL DEFAULT ARRAY[]::text[],
    type text NOT NULL,
    -- Sending an event here again can repeat a real effect.
    has_effects boolean NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    paused_at timestamptz,
    paused_reason text,
    -- Until then relays finish their sends and hold no lanes, so that routes can change.
    handover_until timestamptz,
    -- Events written before this were checked against a rewound sequence.
    audited_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- Set on finding an event that was written after the receipt that covers it.
    needs_recovery boolean NOT NULL DEFAULT false,
    forgotten_at timestamptz
);
CREATE UNIQUE INDEX destination_name_key ON {schema}.destination (name) WHERE forgotten_at IS NULL;

-- Which events a destination takes. A forgotten route shrinks to what it had dealt with.
CREATE TABLE {schema}.route (
    id integer GENERATED ALWAYS AS IDENTITY CONSTRAINT route_pkey PRIMARY KEY,
    destination integer NOT NULL CONSTRAINT route_destination_fkey REFERENCES {schema}.destination,
    pattern text COLLATE "C" NOT NULL,
    like_pattern text COLLATE "C" NOT NULL
        GENERATED ALWAYS AS (replace(replace(pattern, '_', chr(92) || '_'), '*', chr(37))) STORED,
    lanes bigint NOT NULL DEFAULT 4294967295,
    seqs int8multirange NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    ended_at timestamptz
);

-- One relay's right to work on one destination. Its token fences every read and write.
-- Unlogged on purpose: a crash or a failover empties it, which fences everyone who remembers a
-- position from before, even behind a pooler that hides the event.
CREATE UNLOGGED TABLE {schema}.lease (
    token uuid CONSTRAINT lease_pkey PRIMARY KEY,
    destination integer NOT NULL,
    relay text NOT NULL,
    -- This relay needs all of the destination's lanes or none.
    exclusive boolean NOT NULL,
    server_started_at timestamptz NOT NULL DEFAULT pg_postmaster_start_time(),
    joined_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires_at timestamptz NOT NULL,
    -- Rises when the relay has given up on a connection, whose last write may yet arrive.
    epoch bigint NOT NULL DEFAULT 0,
    -- The latest failure that no single event could be blamed for.
    last_failure_at timestamptz,
    -- Set while the circuit breaker is open.
    failing_since timestamptz,
    problem text
) WITH (fillfactor = 50);

-- A fixed share of a destination's keys. It is free unless its owner is a row of `lease`.
CREATE TABLE {schema}.lane (
    destination integer NOT NULL CONSTRAINT lane_destination_fkey REFERENCES {schema}.destination,
    lane smallint NOT NULL,
    owner uuid,
    -- How many owners in a row died before finishing the first events they took.
    crashes integer NOT NULL DEFAULT 0,
    CONSTRAINT lane_pkey PRIMARY KEY (destination, lane)
);

-- The lanes in the bit mask `lanes` have dealt with `seqs`: acknowledged, moved to `delivery`,
-- not routed here, or proven never to exist. It speaks only for events written no later than `at`.
CREATE TABLE {schema}.receipt (
    id bigint GENERATED ALWAYS AS IDENTITY CONSTRAINT receipt_pkey PRIMARY KEY,
    destination integer NOT NULL,
    lanes bigint NOT NULL,
    seqs int8multirange NOT NULL,
    at timestamptz NOT NULL,
    -- Acknowledgements on any path since the relay's last receipt, and the time of the latest.
    sent bigint NOT NULL DEFAULT 0,
    acknowledged_at timestamptz
);
CREATE INDEX receipt_by_time ON {schema}.receipt (destination, at);
CREATE INDEX receipt_by_seq ON {schema}.receipt USING gist (seqs);
CREATE INDEX receipt_by_acknowledgement ON {schema}.receipt (destination, acknowledged_at)
    WHERE acknowledged_at IS NOT NULL;

-- Only events that left the fast path. Rows with a `position` form their key's queue, of which
-- only the head is ever due. A row without one joins the queue when it is due.
CREATE TABLE {schema}.delivery (
    seq bigint NOT NULL,
    replay bigint NOT NULL DEFAULT 0,
    position bigint,
    due_at timestamptz,
    -- The provider's memory of the idempotency key is counted from here.
    first_attempt_at timestamptz,
    -- The event is blamed only if the destination has acknowledged another since.
    first_failure_at timestamptz,
    updated_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    destination integer NOT NULL,
    -- `tries` counts every failed send, `attempts` those that were the event's own fault.
    tries integer NOT NULL DEFAULT 0,
    attempts integer NOT NULL DEFAULT 0,
    -- Times in a row that a relay's lease ran out during a `watched` send of this event.
    crashes integer NOT NULL DEFAULT 0,
    lane smallint NOT NULL,
    -- An earlier call may have had its effect.
    uncertain boolean NOT NULL DEFAULT false,
    watched boolean NOT NULL DEFAULT false,
    state text NOT NULL CONSTRAINT delivery_state_check CHECK (state IN (
        'pending', 'sending', 'retrying', 'waiting', 'scheduled', 'dead', 'in_doubt',
        'sent', 'discarded')),
    topic text COLLATE "C" NOT NULL,
    key text COLLATE "C",
    error text,
    response_status integer,
    response_body bytea,
    CONSTRAINT delivery_pkey PRIMARY KEY (seq, destination, replay)
);
CREATE SEQUENCE {schema}.delivery_position OWNED BY {schema}.delivery.position;
CREATE INDEX delivery_due ON {schema}.delivery (destination, lane, due_at, seq)
    WHERE due_at IS NOT NULL;
CREATE INDEX delivery_queue ON {schema}.delivery (destination, key, topic, position)
    WHERE position IS NOT NULL;
CREATE INDEX delivery_unfinished ON {schema}.delivery (destination, state, seq)
    WHERE state NOT IN ('sent', 'discarded');
CREATE INDEX delivery_discarded ON {schema}.delivery (destination, seq) WHERE state = 'discarded';

-- The history of a delivery. An event acknowledged at once on the fast path has none.
CREATE TABLE {schema}.attempt (
    seq bigint NOT NULL,
    replay bigint NOT NULL,
    at timestamptz NOT NULL,
    destination integer NOT NULL,
    outcome text NOT NULL,
    reason text,
    response_status integer,
    response_body bytea
);
CREATE INDEX attempt_by_event ON {schema}.attempt (seq);
-- Without a key, a publication of all tables would make every DELETE fail.
ALTER TABLE {schema}.attempt REPLICA IDENTITY FULL;

-- The one exactly-once batch whose Kafka transaction may or may not have committed.
CREATE TABLE {schema}.intent (
    destination integer CONSTRAINT intent_pkey PRIMARY KEY,
    token uuid NOT NULL,
    -- For each replay (0 is the live log), the `seq` ranges in the batch.
    batch json NOT NULL,
    at timestamptz NOT NULL DEFAULT clock_timestamp()
);

CREATE TABLE {schema}.replay (
    id bigint GENERATED ALWAYS AS IDENTITY CONSTRAINT replay_pkey PRIMARY KEY,
    destination integer NOT NULL CONSTRAINT replay_destination_fkey REFERENCES {schema}.destination,
    -- When set, events go out under new ids derived from this and their own.
    id_namespace uuid,
    per_second double precision,
    total bigint NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    cancelled_at timestamptz
);

-- What a replay has yet to send, in ascending parts of a few thousand events. Relays subtract
-- from `seqs` and delete a part once it is empty; deleting the parts cancels the replay.
CREATE TABLE {schema}.replay_part (
    replay bigint NOT NULL
        CONSTRAINT replay_part_replay_fkey REFERENCES {schema}.replay ON DELETE CASCADE,
    part bigint NOT NULL,
    seqs int8multirange NOT NULL,
    CONSTRAINT replay_part_pkey PRIMARY KEY (replay, part)
);

-- Events that no route took. `dismissed_at` is set once an operator has discarded or replayed one.
CREATE TABLE {schema}.unrouted (
    seq bigint CONSTRAINT unrouted_pkey PRIMARY KEY,
    dismissed_at timestamptz
);

-- Aborts a write whose lease is gone, or that a repeat of itself has overtaken. Otherwise it keeps
-- the lease from ending before the write does.
CREATE FUNCTION {schema}.fence(lease_token uuid, given_epoch bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM {schema}.lease WHERE token = lease_token AND epoch < given_epoch FOR UPDATE;
    IF FOUND THEN
        UPDATE {schema}.lease SET epoch = given_epoch WHERE token = lease_token;
    END IF;
    PERFORM FROM {schema}.lease
    WHERE token = lease_token AND epoch = given_epoch
      AND server_started_at = pg_postmaster_start_time()
    FOR KEY SHARE;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'the outbox lease was taken over' USING ERRCODE = 'OB001';
    END IF;
END
$$;

-- The time test keeps a rewound sequence from hiding new events in the past.
CREATE FUNCTION {schema}.takes(
    route {schema}.route, seq bigint, lane smallint, topic text, created_at timestamptz
) RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT topic LIKE route.like_pattern AND CASE
        WHEN route.ended_at IS NULL THEN seq <@ route.seqs OR created_at > route.created_at
        ELSE seq <@ route.seqs AND (route.lanes >> lane) & 1 = 1 AND created_at <= route.ended_at
    END
$$;

-- The familiar outbox: a row for each event and destination, or one row if nobody took it.
CREATE VIEW {schema}.event_state AS
SELECT e.seq, e.id, e.topic, e.key, e.type, e.lane, e.created_at, e.deliver_at,
       taken.destination_id, taken.destination,
       coalesce(taken.state, CASE
           WHEN EXISTS (SELECT FROM {schema}.unrouted u
                        WHERE u.seq = e.seq AND u.dismissed_at IS NOT NULL) THEN 'discarded'
           ELSE 'unrouted' END) AS state,
       taken.sent_at, taken.due_at, taken.attempts, taken.error,
       taken.response_status, taken.response_body
FROM {schema}.event e
LEFT JOIN LATERAL (
    SELECT d.id AS destination_id, d.name AS destination,
           CASE WHEN v.state = 'sending' THEN 'pending'
                WHEN v.state IS NOT NULL THEN v.state
                WHEN covered.at IS NOT NULL THEN 'sent'
                WHEN e.deliver_at > now() THEN 'scheduled'
                ELSE 'pending' END AS state,
           CASE WHEN v.state IS NULL THEN covered.at
                WHEN v.state = 'sent' THEN v.updated_at END AS sent_at,
           v.due_at, coalesce(v.attempts, 0) AS attempts, v.error,
           v.response_status, v.response_body
    FROM {schema}.destination d
    LEFT JOIN LATERAL (
        SELECT * FROM {schema}.delivery v
        WHERE v.seq = e.seq AND v.destination = d.id AND v.replay = 0 OFFSET 0
    ) v ON true
    CROSS JOIN LATERAL (
        -- The tests sit in FILTER so that only the index on `seqs` can be chosen.
        SELECT min(r.at) FILTER (WHERE r.destination = d.id AND r.at >= e.created_at) AS at
        FROM {schema}.receipt r
        WHERE r.seqs @> e.seq AND (r.lanes >> e.lane) & 1 = 1
    ) covered
    WHERE v.seq IS NOT NULL OR EXISTS (
        SELECT FROM {schema}.route r
        WHERE r.destination = d.id AND {schema}.takes(r, e.seq, e.lane, e.topic, e.created_at))
) taken ON true;
