"""`once`, `aonce` and `@job`."""

import inspect
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import Any, Literal, get_args
from zoneinfo import ZoneInfo

from sqlalchemy.util import greenlet_spawn

from outbox.database import DEFAULT_SCHEMA
from outbox.errors import ConfigError
from outbox.jobs.engines import AsyncDatabase, Database, Sessions, resolve
from outbox.jobs.heartbeat import Heartbeat
from outbox.jobs.ledger import Completed, Ledger
from outbox.jobs.run import AsyncRun, Run, attempt
from outbox.jobs.schedule import Schedule, slot_key
from outbox.jobs.values import DEFAULT_LEASE, Duration, Limits, checked_name, seconds
from outbox.schemas.event import Key

__all__ = ["Job", "aonce", "job", "once"]

CatchUp = Literal["latest", "all", "none"]


def once(
    database: Database,
    name: str,
    key: Key,
    work: Callable[[Run], Any],
    *,
    lease: Duration = DEFAULT_LEASE,
    timeout: Duration | None = None,
    wait: Duration = "0s",
    schema: str = DEFAULT_SCHEMA,
) -> Any:
    """Call `work(run)` unless it has completed for this name and key, and return its result.

    Raises InProgressError if another process is still running it after `wait`.
    """
    return _once(database, name, key, work, Limits.of(lease, timeout, wait), schema, False)


async def aonce(
    database: AsyncDatabase,
    name: str,
    key: Key,
    work: Callable[[AsyncRun], Awaitable[Any]],
    *,
    lease: Duration = DEFAULT_LEASE,
    timeout: Duration | None = None,
    wait: Duration = "0s",
    schema: str = DEFAULT_SCHEMA,
) -> Any:
    """`once` for an async function."""
    limits = Limits.of(lease, timeout, wait)
    return await greenlet_spawn(_once, database, name, key, work, limits, schema, True)


def _once(
    database: Database | AsyncDatabase,
    name: str,
    key: Key,
    work: Callable[[Any], Any],
    limits: Limits,
    schema: str,
    is_async: bool,
) -> Any:
    engine, sessions = resolve(database, is_async=is_async)
    ledger = Ledger(engine, schema, checked_name(name, "job name"))
    claim = ledger.acquire(checked_name(key, "key"), limits)
    if isinstance(claim, Completed):
        return claim.result
    return attempt(ledger, Heartbeat(ledger, claim, limits.timeout), sessions, work, zone=UTC)


@dataclass(frozen=True, eq=False)
class Job:
    """A scheduled function. `outbox jobs serve` runs it on time; `run` runs one slot now."""

    name: str
    function: Callable[[Any], Any]
    schedule: Schedule
    catch_up: CatchUp
    grace: float
    max_attempts: int
    retry_delay: float
    limits: Limits
    database: Database | AsyncDatabase | None = field(repr=False)
    schema: str | None

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    @property
    def zone(self) -> tzinfo:
        return ZoneInfo(self.schedule.tz)

    def run(self, database: Database | None = None, *, slot: datetime | None = None) -> Any:
        """Run the current slot, or `slot`, unless it has completed, and return its result."""
        if self.is_async:
            raise ConfigError(f"Job {self.name!r} is async. Await its arun().")
        return self._run(database, slot)

    async def arun(
        self, database: AsyncDatabase | None = None, *, slot: datetime | None = None
    ) -> Any:
        """`run` for an async job."""
        if not self.is_async:
            raise ConfigError(f"Job {self.name!r} is not async. Call its run().")
        return await greenlet_spawn(self._run, database, slot)

    def connect(
        self, database: Database | AsyncDatabase | None, schema: str | None
    ) -> tuple[Ledger, Sessions]:
        database = database or os.environ.get("OUTBOX_DATABASE_URL")
        if not database:
            raise ConfigError(
                f"Job {self.name!r} has no database. Set OUTBOX_DATABASE_URL, or pass `database`."
            )
        engine, sessions = resolve(database, is_async=self.is_async, pooled=True)
        schema = self.schema or schema or os.environ.get("OUTBOX_SCHEMA") or DEFAULT_SCHEMA
        return Ledger(engine, schema, self.name), sessions

    def _run(self, database: Database | AsyncDatabase | None, slot: datetime | None) -> Any:
        database = database or self.database
        ledger, sessions = self.connect(database, None)
        try:
            slot = self.schedule.choose(slot, now=ledger.now())
            claim = ledger.acquire(slot_key(slot), self.limits, slot, self.schedule)
            if isinstance(claim, Completed):
                return claim.result
            heartbeat = Heartbeat(ledger, claim, self.limits.timeout)
            return attempt(ledger, heartbeat, sessions, self.function, zone=self.zone)
        finally:
            if isinstance(database, str | None):
                ledger.engine.dispose()


def job(
    name: str,
    *,
    cron: str,
    tz: str = "UTC",
    catch_up: CatchUp = "latest",
    grace: Duration = "1m",
    max_attempts: int = 5,
    retry_delay: Duration = "10s",
    lease: Duration = DEFAULT_LEASE,
    timeout: Duration | None = None,
    database: Database | AsyncDatabase | None = None,
    schema: str | None = None,
) -> Callable[[Callable[[Run], Any] | Callable[[AsyncRun], Awaitable[Any]]], Job]:
    """Make a function of one argument, the run, into a job that completes once per slot."""
    if catch_up not in get_args(CatchUp):
        raise ConfigError(f'catch_up must be "latest", "all" or "none"; got {catch_up!r}.')
    if not isinstance(max_attempts, int) or max_attempts < 1:
        raise ConfigError(f"max_attempts must be a whole number from 1; got {max_attempts!r}.")
    return lambda function: Job(
        name=checked_name(name, "job name"),
        function=function,
        schedule=Schedule(cron, tz),
        catch_up=catch_up,
        grace=seconds(grace, "grace", least=1),
        max_attempts=max_attempts,
        retry_delay=seconds(retry_delay, "retry_delay"),
        limits=Limits.of(lease, timeout, None),
        database=database,
        schema=schema,
    )
