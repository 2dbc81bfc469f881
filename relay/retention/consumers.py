"""Prunes what applications record beside the log: inbox marks and job history."""

from typing import TYPE_CHECKING

from outbox.jobs.history import count_prunable, prune_runs

if TYPE_CHECKING:
    from outbox.relay.admin.store import Store

__all__ = ["BATCH_ROWS", "count_jobs", "count_marks", "prune_jobs", "prune_marks"]

BATCH_ROWS = 5_000

_EXPIRED = "FROM {schema}.inbox WHERE claimed_at < now() - make_interval(secs => %(period)s)"
_COUNT_MARKS = f"SELECT count(*) {_EXPIRED}"
_DELETE_MARKS = f"""
DELETE FROM {{schema}}.inbox WHERE ctid = ANY (ARRAY(
    SELECT ctid {_EXPIRED} ORDER BY claimed_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED))
"""


def count_marks(store: "Store", period: float) -> int:
    return int(store.scalar(_COUNT_MARKS, {"period": period}))


def prune_marks(store: "Store", period: float) -> int:
    return store.execute(_DELETE_MARKS, {"period": period, "limit": BATCH_ROWS}).rowcount


def count_jobs(store: "Store", period: float) -> int:
    return count_prunable(store.connection, store.schema, older_than=period)


def prune_jobs(store: "Store", period: float) -> int:
    """Needs a connection with no transaction open."""
    return prune_runs(store.connection, store.schema, older_than=period, limit=BATCH_ROWS)
