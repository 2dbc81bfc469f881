"""Spaces events out to a rate."""

import time

# Timers are late by a few milliseconds. This much of the allowance may be caught up.
_SLACK = 0.01


class Pacer:
    def __init__(self, per_second: float) -> None:
        self.burst = max(int(per_second * 0.05), 1)
        """How many to take in one go, for callers that work in batches."""
        self._interval = 1 / per_second
        # The previous relay may have only just sent.
        self.ready_at = time.monotonic() + min(self._interval, 1.0)

    def spend(self, events: int) -> None:
        self.ready_at = max(self.ready_at, time.monotonic() - _SLACK) + events * self._interval
