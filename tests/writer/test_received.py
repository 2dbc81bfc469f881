"""Reading events back from each wire format, and following their trace."""

import time
from base64 import b64encode
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from standardwebhooks import Webhook

import outbox
from outbox import InvalidMessageError, SignatureError, inbox, tracing
from outbox.adapters.kafka.formats import encoder
from outbox.errors import ConfigError
from outbox.schemas.cloudevents import structured
from outbox.schemas.message import JSON, Message
from outbox.schemas.webhooks import standard_body
from outbox.testing import emitted
from tests.writer.apps import stored

SECRET, OTHER_SECRET = ("whsec_" + b64encode(bytes([n] * 32)).decode() for n in (1, 2))
PARENT = f"00-{'a' * 32}-{'b' * 16}-01"
MESSAGE = Message(
    *(1, 0, "orders", 'é,"data":', "id-1", "order.placed", "2030-01-01T00:00:00.000001Z"),
    *(b"{}", JSON, '{"tenant":"é"}', "urn:schema", PARENT, "a=b"),
    replay=3,
)
PAYLOADS = [
    ('{"é":  0.10, "n": 123456789012345678901234567890,"data":1}'.encode(), JSON),
    (b"\xff\0", "image/png"),
    (None, None),
]


def record(value=None, headers=None, key=None, error=None):
    fields = {"topic": "orders", "key": key, "value": value, "headers": headers, "error": error}
    return SimpleNamespace(**{name: lambda v=v: v for name, v in fields.items()})


def signed(body, *, id="id-1", age=0, secret=SECRET):
    at = int(time.time() - age)
    signature = Webhook(secret).sign(id, datetime.fromtimestamp(at, UTC), body.decode())
    return {"Webhook-Id": id, "Webhook-Timestamp": str(at), "Webhook-Signature": signature}


@pytest.mark.parametrize(("payload", "content_type"), PAYLOADS)
@pytest.mark.parametrize("format", ["binary", "cloudevents", "debezium"])
def test_kafka_formats(format, payload, content_type):
    message = MESSAGE._replace(payload=payload, content_type=content_type)
    value, headers = encoder(format, "/shop")(message)
    on_the_wire = [(name, text.encode()) for name, text in headers.items()]
    described = {
        "type": "order.placed",
        "time": datetime(2030, 1, 1, 0, 0, 0, 1, UTC),
        "source": "/shop",
        "dataschema": "urn:schema",
        "content_type": content_type,
    }
    event = inbox.from_kafka(record(value, on_the_wire, message.key.encode()))
    assert event == inbox.ReceivedEvent(
        id="id-1",
        topic="orders",
        key=message.key,
        payload=payload,
        headers={"tenant": "é"},
        traceparent=PARENT,
        tracestate="a=b",
        replayed=True,
        **({} if format == "debezium" else described),
    )


def test_a_kafka_message_that_is_no_event_is_refused():
    envelope = [("content-type", b"application/cloudevents+json")]
    for message in (
        record(b"{}"),
        record(error="broker down"),
        record(headers=[("ce_id", b"1"), ("ce_time", b"soon")]),
        record(headers=[("ce_id", b"")]),
        *(record(v, envelope) for v in (None, b"{", b"[]", b"{}", b'{"specversion":"1.0","id":1}')),
    ):
        with pytest.raises(InvalidMessageError):
            inbox.from_kafka(message)


@pytest.mark.parametrize(("payload", "content_type"), PAYLOADS)
@pytest.mark.parametrize("format", ["standard", "cloudevents"])
def test_webhook_formats(format, payload, content_type):
    message = MESSAGE._replace(payload=payload, content_type=content_type)
    body = standard_body(message) if format == "standard" else structured(message, "/shop")
    headers = signed(body) | {"Traceparent": PARENT, "Tenant": "a"}
    event = inbox.from_webhook(headers, body, secrets=[OTHER_SECRET, SECRET], format=format)
    assert (event.id, event.type, event.time.year) == ("id-1", "order.placed", 2030)
    assert (event.payload, event.traceparent, event.headers) == (payload, PARENT, {"tenant": "a"})


def test_a_raw_webhook_and_one_from_another_sender():
    body = b'{"data": {"a": 1}, "type": "t"}'
    assert inbox.from_webhook(signed(body), body, secrets=SECRET, format="raw").payload == body
    assert inbox.from_webhook(signed(body), body, secrets=SECRET).json() == {"a": 1}
    with pytest.raises(InvalidMessageError, match="cloudevents format"):
        inbox.from_webhook(signed(body), body, secrets=SECRET, format="cloudevents")


def test_a_webhook_must_be_signed_recently_with_the_secret():
    body = standard_body(MESSAGE)
    good = signed(body)
    for headers in (
        {},
        signed(body + b" "),
        signed(body, secret=OTHER_SECRET),
        signed(body, age=400),
        signed(body, age=-400),
        signed(body, id="a.1"),
        good | {"Webhook-Id": "id-2"},
        *(good | {"Webhook-Signature": value} for value in ("", "v1,", "v1,é")),
        *(good | {"Webhook-Timestamp": value} for value in ("", "nan", "\ud800")),
    ):
        with pytest.raises(SignatureError):
            inbox.from_webhook(headers, body, secrets=SECRET)
    rotating = good | {"Webhook-Signature": "v1,AAAA " + good["Webhook-Signature"]}
    assert inbox.from_webhook(rotating, body, secrets=SECRET).json() == {}
    for secrets in ([], "", ["short"]):
        with pytest.raises(ConfigError):
            inbox.from_webhook(good, body, secrets=secrets)
    with pytest.raises(ConfigError, match="raw bytes"):
        inbox.from_webhook(good, {"parsed": True}, secrets=SECRET)


@pytest.mark.parametrize("kind", ["Session psycopg", "async psycopg"])
def test_one_trace_runs_from_the_request_to_the_consumer(connect, kind, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(tracing, "_tracer", tracer := provider.get_tracer("test"))
    caller = trace.SpanContext(1, 2, True, trace.TraceFlags(1), trace.TraceState([("a", "b")]))
    app = connect(kind)
    with trace.use_span(trace.NonRecordingSpan(caller)):
        id = app.emit("orders", {})
        app.emit_many([outbox.Event("orders", {})] * 2)
    app.commit()
    event, *batch = emitted(connect("psycopg").tx)
    with tracer.start_as_current_span("server") as server, inbox.continue_trace(event, "billing"):
        current = trace.get_current_span().get_span_context()

    create, create_many, process, _ = exporter.get_finished_spans()
    assert (create.name, create.kind, create.parent) == (
        "create orders",
        trace.SpanKind.PRODUCER,
        caller,
    )
    assert create.attributes["messaging.message.id"] == str(id)
    assert create.attributes["messaging.destination.name"] == "orders"
    assert event.tracestate == "a=b"
    assert create_many.attributes["messaging.batch.message_count"] == 2
    assert {int(e.traceparent.split("-")[2], 16) for e in batch} == {create_many.context.span_id}
    assert (process.name, process.kind, process.context) == (
        "process orders",
        trace.SpanKind.CONSUMER,
        current,
    )
    assert (process.context.trace_id, process.parent.span_id) == (1, create.context.span_id)
    assert [link.context.span_id for link in process.links] == [
        create.context.span_id,
        server.context.span_id,
    ]


def test_without_an_sdk_there_is_no_trace(connect, sql, monkeypatch):
    monkeypatch.setattr(tracing, "_tracer", trace.NoOpTracer())
    app = connect("psycopg")
    app.emit("orders", {})
    app.commit()
    assert stored(sql, "traceparent") == [None]
    with inbox.continue_trace(inbox.ReceivedEvent(id="1", traceparent="nonsense")) as span:
        assert not span.is_recording()
