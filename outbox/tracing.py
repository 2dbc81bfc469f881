"""The writer's and the consumer's spans. Only the OpenTelemetry API is used."""

from opentelemetry import trace

from outbox.rows import TraceHeaders

__all__ = ["headers_of", "start_span"]

_tracer = trace.get_tracer("outbox")


def start_span(topic: object = None) -> trace.Span:
    """The `create` span of one event, or without a topic, of a batch."""
    name = "create" if topic is None else f"create {topic}"
    span = _tracer.start_span(name, kind=trace.SpanKind.PRODUCER, attributes=_CREATE)
    if topic is not None and span.is_recording():
        span.set_attribute("messaging.destination.name", str(topic))
    return span


def headers_of(span: trace.Span) -> TraceHeaders:
    """W3C `traceparent` and `tracestate`."""
    context = span.get_span_context()
    if not context.is_valid:
        return None, None
    parent = f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
    return parent, context.trace_state.to_header() or None


_CREATE = {
    "messaging.system": "outbox",
    "messaging.operation.name": "create",
    "messaging.operation.type": "create",
}
