"""Keeping a claim's lease alive while its work runs."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from sqlalchemy import Engine
from sqlalchemy.util import greenlet_spawn

from outbox.jobs import statements
from outbox.jobs.errors import LeaseLostError
from outbox.jobs.ledger import Claim, Ledger, log
from outbox.jobs.values import describe

__all__ = ["Heartbeat", "beat_interval"]


def beat_interval(lease: float) -> float:
    return min(lease / 5, 5)


class Heartbeat:
    """Has its own thread and connection: a blocked event loop or a full pool cannot starve it."""

    def __init__(self, ledger: Ledger, claim: Claim, timeout: float | None = None) -> None:
        self.claim = claim
        self.renewed_at = claim.asked_at
        self.lost: str | None = None
        self.on_lost: Callable[[], object] = lambda: None
        engine = Engine(ledger.engine.pool.recreate(), ledger.engine.dialect, ledger.engine.url)
        self._ledger = replace(ledger, engine=engine)
        self._deadline = claim.asked_at + (timeout or math.inf)
        self._interrupted = self._finished = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._main, name="outbox-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished = True
        self._wake.set()

    def interrupt(self) -> None:
        """Give the run up, so that another process can resume it at once."""
        self._interrupted = True
        self._wake.set()

    def error(self) -> LeaseLostError:
        return LeaseLostError(
            f"Run {self.claim.key!r} of job {self._ledger.job!r} {self.lost or 'lost its lease'}. "
            "Its uncommitted work is rolled back, and left to the next attempt."
        )

    def _main(self) -> None:
        if self._ledger.engine.dialect.is_async:
            asyncio.run(greenlet_spawn(self._beat_until_finished))
        else:
            self._beat_until_finished()

    def _beat_until_finished(self) -> None:
        interval = beat_interval(self.claim.lease)
        while not self.lost:
            self._wake.wait(min(interval, self._deadline - time.monotonic()))
            if self._finished:
                break
            try:
                self._beat()
            except Exception as error:
                log.warning("Job %r missed a heartbeat: %s", self._ledger.job, describe(error))
        if self.lost:
            self.on_lost()
        self._ledger.engine.dispose()

    def _beat(self) -> None:
        now = time.monotonic()
        if self._interrupted:
            self._give_up("was interrupted by a shutdown", counts=False)
        elif now >= self._deadline:
            self._give_up("timed out", counts=True)
        elif self._ledger.execute(statements.RENEW, **self.claim.fence, lease=self.claim.lease):
            self.renewed_at = now
        else:
            self.lost = "lost its lease"

    def _give_up(self, reason: str, *, counts: bool) -> None:
        try:
            self._ledger.fail(self.claim, f"The run {reason}", counts=counts)
            self._ledger.evict(self.claim.token)
        finally:
            self.lost = reason
