"""Tells a failing destination from a failing event, and spares the former."""

import logging
import time

from outbox.adapters.settings import RetrySettings
from outbox.relay.db import Clock

log = logging.getLogger("outbox.relay")

_FAILURES_TO_OPEN = 5


class Breaker:
    def __init__(self, name: str, retry: RetrySettings, clock: Clock) -> None:
        self.problem: str | None = None
        """Why it is open, or None while it is closed."""
        self.opened_at: float | None = None
        self.acknowledged_at = 0.0
        self.failed_at = 0.0
        """The latest failure, here or at another relay, that no one event could be blamed for."""
        self._name = name
        self._clock = clock
        self._longest_rest = min(retry.max_delay, 10.0)
        self._shortest_rest = self._rest = min(retry.initial_delay, self._longest_rest, 0.5)
        self._failures = 0
        self._probe_at = self._held_until = 0.0

    @property
    def is_open(self) -> bool:
        """Sends go one at a time, after a rest, until one succeeds."""
        return self.problem is not None

    @property
    def ready_at(self) -> float:
        """When, on the monotonic clock, the next send may start."""
        return max(self._probe_at, self._held_until)

    @property
    def suspects_outage(self) -> bool:
        return self.failed_at >= self.acknowledged_at

    def succeeded(self) -> None:
        self.acknowledged_at = self._clock.now()
        self._failures = 0
        if self.problem is not None:
            log.info("Destination %s has recovered", self._name)
            self.problem = self.opened_at = None
            self._probe_at, self._rest = 0.0, self._shortest_rest

    def failed(self, reason: str, *, certain: bool = False, hold: float | None = None) -> None:
        """`hold` is a wait that the destination asked for, which no success cuts short."""
        now = time.monotonic()
        self.failed_at = self._clock.now()
        self._failures += 1
        if hold:
            self._held_until = max(self._held_until, now + hold)
        if not (certain or hold or self.is_open or self._failures >= _FAILURES_TO_OPEN):
            return
        if self.problem is None:
            log.warning("Destination %s is failing, so its events wait: %s", self._name, reason)
            self.opened_at = self.failed_at
        self.problem = reason
        if now >= self._probe_at:  # The sends that were already in flight count as one.
            self._probe_at = now + self._rest
            self._rest = min(self._rest * 2, self._longest_rest)

    def learn(self, acknowledged_at: float, failed_at: float) -> None:
        """Takes in what all relays have seen."""
        self.acknowledged_at = max(self.acknowledged_at, acknowledged_at)
        self.failed_at = max(self.failed_at, failed_at)
