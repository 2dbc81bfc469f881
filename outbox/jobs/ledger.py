"""Claiming a job's runs, and taking them from holders that stopped."""

import logging
import os
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile
from typing import Any

import orjson
from sqlalchemy import Engine, Row, TextClause, text
from sqlalchemy.exc import DBAPIError

from outbox.database import quote_schema, sqlstate
from outbox.errors import NotMigratedError
from outbox.jobs import statements
from outbox.jobs.engines import pause
from outbox.jobs.errors import InProgressError, PrunedSlotError
from outbox.jobs.schedule import Schedule, slot_key
from outbox.jobs.values import Limits

__all__ = ["Claim", "Completed", "Ledger", "log"]

log = logging.getLogger("outbox.jobs")

_SERIALIZATION_FAILURE = "40001"
_UNIQUE_VIOLATION = "23505"
_UNDEFINED_TABLE = "42P01"
_NOT_PERMITTED = "42501"
_POLL_SECONDS = 0.25
_MOST_SLOTS_COUNTED = 10_000


@dataclass(frozen=True)
class Claim:
    run: int
    token: int
    key: str
    slot: datetime | None
    attempt: int
    lease: float
    # On the monotonic clock, from before the database set the lease's end.
    asked_at: float

    @property
    def fence(self) -> dict[str, Any]:
        return {"run": self.run, "token": self.token}


@dataclass(frozen=True)
class Completed:
    result: Any


@dataclass(frozen=True)
class Ledger:
    engine: Engine
    schema: str
    job: str

    def sql(self, statement: str) -> TextClause:
        return text(statement.format(schema=quote_schema(self.schema)))

    def execute(self, statement: str, **values: Any) -> Sequence[Row[Any]]:
        while True:
            try:
                with self.engine.connect() as connection:
                    connection.execution_options(isolation_level="AUTOCOMMIT")
                    result = connection.execute(self.sql(statement), {"job": self.job} | values)
                    return result.all() if result.returns_rows else []
            except DBAPIError as error:
                if sqlstate(error) == _UNDEFINED_TABLE:
                    raise NotMigratedError(self.schema) from None
                # Met where the database's default isolation is above READ COMMITTED.
                if sqlstate(error) != _SERIALIZATION_FAILURE:
                    raise

    def now(self) -> datetime:
        now: datetime = self.execute(statements.NOW)[0][0]
        return now.astimezone(UTC)

    def register(self, schedule: Schedule | None, since: datetime | None = None) -> None:
        cron, tz = (schedule.cron, schedule.tz) if schedule else (None, None)
        self.execute(statements.REGISTER, cron=cron, tz=tz, since=since)

    def position(self) -> Row[Any]:
        """The database's time, the time that the schedule has reached, and the latest run."""
        return self.execute(statements.POSITION)[0]

    def completed(self, key: str) -> Completed | None:
        for run in self.execute(statements.LOOK, key=key):
            if run.state == "completed":
                return Completed(orjson.loads(run.result))
        return None

    def acquire(
        self,
        key: str,
        limits: Limits,
        slot: datetime | None = None,
        schedule: Schedule | None = None,
    ) -> Claim | Completed:
        started, first_seen = time.monotonic(), None
        while not (done := self.completed(key)):
            holder = self.live_holder(key, slot)
            if holder is None:
                if slot:
                    self._reach(slot, schedule)
                if claim := self.claim(key, slot, limits.lease):
                    return claim
                continue
            first_seen = first_seen or holder
            renewed = holder.expires_at not in (first_seen.expires_at, None)
            if renewed if limits.wait is None else time.monotonic() - started >= limits.wait:
                raise InProgressError(
                    f"Job {self.job!r} is running {holder.key!r} on {holder.holder}. "
                    "Try again when it has finished."
                )
            pause(self.engine, _POLL_SECONDS)
        return done

    def _reach(self, slot: datetime, schedule: Schedule | None) -> None:
        self.register(schedule, since=max(slot, schedule.latest(self.now())) if schedule else None)
        if self.execute(statements.IS_PRUNED, slot=slot):
            raise PrunedSlotError(
                f"Slot {slot_key(slot)} of job {self.job!r} is older than the job's history and "
                "may have run. To run it regardless, use a key in place of the slot."
            )
        if schedule:
            self.skip(schedule, after=self.position().reached, before=slot)

    def live_holder(self, key: str, slot: datetime | None) -> Row[Any] | None:
        """The run in this one's way, once those with lapsed leases are marked as failed."""
        holders = self.execute(statements.HOLDERS, key=key, slot=slot)
        lapsed = [holder for holder in holders if not holder.alive]
        for holder in lapsed:
            fence = {"run": holder.id, "token": holder.token}
            self.execute(statements.REVOKE, **fence)
            if not self.execute(statements.IS_LEASED, **fence):
                self.evict(holder.token)
                error = f"The lease of {holder.holder} lapsed"
                self.execute(statements.FAIL, **fence, error=error, failures=1)
        if lapsed:
            holders = self.execute(statements.HOLDERS, key=key, slot=slot)
        return holders[0] if holders else None

    def evict(self, token: int) -> None:
        """End a stale attempt's transaction, whose row locks the next attempt will need."""
        try:
            self.execute(statements.EVICT, token=token)
        except DBAPIError as error:
            if sqlstate(error) != _NOT_PERMITTED:
                raise
            log.warning(
                "A stale run of job %r keeps its locks: this role may not end its transaction. "
                "Run the job under one role, or grant pg_signal_backend.",
                self.job,
            )

    def claim(
        self, key: str, slot: datetime | None, lease: float, *, failures: int | None = None
    ) -> Claim | None:
        """A scheduler gives the `failures` that it saw, so that two cannot share one retry."""
        token, asked_at = secrets.randbits(63), time.monotonic()
        holder = f"{socket.gethostname()}:{os.getpid()}"
        values = {"key": key, "slot": slot, "token": token, "holder": holder}
        try:
            rows = self.execute(statements.CLAIM, **values, lease=lease, failures=failures)
        except DBAPIError as error:
            if sqlstate(error) != _UNIQUE_VIOLATION:
                raise
            return None  # Another slot started first.
        if not rows:
            return None
        return Claim(rows[0].id, token, key, slot, rows[0].attempts, lease, asked_at)

    def fail(self, claim: Claim, error: str, *, counts: bool = True) -> None:
        self.execute(statements.FAIL, **claim.fence, error=error, failures=int(counts))
        self.execute(statements.RELEASE, **claim.fence)

    def skip(self, schedule: Schedule, *, after: datetime, before: datetime) -> None:
        """Record that the slots between two times will not run."""
        first = schedule.after(after)
        if first >= before:
            return
        last = schedule.latest(before - timedelta(microseconds=1))
        missed = takewhile(lambda slot: slot < before, schedule.slots_after(after))
        slots = sum(1 for _ in islice(missed, _MOST_SLOTS_COUNTED))
        self.execute(statements.SKIP, key=slot_key(last), first=first, last=last, slots=slots)
