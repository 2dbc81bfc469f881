"""The writer's and the consumer's spans. Only the OpenTelemetry API is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import get_current
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from outbox.rows import TraceHeaders

if TYPE_CHECKING:
    from outbox.schemas.received import ReceivedEvent

__all__ = ["continue_trace", "headers_of", "start_span"]

_tracer = trace.get_tracer("outbox")
_w3c = TraceContextTextMapPropagator()


def _operation(name: str) -> dict[str, str]:
    return {
        "messaging.system": "outbox",
        "messaging.operation.name": name,
        "messaging.operation.type": name,
    }


_CREATE = _operation("create")


def start_span(topic: object = None) -> trace.Span:
    """The `create` span of one event, or without a topic, of a batch."""
    name = "create" if topic is None else f"create {topic}"
    span = _tracer.start_span(name, kind=trace.SpanKind.PRODUCER, attributes=_CREATE)
    if topic is not None and span.is_recording():
        span.set_attribute("messaging.destination.name", f"{topic}")
    return span


def headers_of(span: trace.Span) -> TraceHeaders:
    """W3C `traceparent` and `tracestate`."""
    if not span.get_span_context().is_valid:
        return None, None
    headers: dict[str, str] = {}
    _w3c.inject(headers, trace.set_span_in_context(span))
    return headers["traceparent"], headers.get("tracestate")


@contextmanager
def continue_trace(event: "ReceivedEvent", consumer: str | None = None) -> Iterator[trace.Span]:
    """A `process` span, current inside the block, in the trace that emitted the event."""
    carrier = {"traceparent": event.traceparent or "", "tracestate": event.tracestate or ""}
    parent = _w3c.extract(carrier, get_current())
    # The span that was current, such as a web framework's, stays reachable through a link.
    spans = dict.fromkeys([trace.get_current_span(parent), trace.get_current_span()])
    optional = {
        "messaging.destination.name": event.topic,
        "messaging.consumer.group.name": consumer,
        "messaging.message.id": event.id,
    }
    with _tracer.start_as_current_span(
        f"process {event.topic}" if event.topic else "process",
        parent,
        trace.SpanKind.CONSUMER,
        _operation("process") | {name: value for name, value in optional.items() if value},
        [trace.Link(span.get_span_context()) for span in spans if span.get_span_context().is_valid],
    ) as span:
        yield span
