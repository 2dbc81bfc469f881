"""`send` spans, tied to the `create` span whose context the writer stored with each event."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.trace import (
    INVALID_SPAN_CONTEXT,
    Link,
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    Tracer,
    TraceState,
    set_span_in_context,
)
from pydantic import SecretStr

from outbox.adapters.outcomes import Failure, NotSent
from outbox.adapters.settings import DestinationSettings
from outbox.relay.telemetry.metrics import Metric, Reading
from outbox.relay.telemetry.sends import Failures, error_type, messaging_attributes
from outbox.schemas.message import Message

__all__ = ["SendSpans"]

_SAMPLED = frozenset("13579bdf")  # Last digits of a traceparent whose lowest flag is set.
_SPAN_COST = 8  # A span takes about as long to make and export as this many links.
_BACKLOG_BATCH = 1_000  # With this many events at once, the relay has no time to spare.
_traceparent_of = attrgetter("traceparent")


class _Allowance:
    """A token bucket that holds two seconds' worth."""

    def __init__(self, per_second: int) -> None:
        self._per_second = per_second
        self._left = 0.0
        self._at_ns = 0

    def spend(self, cost: int, now_ns: int) -> bool:
        earned = abs(now_ns - self._at_ns) * self._per_second / 1e9
        self._left = min(self._left + earned, 2 * self._per_second)
        self._at_ns = now_ns
        if self._left < cost:
            return False
        self._left -= cost
        return True


class SendSpans:
    """Gives each sampled event a span in its own trace, and under load shares one span by links.

    The allowances bound what tracing can take from delivery, whatever the application samples.
    """

    def __init__(
        self, tracer: Tracer, max_links: int, destination: str, settings: DestinationSettings
    ) -> None:
        self._tracer = tracer
        self._max_links = max(max_links, 1)
        self._destination = destination
        self._attributes = messaging_attributes(destination, settings.type)
        # The rest of a URL can hold a secret.
        url = getattr(settings, "url", None)
        if isinstance(url, SecretStr) and (host := urlsplit(url.get_secret_value()).hostname):
            self._attributes["server.address"] = host
        self._own_spans = _Allowance(100)
        self._links = _Allowance(5_000)
        self._new_traces = _Allowance(20)
        self._skipped = 0

    def record(
        self, messages: Sequence[Message], failures: Failures, started_ns: int, ended_ns: int
    ) -> None:
        times = started_ns, ended_ns
        sampled = [
            index
            for index, parent in enumerate(map(_traceparent_of, messages))
            if parent and parent[-1] in _SAMPLED
        ]
        if not sampled:
            # With no decision made upstream, the relay's own sampler decides.
            if messages and not messages[0].traceparent and self._new_traces.spend(1, ended_ns):
                failure = next((f for f in failures.values() if isinstance(f, Failure)), None)
                self._span(messages, failure, times, linked=False)
            return

        alike: dict[tuple[str, type], list[int]] = {}
        for index in sampled:
            if not isinstance(outcome := failures.get(index), NotSent):
                alike.setdefault((messages[index].topic, type(outcome)), []).append(index)
        for indexes in alike.values():
            own = len(messages) < _BACKLOG_BATCH and self._own_spans.spend(len(indexes), ended_ns)
            size = 1 if own else self._max_links
            for first in range(0, len(indexes), size):
                part = indexes[first : first + size]
                if size > 1 and not self._links.spend(_SPAN_COST + len(part), ended_ns):
                    self._skipped += len(indexes) - first
                    break
                self._span([messages[index] for index in part], failures.get(part[0]), times)

    def _span(
        self,
        messages: Sequence[Message],
        outcome: Failure | NotSent | None,
        times: tuple[int, int],
        *,
        linked: bool = True,
    ) -> None:
        first = messages[0]
        attributes: dict[str, str | int | bool] = dict(self._attributes)
        name = "send"
        if all(message.topic == first.topic for message in messages):
            name = f"send {first.topic}"
            attributes["messaging.destination.name"] = first.topic
        if len(messages) > 1:
            attributes["messaging.batch.message_count"] = len(messages)
        else:
            attributes["messaging.message.id"] = first.id
            if first.replay:
                attributes["outbox.replay"] = first.replay
            if first.payload is None and attributes["messaging.system"] == "kafka":
                attributes["messaging.kafka.message.tombstone"] = True
        created = list(map(_creation_context, messages)) if linked else [INVALID_SPAN_CONTEXT]
        # A shared span has a parent too: as a root it would be sampled again, and mostly lost.
        span = self._tracer.start_span(
            name,
            context=set_span_in_context(NonRecordingSpan(created[0]), Context()),
            kind=SpanKind.CLIENT,
            attributes=attributes,
            links=[Link(context) for context in created if context.is_valid],
            start_time=times[0],
        )
        if isinstance(outcome, Failure):
            span.set_attribute("error.type", error_type(outcome))
            span.set_status(StatusCode.ERROR, outcome.reason)
            if outcome.response and outcome.response.status:
                span.set_attribute("http.response.status_code", outcome.response.status)
        span.end(times[1])

    def read(self) -> Iterator[Reading]:
        yield Reading(Metric.UNTRACED, {"destination": self._destination}, self._skipped)


def _creation_context(message: Message) -> SpanContext:
    """The propagator would cost more than the rest of a link."""
    try:
        _, trace, span, flags = (message.traceparent or "").split("-")
        state = TraceState.from_header([message.tracestate]) if message.tracestate else None
        return SpanContext(int(trace, 16), int(span, 16), True, TraceFlags(int(flags, 16)), state)
    except ValueError:
        return INVALID_SPAN_CONTEXT
