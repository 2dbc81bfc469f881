"""Counts and times of sends, kept in plain numbers: an SDK call would cost as much as the send."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from outbox.adapters.outcomes import Failure, NotSent, Rejected, Retry, Unavailable, Unknown
from outbox.relay.telemetry.metrics import BOUNDS, Distribution, Metric, Reading
from outbox.schemas.message import Message

__all__ = ["Failures", "SendMetrics", "error_type", "messaging_attributes"]

Failures = Mapping[int, Failure | NotSent]

_ERROR_TYPES = {
    Retry: "retry",
    Rejected: "rejected",
    Unknown: "unknown",
    Unavailable: "unavailable",
}
_LATENCIES_PER_BATCH = 16


def error_type(failure: Failure) -> str:
    return _ERROR_TYPES.get(type(failure), "unknown")


def messaging_attributes(destination: str, system: str) -> dict[str, str]:
    return {
        "messaging.system": system,
        "messaging.operation.name": "send",
        "messaging.operation.type": "send",
        "destination": destination,
    }


class _Histogram:
    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float, weight: int) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += weight
        if seconds > 0:  # The database's clock may be ahead of this one.
            self.total += seconds * weight

    def read(self) -> Distribution:
        return Distribution(tuple(self.counts), self.total)


class SendMetrics:
    """One destination's figures. The event loop writes them, and any thread may read them."""

    def __init__(self, destination: str, system: str) -> None:
        self._destination = {"destination": destination}
        self._messaging = messaging_attributes(destination, system)
        self._sent = 0
        # Starting at zero lets Prometheus see the first failure as an increase.
        self._failed = dict.fromkeys(_ERROR_TYPES.values(), 0)
        self._latency = _Histogram()
        self._duration = _Histogram()

    def record(
        self, messages: Sequence[Message], failures: Failures, started_ns: int, ended_ns: int
    ) -> None:
        self._duration.add((ended_ns - started_ns) / 1e9, 1)
        if failures:
            kinds = Counter(error_type(f) for f in failures.values() if isinstance(f, Failure))
            for kind, count in kinds.items():
                self._failed[kind] += count
            messages = [message for i, message in enumerate(messages) if i not in failures]
        count = len(messages)
        self._sent += count
        now = ended_ns / 1e9
        if count <= _LATENCIES_PER_BATCH:
            for message in messages:
                self._time(message, now, 1)
            return
        # A batch is in the order of writing, so each slice's middle event can stand for the slice.
        width = -(-count // _LATENCIES_PER_BATCH)
        for first in range(0, count, width):
            weight = min(width, count - first)
            self._time(messages[first + weight // 2], now, weight)

    def _time(self, message: Message, now: float, weight: int) -> None:
        if not message.replay:
            due = datetime.fromisoformat(message.time).timestamp()
            if message.deliver_at:
                due = max(due, message.deliver_at)
            self._latency.add(now - due, weight)

    def read(self) -> Iterator[Reading]:
        yield Reading(Metric.SENT, self._destination, self._sent)
        yield Reading(Metric.ATTEMPTS, self._messaging, self._sent)
        for kind, count in self._failed.items():
            yield Reading(Metric.FAILED, self._destination | {"error.type": kind}, count)
            yield Reading(Metric.ATTEMPTS, self._messaging | {"error.type": kind}, count)
        yield Reading(Metric.LATENCY, self._destination, self._latency.read())
        yield Reading(Metric.DURATION, self._messaging, self._duration.read())
