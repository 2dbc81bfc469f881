"""What a job's function receives, and one attempt at calling it."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from datetime import datetime, tzinfo
from typing import Any, ParamSpec
from uuid import UUID, uuid5

import orjson
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only, greenlet_spawn

from outbox.jobs import statements
from outbox.jobs.engines import Sessions
from outbox.jobs.errors import Interrupted, LeaseLostError, RunError
from outbox.jobs.heartbeat import Heartbeat
from outbox.jobs.ledger import Ledger, log
from outbox.jobs.transaction import FencedTransaction
from outbox.jobs.values import checked_name, describe, encode_result
from outbox.schemas.event import Key

__all__ = ["AsyncRun", "Run", "attempt", "idempotency_key"]

P = ParamSpec("P")

# Providers remember the keys derived from this. It must never change.
_KEY_NAMESPACE = UUID("6f1c2b0e-5a0d-4c57-9d3b-7e8a41c6b2f4")


def idempotency_key(*parts: str) -> str:
    return str(uuid5(_KEY_NAMESPACE, orjson.dumps(parts).decode()))


class _Steps:
    def __init__(
        self, transaction: FencedTransaction, done: dict[str, str], stopping: threading.Event
    ) -> None:
        self._transaction = transaction
        self._done = done
        self._stopping = stopping
        self._seen: set[str] = set()
        self._inside = False

    def take(self, step: Key, work: Callable[[], Any]) -> Any:
        name = checked_name(step, "step name")
        if self._inside:
            raise RunError(f"Step {name!r} began inside another. Take steps one at a time.")
        if name in self._seen:
            raise RunError(f"This run already has a step {name!r}. Give each step its own name.")
        if name not in self._done:
            self._inside = True
            try:
                self._done[name] = self._commit(name, work)
            finally:
                self._inside = False
        self._seen.add(name)
        return orjson.loads(self._done.pop(name))

    def _commit(self, name: str, work: Callable[[], Any]) -> str:
        if self._stopping.is_set():
            raise Interrupted("The run stopped between steps for a shutdown")
        if self._transaction.has_changes():
            raise RunError(
                f"The job wrote, emitted or locked rows before step {name!r}, and would do so "
                "again on resuming. Move that work into a step, or after the last one."
            )
        try:
            self._transaction.begin()
            result = encode_result(work())
            self._transaction.commit(statements.COMPLETE_STEP, name=name, result=result)
        except BaseException:
            self._transaction.roll_back()
            raise
        return result


class _BaseRun:
    def __init__(self, job: str, heartbeat: Heartbeat, steps: _Steps, zone: tzinfo) -> None:
        claim = heartbeat.claim
        self.job = job
        self.key = claim.key
        self.slot: datetime | None = claim.slot and claim.slot.astimezone(zone)
        self.attempt = claim.attempt
        self._steps = steps

    def idempotency_key(self, *parts: Key) -> str:
        """A UUID that depends only on the job, the run's key and `parts`."""
        names = (checked_name(part, "part of an idempotency key") for part in parts)
        return idempotency_key(self.job, self.key, *names)


class Run(_BaseRun):
    """One attempt. What it does through `session` commits with its completion, or with a step."""

    session: Session

    def step(self, name: Key, work: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Call `work` and commit, or return the result that an earlier attempt committed."""
        return self._steps.take(name, lambda: _not_awaitable(work(*args, **kwargs)))


class AsyncRun(_BaseRun):
    """`Run` for an async function."""

    session: AsyncSession

    async def step(
        self, name: Key, work: Callable[P, Awaitable[Any]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Any:
        """Await `work` and commit, or return the result that an earlier attempt committed."""
        return await greenlet_spawn(
            self._steps.take, name, lambda: await_only(work(*args, **kwargs))
        )


def _not_awaitable(result: Any) -> Any:
    if inspect.iscoroutine(result):
        result.close()
        raise RunError("The work is async and was not run. Use outbox.aonce or an async job.")
    return result


async def _cancel_when_lost(work: Awaitable[Any], heartbeat: Heartbeat) -> Any:
    loop = asyncio.get_running_loop()

    def cancel() -> None:
        with suppress(RuntimeError):  # The work has ended meanwhile.
            scope.reschedule(0)

    async with asyncio.timeout(None) as scope:
        heartbeat.on_lost = lambda: loop.is_closed() or loop.call_soon_threadsafe(cancel)
        return await work


def attempt(
    ledger: Ledger,
    heartbeat: Heartbeat,
    sessions: Sessions,
    work: Callable[[Any], Any],
    *,
    zone: tzinfo,
    stopping: threading.Event | None = None,
) -> Any:
    """Call `work` under a claim, and record how it ended."""
    claim = heartbeat.claim
    try:
        with heartbeat:
            result = _call(ledger, heartbeat, sessions, work, zone, stopping or threading.Event())
    except BaseException as error:
        counts = not isinstance(error, Interrupted | KeyboardInterrupt | asyncio.CancelledError)
        try:
            if not ledger.execute(statements.IS_LEASED, **claim.fence):
                heartbeat.lost = heartbeat.lost or "lost its lease"
            ledger.fail(claim, describe(error), counts=counts)
        except Exception as unrecorded:
            log.warning("Job %r could not record a failure: %s", ledger.job, describe(unrecorded))
        if heartbeat.lost and isinstance(error, Exception) and type(error) is not LeaseLostError:
            raise heartbeat.error() from error
        raise
    with suppress(Exception):  # The run is complete, and a lease left behind means nothing.
        ledger.execute(statements.RELEASE, **claim.fence)
    return orjson.loads(result)


def _call(
    ledger: Ledger,
    heartbeat: Heartbeat,
    sessions: Sessions,
    work: Callable[[Any], Any],
    zone: tzinfo,
    stopping: threading.Event,
) -> str:
    claim = heartbeat.claim
    done = ledger.execute(statements.STEPS, run=claim.run) if claim.attempt > 1 else []
    session = sessions()
    with closing(session if isinstance(session, Session) else session.sync_session) as plain:
        transaction = FencedTransaction(plain, ledger, heartbeat)
        steps = _Steps(transaction, {step.name: step.result for step in done}, stopping)
        if isinstance(session, Session):
            run = Run(ledger.job, heartbeat, steps, zone)
            run.session = session
            result = encode_result(_not_awaitable(work(run)))
        else:
            async_run = AsyncRun(ledger.job, heartbeat, steps, zone)
            async_run.session = session
            result = encode_result(await_only(_cancel_when_lost(work(async_run), heartbeat)))
        transaction.commit(statements.COMPLETE, result=result)
    return result
