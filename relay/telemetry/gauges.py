"""Figures that describe the whole database. One relay reports them, so that sums are right."""

import logging
import threading
import time
from collections.abc import Iterator

import psycopg

from outbox.database import connect
from outbox.errors import OutboxError
from outbox.jobs.history import job_reports
from outbox.relay.admin import Admin
from outbox.relay.admin.status import LIVE_LEASE
from outbox.relay.telemetry.metrics import Metric, Reading

__all__ = ["DatabaseGauges"]

logger = logging.getLogger("outbox.relay")

_FRESH_SECONDS = 5.0
_REST_PER_SECOND_OF_WORK = 30
_LONGEST_REST = 300.0
_WAIT_SECONDS = 2.0
_GIVE_UP_SECONDS = 30
_MOST_JOBS = 200
# Counting further would take longest just when the database is needed to drain the backlog.
_EXACT_BACKLOG = 50_000
_WAITING_STATES = ("pending", "retrying", "waiting", "scheduled", "replaying")
_RUN_STATES = ("running", "completed", "failed", "skipped")

_REPORTER = f"""
SELECT min(relay) FROM {{schema}}.lease
WHERE {LIVE_LEASE}
  AND joined_at = (SELECT min(joined_at) FROM {{schema}}.lease WHERE {LIVE_LEASE})
"""


class DatabaseGauges:
    """Queries only when asked, one query at a time, and never keeps a reader waiting for long."""

    def __init__(self, database_url: str, schema: str, relay_name: str) -> None:
        self._database_url = database_url
        self._schema = schema
        self._relay_name = relay_name
        self._readings: list[Reading] = []
        self._lock = threading.Lock()
        self._refresh: threading.Thread | None = None
        self._started_at = self._next_at = 0.0

    def read(self) -> list[Reading]:
        with self._lock:
            now = time.monotonic()
            if not self._refresh or (not self._refresh.is_alive() and now >= self._next_at):
                self._started_at = now
                self._refresh = threading.Thread(target=self._run, name="gauges", daemon=True)
                self._refresh.start()
            refresh, started_at = self._refresh, self._started_at
        refresh.join(started_at + _WAIT_SECONDS - now)
        # No figure is better than an old one that says all is well.
        return [] if refresh.is_alive() and now - started_at > _GIVE_UP_SECONDS else self._readings

    def _run(self) -> None:
        try:
            self._readings = self._query()
        except (psycopg.Error, OutboxError) as error:
            self._readings = []
            logger.warning("Backlog metrics are missing for now: %s", " ".join(str(error).split()))
        now = time.monotonic()
        rest = (now - self._started_at) * _REST_PER_SECOND_OF_WORK
        self._next_at = now + min(max(rest, _FRESH_SECONDS), _LONGEST_REST)

    def _query(self) -> list[Reading]:
        with connect(self._database_url) as connection:
            admin = Admin(connection, self._schema)
            with admin.transaction():
                admin.execute(f"SET LOCAL statement_timeout = '{_GIVE_UP_SECONDS}s'")
                if admin.scalar(_REPORTER) != self._relay_name:
                    return []
                return [*_backlog(admin), *_jobs(admin)]


def _backlog(admin: Admin) -> Iterator[Reading]:
    status = admin.status(exact_up_to=_EXACT_BACKLOG)
    yield Reading(Metric.UNROUTED, {}, status.unrouted)
    for name, found in status.destinations.items():
        labels = {"destination": name}
        for state in _WAITING_STATES:
            yield Reading(Metric.BACKLOG, labels | {"state": state}, getattr(found, state))
        yield Reading(Metric.AGE, labels, found.oldest_pending_seconds or 0)
        yield Reading(Metric.DEAD, labels, found.dead)
        yield Reading(Metric.IN_DOUBT, labels, found.in_doubt)
        yield Reading(Metric.PAUSED, labels, int(found.paused))


def _jobs(admin: Admin) -> Iterator[Reading]:
    reports = job_reports(admin.connection, admin.schema)
    reports.sort(key=lambda job: (job.cron is None, job.name))
    for job in reports[:_MOST_JOBS]:
        labels = {"job.name": job.name}  # Prometheus has its own use for `job`.
        for state in _RUN_STATES:
            is_latest = job.last_state == state
            yield Reading(Metric.JOB_OUTCOME, labels | {"state": state}, int(is_latest))
        yield Reading(Metric.JOB_FAILED, labels, job.failed)
        yield Reading(Metric.JOB_OVERDUE, labels, job.overdue_seconds)
        if job.last_completed_at:
            yield Reading(Metric.JOB_SUCCESS, labels, job.last_completed_at.timestamp())
