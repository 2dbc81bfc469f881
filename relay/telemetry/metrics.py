"""The metrics, and readings of them in a form that Prometheus and OTLP are both written from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

__all__ = ["BOUNDS", "Distribution", "Metric", "Reading", "Source", "group"]

# The messaging conventions' buckets, with room at both ends for quick sends and long outages.
BOUNDS = (
    *(0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0),
    *(30.0, 60.0, 300.0, 1_800.0, 3_600.0, 21_600.0, 86_400.0),
)


@dataclass(eq=False)
class _Definition:
    kind: Literal["counter", "gauge", "histogram"]
    otel_name: str
    unit: str
    description: str


class Metric(_Definition, Enum):
    SENT = "counter", "outbox.events.sent", "{event}", "Events acknowledged."
    FAILED = "counter", "outbox.events.failed", "{event}", "Sends of an event that failed."
    LATENCY = "histogram", "outbox.delivery.latency", "s", "From writing to acknowledgement."
    ATTEMPTS = "counter", "messaging.client.sent.messages", "{message}", "Sends attempted."
    DURATION = "histogram", "messaging.client.operation.duration", "s", "One send or batch."
    LANES = "gauge", "outbox.lanes.held", "{lane}", "Lanes that this relay holds, of 32."
    BREAKER = "gauge", "outbox.breaker.open", "", "1 while this relay finds the destination down."
    UNTRACED = "counter", "outbox.traces.skipped", "{event}", "Sampled sends left without a span."

    BACKLOG = "gauge", "outbox.backlog.events", "{event}", "Events yet to be sent, by state."
    AGE = "gauge", "outbox.backlog.oldest_age", "s", "Age of the oldest event that is due."
    DEAD = "gauge", "outbox.dead.events", "{event}", "Events that were given up on."
    IN_DOUBT = "gauge", "outbox.in_doubt.events", "{event}", "Calls of unknown outcome."
    UNROUTED = "gauge", "outbox.unrouted.events", "{event}", "Events that no destination takes."
    PAUSED = "gauge", "outbox.destination.paused", "", "1 while the destination is paused."
    JOB_OUTCOME = "gauge", "outbox.job.last_outcome", "", "1 for the state of the latest run."
    JOB_FAILED = "gauge", "outbox.job.failed_runs", "{run}", "Runs that stand failed."
    JOB_OVERDUE = "gauge", "outbox.job.overdue", "s", "How late the job is, or 0."
    JOB_SUCCESS = "gauge", "outbox.job.last_success.timestamp", "s", "When a run last completed."


class Distribution(NamedTuple):
    counts: tuple[int, ...]
    """For each of `BOUNDS` and then infinity, the values above the previous bound."""
    total: float


class Reading(NamedTuple):
    metric: Metric
    attributes: dict[str, str]
    value: float | Distribution


Source = Callable[[], Iterable[Reading]]


def group(readings: Iterable[Reading]) -> dict[Metric, list[Reading]]:
    groups: dict[Metric, list[Reading]] = {}
    for reading in readings:
        groups.setdefault(reading.metric, []).append(reading)
    return groups
