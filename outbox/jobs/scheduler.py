"""`outbox jobs serve`. Replicas need no leader: each asks the ledger, and one claim wins."""

import asyncio
import signal
import threading
import time
import traceback
from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy.util import greenlet_spawn

from outbox.errors import NotMigratedError
from outbox.jobs.api import Job
from outbox.jobs.engines import pause
from outbox.jobs.errors import Interrupted
from outbox.jobs.heartbeat import Heartbeat, beat_interval
from outbox.jobs.ledger import Claim, log
from outbox.jobs.run import attempt
from outbox.jobs.schedule import slot_key
from outbox.jobs.values import describe

__all__ = ["Scheduler", "serve"]

_MAX_RETRY_DELAY = 3_600
_GLANCE_SECONDS = 0.1
_HANDOVER_SECONDS = 3


class Scheduler:
    """Runs one job's slots, one at a time, by the database's clock."""

    def __init__(self, job: Job, database_url: str | None = None, schema: str | None = None):
        self.job = job
        self.stopping = threading.Event()
        self.finished = False
        self.fatal: Exception | None = None
        self._ledger, self._sessions = job.connect(job.database or database_url, schema)
        self._poll = beat_interval(job.limits.lease)
        self._registered = False
        self._heartbeat: Heartbeat | None = None

    def run(self) -> None:
        while not self.stopping.is_set():
            try:
                delay = self.tick()
            except NotMigratedError as error:
                self.fatal = error
                break
            except Exception as error:
                log.warning("Job %r cannot reach its ledger: %s", self.job.name, describe(error))
                delay = self._poll
            wake_at = time.monotonic() + min(delay, self._poll)
            while (left := wake_at - time.monotonic()) > 0 and not self.stopping.is_set():
                pause(self._ledger.engine, min(left, _GLANCE_SECONDS))
        self.finished = True

    def interrupt(self) -> None:
        if self._heartbeat:
            self._heartbeat.interrupt()

    def tick(self) -> float:
        """Do the next thing that is due. Return the seconds until there may be another."""
        job, ledger = self.job, self._ledger
        if not self._registered:
            ledger.register(job.schedule)
            self._registered = True
        last = ledger.position()
        if last.state == "running":
            return self._poll if ledger.live_holder(slot_key(last.slot), last.slot) else 0
        # Unfinished work comes before newer slots, whatever the catch-up policy.
        if last.state == "failed" and last.failures < job.max_attempts:
            delay = self._retry_delay(last.failures) - (last.now - last.finished_at).total_seconds()
            return delay if delay > 0 else self._start(last.slot, last.failures)
        slot = job.schedule.after(last.reached)
        if slot > last.now:
            return float((slot - last.now).total_seconds())
        if job.catch_up != "all":
            slot = job.schedule.latest(last.now)
            if job.catch_up == "none" and last.now - slot > timedelta(seconds=job.grace):
                ledger.skip(job.schedule, after=last.reached, before=job.schedule.after(slot))
                return 0
            ledger.skip(job.schedule, after=last.reached, before=slot)
        # No row has this many failures, so only a slot that nobody has tried is claimed.
        return self._start(slot, failures=-1)

    def _retry_delay(self, failures: int) -> float:
        if not failures:
            return 0
        longest = max(_MAX_RETRY_DELAY, self.job.retry_delay)
        return min(self.job.retry_delay * 2.0 ** min(failures - 1, 30), longest)

    def _start(self, slot: datetime, failures: int) -> float:
        key, ledger = slot_key(slot), self._ledger
        if ledger.live_holder(key, slot):
            return self._poll
        claim = ledger.claim(key, slot, self.job.limits.lease, failures=failures)
        if not claim:
            return _GLANCE_SECONDS
        self._heartbeat = heartbeat = Heartbeat(ledger, claim, self.job.limits.timeout)
        if self.job.is_async:
            self._attempt(claim, heartbeat)
        else:
            # A thread cannot be cancelled, so one that hangs is fenced and left behind.
            thread = threading.Thread(target=self._attempt, args=[claim, heartbeat], daemon=True)
            thread.start()
            while thread.is_alive() and not heartbeat.lost:
                thread.join(_GLANCE_SECONDS)
        return 0

    def _attempt(self, claim: Claim, heartbeat: Heartbeat) -> None:
        job, ledger, sessions = self.job, self._ledger, self._sessions
        run = f"Job {job.name!r}, slot {claim.key}, attempt {claim.attempt}"
        log.info("%s started", run)
        try:
            attempt(
                ledger, heartbeat, sessions, job.function, zone=job.zone, stopping=self.stopping
            )
        except Interrupted:
            log.info("%s stopped between steps", run)
        except BaseException as error:
            # A job's own sys.exit() or cancellation must not end its schedule.
            if isinstance(error, asyncio.CancelledError) and self.stopping.is_set():
                raise
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            log.error("%s failed: %s\n%s", run, describe(error), frames)
        else:
            log.info("%s completed", run)


async def serve(schedulers: Sequence[Scheduler], shutdown_timeout: float) -> None:
    """Run until SIGTERM or SIGINT. Async jobs share this loop; the others get a thread each."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    tasks = []
    for scheduler in schedulers:
        job = scheduler.job
        log.info("Serving job %r at %r in %s", job.name, job.schedule.cron, job.schedule.tz)
        if job.is_async:
            tasks.append(asyncio.create_task(greenlet_spawn(scheduler.run)))
        else:
            threading.Thread(target=scheduler.run, name=job.name, daemon=True).start()
    while not stop.is_set() and not any(scheduler.fatal for scheduler in schedulers):  # noqa: ASYNC110
        await asyncio.sleep(_GLANCE_SECONDS)

    for scheduler in schedulers:
        scheduler.stopping.set()
    log.info("Stopping")
    await _finish(schedulers, shutdown_timeout)
    for scheduler in schedulers:
        scheduler.interrupt()
    await _finish(schedulers, _HANDOVER_SECONDS)
    for scheduler in schedulers:
        if scheduler.fatal:
            raise scheduler.fatal


async def _finish(schedulers: Sequence[Scheduler], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not all(each.finished for each in schedulers):  # noqa: ASYNC110
        await asyncio.sleep(_GLANCE_SECONDS)
