"""What follows from each outcome, whatever the adapter."""

import logging
import random
from typing import Any

from outbox.adapters import Adapter, Failure, Rejected, Retry, Unavailable, Unknown
from outbox.adapters.settings import RetrySettings
from outbox.relay.breaker import Breaker
from outbox.relay.db import Clock
from outbox.relay.delivery import Delivery
from outbox.relay.journal import Journal

log = logging.getLogger("outbox.relay")

_LONGEST_REQUESTED_WAIT = 600.0
# However long an outage lasted, its events are due this soon after it ends.
_LONGEST_BLAMELESS_WAIT = 60.0
_MOST_CRASHES = 4

_PAUSE = """
UPDATE {schema}.destination SET paused_at = now(), paused_reason = %(paused_reason)s
WHERE id = %(destination)s AND paused_at IS NULL
"""


def backoff(retry: RetrySettings, failures: int) -> float:
    """Triples with each failure, up to `max_delay`, less up to a quarter at random."""
    growth = 3.0 ** min(failures - 1, 64)
    return min(retry.initial_delay * growth, retry.max_delay) * random.uniform(0.75, 1.0)


def storable(reason: str) -> str:
    """A destination's words must not be able to make a transaction fail."""
    return reason[:2_000].encode(errors="replace").decode().replace("\0", "?")


class Policy:
    def __init__(
        self, adapter: Adapter[Any], breaker: Breaker, journal: Journal, clock: Clock
    ) -> None:
        self.asked_to_pause = False
        self._name = adapter.destination.name
        self._settings = adapter.settings
        self._window = adapter.key_window
        self._breaker = breaker
        self._journal = journal
        self._clock = clock

    def seconds_to_call(self, delivery: Delivery) -> float:
        """How long a call may take. 0 if the provider might no longer know its key."""
        timeout: float = self._settings.timeout
        if not delivery.uncertain or self._window is None:
            return timeout
        left = (delivery.first_attempt_at or 0.0) + self._window - self._clock.now()
        return min(timeout, left) if left > min(timeout, self._window / 4) else 0.0

    def kills_the_relay(self, delivery: Delivery) -> Failure | None:
        if delivery.crashes < _MOST_CRASHES:
            return None
        reason = f"the relay died {delivery.crashes} times while sending this event"
        return Unknown(reason, repeatable=False) if delivery.uncertain else Rejected(reason)

    def unavailable(self, failure: Unavailable, *, certain: bool = False) -> None:
        reason = storable(failure.reason)
        self._breaker.failed(reason, certain=certain, hold=self._requested_wait(failure))
        if failure.pause:
            log.error("Destination %s is paused until `outbox resume`: %s", self._name, reason)
            self._journal.also("pause", _PAUSE, paused_reason=reason)
            self.asked_to_pause = True

    def failed(self, delivery: Delivery, failure: Failure, started_at: float) -> bool:
        """Records a failed send. Returns False if the caller must go on to `doubt` it."""
        delivery.tries += 1
        delivery.crashes = 0
        delivery.error, delivery.response = storable(failure.reason), failure.response
        delivery.first_attempt_at = delivery.first_attempt_at or started_at
        delivery.uncertain |= isinstance(failure, Unknown) and self._window is not None
        self._journal.note_attempt(delivery, _outcome_name(failure))

        if isinstance(failure, Rejected):
            delivery.attempts += 1
            self._bury(delivery)
            return True
        at_fault = self._weigh(delivery, failure)
        exhausted = at_fault and delivery.attempts >= self._settings.retry.max_attempts
        if delivery.uncertain:
            repeatable = not isinstance(failure, Unknown) or failure.repeatable
            if exhausted or not repeatable or not self.seconds_to_call(delivery):
                return False
        if exhausted:
            self._bury(delivery)
        else:
            due_at = self._clock.now() + self._wait(delivery, failure, at_fault)
            self._journal.move(delivery, "retrying", due_at=due_at)
        return True

    def doubt(self, delivery: Delivery) -> None:
        log.error("Event %s to %s is in doubt: %s", delivery.message.id, self._name, delivery.error)
        self._journal.move(delivery, "in_doubt")

    def never_happened(self, delivery: Delivery, answer: Retry) -> None:
        """The provider says that no earlier call had its effect."""
        delivery.uncertain, delivery.first_attempt_at = False, None
        delivery.error = storable(answer.reason)
        self._journal.note_attempt(delivery, "reconciled")
        if delivery.attempts >= self._settings.retry.max_attempts and not (
            self._breaker.suspects_outage
        ):
            self._bury(delivery)
        else:
            due_at = self._clock.now() + self._wait(delivery, answer, at_fault=False)
            self._journal.move(delivery, "retrying", due_at=due_at)

    def _weigh(self, delivery: Delivery, failure: Failure) -> bool:
        """Spends an attempt if one is due, and returns whether the event is to blame.

        It is once the destination has taken another event since this one first failed, and has
        not begun to fail others. Until then its failures cannot be told from an outage.
        """
        if isinstance(failure, Unavailable):
            self.unavailable(failure)
        if isinstance(failure, Unavailable) or (isinstance(failure, Retry) and failure.blameless):
            if not (delivery.uncertain or delivery.attempts):
                delivery.first_attempt_at = None  # The provider has yet to see the key.
            return False
        breaker = self._breaker
        delivery.first_failure_at = delivery.first_failure_at or self._clock.now()
        singled_out = breaker.acknowledged_at > delivery.first_failure_at
        at_fault = singled_out and not breaker.suspects_outage
        if at_fault or not (delivery.attempts or breaker.is_open):
            delivery.attempts = min(delivery.attempts + 1, self._settings.retry.max_attempts)
        if not singled_out:
            breaker.failed(storable(failure.reason))
        return at_fault

    def _wait(self, delivery: Delivery, failure: Failure, at_fault: bool) -> float:
        retry = self._settings.retry
        if at_fault:
            wait = backoff(retry, delivery.attempts)
        else:
            wait = min(backoff(retry, max(delivery.tries, 1)), _LONGEST_BLAMELESS_WAIT)
        wait = self._requested_wait(failure) or wait
        if delivery.uncertain and self._window:
            # Try while the provider still knows the key, rather than sleep through that.
            left = (delivery.first_attempt_at or 0.0) + self._window - self._clock.now()
            wait = min(wait, max(left / 2, self._requested_wait(failure) or 0.0))
        return wait

    def _requested_wait(self, failure: Failure) -> float | None:
        after: float | None = getattr(failure, "after", None)
        return after and min(after, self._settings.retry.max_delay, _LONGEST_REQUESTED_WAIT)

    def _bury(self, delivery: Delivery) -> None:
        log.error("Event %s to %s is dead: %s", delivery.message.id, self._name, delivery.error)
        self._journal.move(delivery, "dead", queued=self._settings.on_dead == "hold")


def _outcome_name(failure: Failure) -> str:
    kinds = (Rejected, Unavailable, Unknown)
    return next((kind for kind in kinds if isinstance(failure, kind)), Retry).__name__.lower()
