"""A run's session, which commits only together with a fenced write to the ledger."""

from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

from outbox.drivers import deferred
from outbox.errors import ConfigError
from outbox.jobs import statements
from outbox.jobs.errors import RunError
from outbox.jobs.heartbeat import Heartbeat
from outbox.jobs.ledger import Ledger

__all__ = ["FencedTransaction"]

_ENDED_BY_THE_JOB = (
    "A job must not commit, roll back or close its session: its work commits with its completion. "
    "Use run.step() to commit part of it, or session.begin_nested() to survive an error."
)


class FencedTransaction:
    def __init__(self, session: Session, ledger: Ledger, heartbeat: Heartbeat) -> None:
        self._session = session
        self._ledger = ledger
        self._heartbeat = heartbeat
        self._ending = self._ended_by_the_job = False
        event.listen(session, "after_begin", self._mark)
        event.listen(session, "after_transaction_end", self._note_end)

    def begin(self) -> None:
        """Check the lease now, so that a stale run starts no further outside call."""
        if self._heartbeat.lost:
            raise self._heartbeat.error()
        self._session.connection()

    def commit(self, statement: str, **values: Any) -> None:
        """Commit if `statement` returns a row. After a swallowed SQL error it raises instead."""
        if self._ended_by_the_job:
            raise RunError(_ENDED_BY_THE_JOB)
        # Before the fence, so that the ledger's row is locked as briefly as possible.
        self._session.flush()
        values |= self._heartbeat.claim.fence
        if not self._session.execute(self._ledger.sql(statement), values).first():
            raise self._heartbeat.error()
        self._ending = True
        try:
            self._session.commit()
        finally:
            self._ending = False

    def roll_back(self) -> None:
        self._ending = True
        try:
            self._session.rollback()
        finally:
            self._ending = False

    def has_changes(self) -> bool:
        if not self._session.in_transaction():
            return False
        self._session.flush()
        deferred.write(self._session.connection())
        return bool(self._session.scalar(self._ledger.sql(statements.HAS_WRITTEN)))

    def _mark(self, _: Session, transaction: SessionTransaction, connection: Connection) -> None:
        if transaction.parent:
            return
        if connection.engine.pool is not self._ledger.engine.pool:
            raise ConfigError("A run commits in one database. Give it a session with one bind.")
        if getattr(connection.connection.dbapi_connection, "autocommit", False):
            raise ConfigError("A run needs transactions. Give it an engine without AUTOCOMMIT.")
        event.listen(connection, "commit", self._refuse_foreign_commit)
        claim = self._heartbeat.claim
        if not connection.scalar(self._ledger.sql(statements.BEGIN), claim.fence):
            raise self._heartbeat.error()

    def _refuse_foreign_commit(self, connection: Connection) -> None:
        if not self._ending:
            self._ended_by_the_job = True
            # SQLAlchemy takes a commit that raised to have ended the transaction.
            connection.invalidate()
            raise RunError(_ENDED_BY_THE_JOB)

    def _note_end(self, _: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None and not self._ending:
            self._ended_by_the_job = True
