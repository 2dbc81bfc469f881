"""Reading and pruning the ledger, on an autocommit psycopg connection."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from psycopg import Connection
from psycopg.rows import dict_row

from outbox.database import execute
from outbox.jobs.schedule import Schedule

__all__ = [
    "JobReport",
    "count_prunable",
    "forget_schedule",
    "job_reports",
    "prune_runs",
    "recent_runs",
]

_OVERDUE_AFTER_SECONDS = 60

# A holder that died leaves its row as running until someone takes it over.
_RUNS = """(
    SELECT run.id, run.job, run.key, run.slot, run.attempts, run.holder, run.started_at,
           run.finished_at, run.result, run.skipped_from, run.skipped_slots, run.state AS stored,
           CASE WHEN lapsed THEN 'failed' ELSE run.state END AS state,
           CASE WHEN lapsed THEN 'The lease of ' || holder || ' lapsed' ELSE run.error END AS error
    FROM {schema}.job_run AS run, LATERAL (
        SELECT run.state = 'running' AND NOT EXISTS (
            SELECT FROM {schema}.job_lease AS lease
            WHERE lease.run = run.id AND lease.expires_at > now()) AS lapsed
    ) AS liveness
)"""

_REPORTS = f"""
SELECT job.name, job.cron, job.tz, now() AS now, last.key AS last_key, last.state AS last_state,
       last.started_at AS last_started_at, unfinished.running, unfinished.failed,
       (SELECT finished_at FROM {{schema}}.job_run WHERE job = job.name AND state = 'completed'
        ORDER BY started_at DESC LIMIT 1) AS last_completed_at,
       greatest(job.scheduled_since - interval '1 microsecond', (
           SELECT max(slot) FROM {{schema}}.job_run WHERE job = job.name AND state = 'completed'
       )) AS settled_through
FROM {{schema}}.job
LEFT JOIN LATERAL (
    SELECT key, state, started_at FROM {_RUNS} AS run
    WHERE run.job = job.name ORDER BY started_at DESC LIMIT 1
) AS last ON true
CROSS JOIN LATERAL (
    SELECT count(*) FILTER (WHERE state = 'running') AS running,
           count(*) FILTER (WHERE state = 'failed') AS failed
    FROM {_RUNS} AS run WHERE run.job = job.name AND stored IN ('running', 'failed')
) AS unfinished
ORDER BY job.name
"""

_RECENT = f"""
SELECT run.job, key, slot, state, attempts, holder, started_at, finished_at, result, error,
       skipped_from, skipped_slots,
       (SELECT count(*) FROM {{schema}}.job_step WHERE job_step.run = run.id) AS steps
FROM {{schema}}.job, LATERAL (
    SELECT * FROM {_RUNS} AS run
    WHERE run.job = job.name AND (%(key)s::text IS NULL OR key = %(key)s)
      AND (%(state)s::text IS NULL OR state = %(state)s)
    ORDER BY started_at DESC LIMIT %(limit)s
) AS run
WHERE %(job)s::text IS NULL OR job.name = %(job)s
ORDER BY started_at DESC LIMIT %(limit)s
"""

_FORGET = "UPDATE {schema}.job SET cron = NULL, tz = NULL WHERE name = %s"

# A job's latest slot and its latest completed one say where its schedule stands.
_PRUNABLE = """
SELECT run.id, run.job, run.slot FROM {schema}.job, LATERAL (
    SELECT id, job, slot FROM {schema}.job_run
    WHERE job = job.name AND state <> 'running'
      AND slot < now() - make_interval(secs => %(age)s)
      AND finished_at < now() - make_interval(secs => %(age)s)
      AND slot < (SELECT max(slot) FROM {schema}.job_run WHERE job = job.name)
      AND slot IS DISTINCT FROM (
          SELECT max(slot) FROM {schema}.job_run WHERE job = job.name AND state = 'completed')
    ORDER BY slot LIMIT %(limit)s
) AS run LIMIT %(limit)s
"""

_CLOSE_SLOTS = f"""
WITH prunable AS ({_PRUNABLE}), closed AS (
    UPDATE {{schema}}.job SET pruned_through = greatest(pruned_through, oldest.through)
    FROM (SELECT job, max(slot) AS through FROM prunable GROUP BY job) AS oldest
    WHERE job.name = oldest.job
)
SELECT id FROM prunable
"""

_DELETE = "DELETE FROM {schema}.job_run WHERE id = ANY(%s) AND state <> 'running'"


@dataclass(frozen=True)
class JobReport:
    name: str
    cron: str | None
    tz: str | None
    last_key: str | None
    last_state: str | None
    last_started_at: datetime | None
    last_completed_at: datetime | None
    next_slot: datetime | None
    running: int
    failed: int
    overdue: bool
    overdue_seconds: float


def job_reports(connection: Connection[Any], schema: str) -> list[JobReport]:
    """A job is overdue when nothing runs, a minute after a slot later than its last success."""
    reports = []
    for row in execute(connection, schema, _REPORTS, rows=dict_row).fetchall():
        now, settled = row.pop("now"), row.pop("settled_through")
        next_slot, late = None, 0.0
        if row["cron"]:
            schedule = Schedule(row["cron"], row["tz"])
            next_slot = schedule.after(now)
            late = (now - schedule.after(settled)).total_seconds()
        overdue = late > _OVERDUE_AFTER_SECONDS and not row["running"]
        row |= {"next_slot": next_slot, "overdue": overdue}
        reports.append(JobReport(**row, overdue_seconds=late if overdue else 0.0))
    return reports


def recent_runs(
    connection: Connection[Any],
    schema: str,
    *,
    job: str | None = None,
    key: str | None = None,
    state: str | None = None,
    limit: int = 20,
) -> list[dict[str, Any]]:
    values = {"job": job, "key": key, "state": state, "limit": limit}
    return list(execute(connection, schema, _RECENT, values, rows=dict_row))


def forget_schedule(connection: Connection[Any], schema: str, job: str) -> bool:
    """Stop expecting slots of a retired job. Its history stays. False if there is no such job."""
    return bool(execute(connection, schema, _FORGET, [job]).rowcount)


def count_prunable(connection: Connection[Any], schema: str, *, older_than: float) -> int:
    statement = f"SELECT count(*) FROM ({_PRUNABLE}) AS prunable"
    values = {"age": older_than, "limit": None}
    [(count,)] = execute(connection, schema, statement, values)
    return int(count)


def prune_runs(
    connection: Connection[Any], schema: str, *, older_than: float, limit: int = 1_000
) -> int:
    """Delete up to `limit` old slots, having first committed that they can never start again."""
    values = {"age": older_than, "limit": limit}
    closed = execute(connection, schema, _CLOSE_SLOTS, values, rows=dict_row)
    ids = [row["id"] for row in closed]
    return int(execute(connection, schema, _DELETE, [ids]).rowcount) if ids else 0
