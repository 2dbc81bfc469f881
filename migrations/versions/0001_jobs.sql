CREATE TABLE {schema}.job (
    name text COLLATE "C" CONSTRAINT job_pkey PRIMARY KEY,
    cron text,
    tz text,
    -- When this schedule was first seen. Earlier slots are neither caught up nor overdue.
    scheduled_since timestamptz,
    -- Slots up to here never start again, so their rows can be deleted.
    pruned_through timestamptz NOT NULL DEFAULT '0001-01-02 00:00Z'
);

-- The run ledger. Rows without a slot are the only memory of their key, and are never pruned.
CREATE TABLE {schema}.job_run (
    id bigint GENERATED ALWAYS AS IDENTITY CONSTRAINT job_run_pkey PRIMARY KEY,
    job text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    slot timestamptz,
    state text NOT NULL CONSTRAINT job_run_state_check
        CHECK (state IN ('running', 'completed', 'failed', 'skipped')),
    -- The fencing token: new for each attempt, and required by each commit.
    token bigint,
    holder text,
    attempts integer NOT NULL DEFAULT 0,
    -- An attempt that a shutdown interrupted is not a failure.
    failures integer NOT NULL DEFAULT 0,
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    finished_at timestamptz,
    result json,
    error text,
    -- One row stands for a whole stretch of skipped slots, from this one to `slot`.
    skipped_from timestamptz,
    skipped_slots integer,
    CONSTRAINT job_run_job_key_key UNIQUE (job, key)
);
CREATE UNIQUE INDEX job_run_no_overlap ON {schema}.job_run (job)
    WHERE state = 'running' AND slot IS NOT NULL;
CREATE INDEX job_run_by_slot ON {schema}.job_run (job, slot) WHERE slot IS NOT NULL;
CREATE INDEX job_run_by_time ON {schema}.job_run (job, started_at);
CREATE INDEX job_run_unfinished ON {schema}.job_run (job) WHERE state IN ('running', 'failed');

-- Apart from job_run, or heartbeats would make a REPEATABLE READ job fail to commit.
CREATE TABLE {schema}.job_lease (
    run bigint CONSTRAINT job_lease_pkey PRIMARY KEY
        CONSTRAINT job_lease_run_fkey REFERENCES {schema}.job_run ON DELETE CASCADE,
    token bigint NOT NULL,
    expires_at timestamptz NOT NULL
);

-- Kept until the run completes.
CREATE TABLE {schema}.job_step (
    run bigint CONSTRAINT job_step_run_fkey REFERENCES {schema}.job_run ON DELETE CASCADE,
    name text COLLATE "C",
    result json NOT NULL,
    CONSTRAINT job_step_pkey PRIMARY KEY (run, name)
);
