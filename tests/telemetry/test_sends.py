"""What is recorded about sends, without a relay."""

import os
from bisect import bisect_left
from contextlib import closing
from datetime import UTC, datetime
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, DEFAULT_ON, ParentBased

from outbox.adapters.outcomes import NotSent, Rejected, Retry
from outbox.adapters.settings import DestinationSettings
from outbox.errors import ConfigError
from outbox.relay.telemetry.exporters import exporters
from outbox.relay.telemetry.metrics import BOUNDS, Metric, group
from outbox.relay.telemetry.otel import Sdk
from outbox.relay.telemetry.sends import SendMetrics
from outbox.relay.telemetry.spans import SendSpans
from outbox.schemas.message import Message
from tests.rig import wait_until
from tests.telemetry.clients import Collector

NOW = 1_800_000_000
NOW_NS = NOW * 10**9


@pytest.fixture(autouse=True)
def no_otel_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


def message(age=0, trace=None, flags="01", **fields):
    time = datetime.fromtimestamp(NOW - age, UTC).isoformat()
    parent = trace and f"00-{trace:032x}-{trace:016x}-{flags}"
    return Message(1, 0, "orders", "7", "id", None, time, b"{}", None, traceparent=parent, **fields)


def spans_of(sampler=DEFAULT_ON):
    exporter, provider = InMemorySpanExporter(), TracerProvider(sampler, shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    destination = DestinationSettings(type="kafka", topics=["*"])
    return SendSpans(provider.get_tracer(""), 128, "s", destination), exporter.get_finished_spans


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(
        st.tuples(st.integers(-5, 5_000), st.sampled_from([None, None, Retry("x"), NotSent()])),
        max_size=40,
    ),
    st.integers(1, 30),
)
def test_counts_are_exact_and_latencies_are_within_a_slice_of_the_truth(events, copies):
    events = sorted(events * copies, key=lambda event: -event[0])
    failures = {index: failure for index, (_, failure) in enumerate(events) if failure}
    metrics = SendMetrics("stream", "kafka")
    metrics.record([message(age) for age, _ in events], failures, NOW_NS, NOW_NS)

    found = group(metrics.read())
    ages = [age for age, failure in events if not failure]
    retries = sum(isinstance(failure, Retry) for failure in failures.values())
    assert found[Metric.SENT][0].value == len(ages)
    assert sum(reading.value for reading in found[Metric.FAILED]) == retries
    assert sum(reading.value for reading in found[Metric.ATTEMPTS]) == len(ages) + retries
    counts = found[Metric.LATENCY][0].value.counts
    assert sum(counts) == len(ages)
    allowed = 0 if len(ages) <= 16 else len(ages) / 32 + 1
    for bucket, count in enumerate(accumulate(counts)):
        assert abs(count - sum(bisect_left(BOUNDS, age) <= bucket for age in ages)) <= allowed


def test_latency_counts_from_the_due_time_and_leaves_replays_out():
    metrics = SendMetrics("stream", "kafka")
    metrics.record([message(900, deliver_at=NOW - 2), message(900, replay=1)], {}, NOW_NS, NOW_NS)
    latency = group(metrics.read())[Metric.LATENCY][0].value
    assert (sum(latency.counts), latency.total) == (1, 2)


def test_each_sampled_event_gets_a_span_with_its_own_outcome():
    spans, finished = spans_of()
    batch = [message(trace=1), message(trace=2, flags="02"), message(trace=3, flags="03")]
    batch += [message(trace=4), message(), message()._replace(traceparent="garbage-01")]
    spans.record(batch, {2: Rejected("too large"), 3: NotSent()}, NOW_NS - 5, NOW_NS)
    linked = {span.context.trace_id: span for span in finished() if span.links}
    assert linked.keys() == {1, 3}
    assert linked[1].status.is_ok
    assert (linked[1].start_time, linked[1].end_time) == (NOW_NS - 5, NOW_NS)
    assert linked[3].attributes["error.type"] == "rejected"
    assert linked[3].status.description == "too large"


def test_a_large_batch_shares_spans_and_loses_no_link_to_the_relays_sampler():
    spans, finished = spans_of(ParentBased(ALWAYS_OFF))
    spans.record([message(trace=n) for n in range(1, 1_001)], {}, NOW_NS, NOW_NS)
    assert len(finished()) == 8
    links = [link.context.trace_id for span in finished() for link in span.links]
    assert links == list(range(1, 1_001))


def test_tracing_a_flood_is_bounded_and_counts_what_it_skips():
    spans, finished = spans_of()
    spans.record([message(trace=1)] * 50_000, {}, NOW_NS, NOW_NS)
    traced = sum(len(span.links) for span in finished())
    assert 5_000 < traced <= 10_000
    assert [reading.value for reading in spans.read()] == [50_000 - traced]
    spans.record([message(trace=2)] * 1_000, {}, NOW_NS, NOW_NS + 10**9)
    assert sum(len(span.links) for span in finished()) == traced + 1_000


def test_sends_of_untraced_events_start_a_trace():
    spans, finished = spans_of()
    spans.record([message(), message()], {}, NOW_NS, NOW_NS)
    (span,) = finished()
    assert (span.parent, span.attributes["messaging.batch.message_count"]) == (None, 2)


LOCAL = "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("variables", "traces", "metrics"),
    [
        ({}, 0, 0),
        ({"SERVICE_NAME": "shop"}, 0, 0),
        ({"EXPORTER_OTLP_ENDPOINT": LOCAL}, 1, 1),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": LOCAL}, 1, 0),
        ({"EXPORTER_OTLP_ENDPOINT": LOCAL, "TRACES_EXPORTER": "none"}, 0, 1),
        ({"EXPORTER_OTLP_ENDPOINT": LOCAL, "SDK_DISABLED": "TRUE"}, 0, 0),
        ({"TRACES_EXPORTER": "console", "METRICS_EXPORTER": "prometheus"}, 1, 0),
    ],
)
def test_nothing_is_exported_unless_asked_for(monkeypatch, variables, traces, metrics):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert (len(exporters("traces")), len(exporters("metrics"))) == (traces, metrics)


def test_an_exporter_that_is_not_there_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otpl")
    with pytest.raises(ConfigError, match="set OTEL_TRACES_EXPORTER to otlp"):
        exporters("traces")


@pytest.mark.parametrize(("preference", "expected"), [("cumulative", [1, 3]), ("delta", [1, 2])])
def test_otlp_metrics_follow_the_temporality_preference(monkeypatch, preference, expected):
    sends = SendMetrics("stream", "kafka")
    batches = iter([[message()], [message(), message()]])

    def source():
        sends.record(next(batches, []), {}, NOW_NS, NOW_NS)
        return sends.read()

    with Collector() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", preference)
        monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "50")
        with closing(Sdk("relay-1", [], exporters("metrics"), source)):
            wait_until(lambda: sum(m.name == "outbox.events.sent" for m in collector.metrics) > 2)
    sent = [m.sum.data_points[0] for m in collector.metrics if m.name == "outbox.events.sent"]
    timed = [m.histogram.data_points[0] for m in collector.metrics if m.name.endswith("latency")]
    assert [point.as_int for point in sent[:2]] == expected
    assert [sum(point.bucket_counts) for point in timed[:2]] == expected
