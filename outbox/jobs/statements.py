"""The ledger's SQL.

Outside a job's own transaction every statement commits by itself, so a process that is paused
between two of them holds no lock.
"""

LOOK = """
SELECT run.state, CAST(run.result AS text) AS result
FROM {schema}.job_run AS run WHERE run.job = :job AND run.key = :key
"""

NOW = "SELECT clock_timestamp()"

REGISTER = """
INSERT INTO {schema}.job AS job (name, cron, tz, scheduled_since)
VALUES (:job, :cron, :tz, coalesce(CAST(:since AS timestamptz), clock_timestamp()))
ON CONFLICT (name) DO UPDATE
SET cron = excluded.cron, tz = excluded.tz, scheduled_since = excluded.scheduled_since
WHERE excluded.cron IS NOT NULL AND (job.cron, job.tz) IS DISTINCT FROM (excluded.cron, excluded.tz)
"""

# The runs that stand in a claim's way: of its key, or of any slot if it has one.
HOLDERS = """
SELECT run.id, run.key, run.token, run.holder, lease.expires_at,
       coalesce(lease.expires_at > clock_timestamp(), false) AS alive
FROM {schema}.job_run AS run
LEFT JOIN {schema}.job_lease AS lease ON lease.run = run.id AND lease.token = run.token
WHERE run.job = :job AND run.state = 'running'
  AND (run.key = :key OR (run.slot IS NOT NULL AND CAST(:slot AS timestamptz) IS NOT NULL))
"""

CLAIM = """
WITH named AS (
    INSERT INTO {schema}.job (name) SELECT :job WHERE CAST(:slot AS timestamptz) IS NULL
    ON CONFLICT DO NOTHING
), remembered AS (
    -- The lock makes a concurrent prune wait, or shows this statement what it pruned.
    SELECT FROM {schema}.job
    WHERE name = :job AND pruned_through < CAST(:slot AS timestamptz) FOR SHARE
), claimed AS (
    INSERT INTO {schema}.job_run AS run (job, key, slot, state, token, holder, attempts)
    SELECT :job, :key, CAST(:slot AS timestamptz), 'running', CAST(:token AS bigint), :holder, 1
    WHERE (CAST(:slot AS timestamptz) IS NULL OR EXISTS (SELECT FROM remembered))
      -- A scheduler never goes back to an earlier slot.
      AND (CAST(:failures AS integer) IS NULL OR NOT EXISTS (
          SELECT FROM {schema}.job_run WHERE job = :job AND slot > CAST(:slot AS timestamptz)))
    ON CONFLICT (job, key) DO UPDATE
    SET state = 'running', token = excluded.token, holder = excluded.holder,
        attempts = run.attempts + 1, started_at = excluded.started_at, finished_at = NULL
    WHERE CASE WHEN CAST(:failures AS integer) IS NULL THEN run.state IN ('failed', 'skipped')
               ELSE run.state = 'failed' AND run.failures = CAST(:failures AS integer) END
    RETURNING run.id, run.token, run.attempts
), leased AS (
    INSERT INTO {schema}.job_lease (run, token, expires_at)
    SELECT id, token, clock_timestamp() + make_interval(secs => :lease) FROM claimed
    ON CONFLICT (run) DO UPDATE SET token = excluded.token, expires_at = excluded.expires_at
)
SELECT id, attempts FROM claimed
"""

IS_PRUNED = """
SELECT name FROM {schema}.job WHERE name = :job AND pruned_through >= CAST(:slot AS timestamptz)
"""

RENEW = """
UPDATE {schema}.job_lease SET expires_at = clock_timestamp() + make_interval(secs => :lease)
WHERE run = :run AND token = :token RETURNING run
"""

RELEASE = "DELETE FROM {schema}.job_lease WHERE run = :run AND token = :token"

REVOKE = RELEASE + " AND expires_at <= clock_timestamp()"

IS_LEASED = "SELECT run FROM {schema}.job_lease WHERE run = :run AND token = :token"

# Marks the transaction as this attempt's. Unlike a pid, the mark holds behind a pooler.
BEGIN = f"SELECT EXISTS ({IS_LEASED}), pg_advisory_xact_lock_shared(CAST(:token AS bigint))"

EVICT = """
SELECT pg_terminate_backend(pid, 2000) FROM pg_locks
WHERE locktype = 'advisory' AND objsubid = 1 AND granted
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
  AND ((CAST(classid AS bigint) << 32) | CAST(objid AS bigint)) = CAST(:token AS bigint)
"""

# A locked row is being committed by its holder, which may yet succeed.
FAIL = """
WITH unlocked AS (
    SELECT id FROM {schema}.job_run WHERE id = :run AND token = :token AND state = 'running'
    FOR NO KEY UPDATE SKIP LOCKED
)
UPDATE {schema}.job_run AS run
SET state = 'failed', error = :error, failures = run.failures + :failures,
    finished_at = clock_timestamp()
FROM unlocked WHERE run.id = unlocked.id
"""

COMPLETE = """
WITH completed AS (
    UPDATE {schema}.job_run
    SET state = 'completed', result = CAST(CAST(:result AS text) AS json), error = NULL,
        finished_at = clock_timestamp()
    WHERE id = :run AND token = :token AND state = 'running' RETURNING id
), forgotten AS (
    DELETE FROM {schema}.job_step WHERE run IN (SELECT id FROM completed)
)
SELECT id FROM completed
"""

STEPS = "SELECT name, CAST(result AS text) AS result FROM {schema}.job_step WHERE run = :run"

COMPLETE_STEP = """
WITH held AS (
    SELECT id FROM {schema}.job_run WHERE id = :run AND token = :token AND state = 'running'
    FOR SHARE
)
INSERT INTO {schema}.job_step (run, name, result)
SELECT id, :name, CAST(CAST(:result AS text) AS json) FROM held RETURNING run
"""

HAS_WRITTEN = "SELECT pg_current_xact_id_if_assigned() IS NOT NULL"

POSITION = """
SELECT clock_timestamp() AS now,
       greatest(job.scheduled_since, job.pruned_through, last.slot) AS reached,
       last.slot, last.state, last.failures, last.finished_at
FROM {schema}.job
LEFT JOIN LATERAL (
    SELECT slot, state, failures, finished_at FROM {schema}.job_run
    WHERE job_run.job = job.name AND slot IS NOT NULL ORDER BY slot DESC LIMIT 1
) AS last ON true
WHERE job.name = :job
"""

SKIP = """
INSERT INTO {schema}.job_run (job, key, slot, state, finished_at, skipped_from, skipped_slots)
SELECT :job, :key, CAST(:last AS timestamptz), 'skipped', clock_timestamp(),
       CAST(:first AS timestamptz), CAST(:slots AS integer)
WHERE NOT EXISTS (
    SELECT FROM {schema}.job_run WHERE job = :job AND slot >= CAST(:first AS timestamptz))
ON CONFLICT (job, key) DO NOTHING
"""
