"""The OpenTelemetry SDK, whose own threads do all the exporting."""

import os
import threading
import time
from collections.abc import Iterable, Sequence
from importlib.metadata import version

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from outbox.relay.telemetry.metrics import BOUNDS, Distribution, Metric, Reading, Source, group

__all__ = ["Sdk"]

_SCOPE = InstrumentationScope("outbox.relay", version("outbox-relay"))
_FLUSH_SECONDS = 3.0


class Sdk:
    def __init__(
        self,
        instance: str,
        span_exporters: Sequence[SpanExporter],
        metric_exporters: Sequence[sdk.MetricExporter],
        source: Source,
    ) -> None:
        defaults = {
            "service.name": "outbox-relay",
            "service.version": _SCOPE.version or "",
            "service.instance.id": instance,
        }
        resource = Resource.create(defaults).merge(OTELResourceDetector().detect())
        self._traces = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in span_exporters:
            self._traces.add_span_processor(BatchSpanProcessor(exporter))
        readers = [
            sdk.PeriodicExportingMetricReader(exporter, metric_producers=[_Producer(source)])
            for exporter in metric_exporters
        ]
        self._metrics = MeterProvider(readers, resource, shutdown_on_exit=False)
        self.tracer = self._traces.get_tracer(_SCOPE.name, _SCOPE.version)
        self.max_links = SpanLimits().max_links or 1

    def close(self) -> None:
        """Exports what is left, without letting a dead collector use up the grace period."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        flushes = [
            threading.Thread(target=shutdown, daemon=True)
            for shutdown in (self._traces.shutdown, self._metrics.shutdown)
        ]
        for flush in flushes:
            flush.start()
        for flush in flushes:
            flush.join(deadline - time.monotonic())


class _Producer(sdk.MetricProducer):
    def __init__(self, source: Source) -> None:
        self._source = source
        preference = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "")
        self._deltas = preference.strip().lower() in ("delta", "lowmemory")
        self._since_ns = time.time_ns()
        self._exported: dict[tuple[object, ...], float | Distribution] = {}

    def produce(self, timeout_millis: float = 10_000) -> Iterable[sdk.ScopeMetrics]:
        groups = group(map(self._change, self._source()) if self._deltas else self._source())
        now_ns = time.time_ns()
        metrics = [
            sdk.Metric(m.otel_name, m.description, m.unit, self._data(m, readings, now_ns))
            for m, readings in groups.items()
        ]
        if self._deltas:
            self._since_ns = now_ns
        return [sdk.ScopeMetrics(_SCOPE, metrics, "")]

    def _change(self, reading: Reading) -> Reading:
        if reading.metric.kind == "gauge":
            return reading
        series, value = (reading.metric, *reading.attributes.items()), reading.value
        before, self._exported[series] = self._exported.get(series, 0), value
        if isinstance(value, Distribution) and isinstance(before, Distribution):
            counts = tuple(a - b for a, b in zip(value.counts, before.counts, strict=True))
            value = Distribution(counts, value.total - before.total)
        elif not isinstance(value, Distribution) and not isinstance(before, Distribution):
            value -= before
        return reading._replace(value=value)

    def _data(self, metric: Metric, readings: list[Reading], now_ns: int) -> sdk.DataT:
        times = self._since_ns, now_ns
        kinds = sdk.AggregationTemporality
        temporality = kinds.DELTA if self._deltas else kinds.CUMULATIVE
        numbers, histograms = [], []
        for _, attributes, value in readings:
            if isinstance(value, Distribution):
                figures = sum(value.counts), value.total, value.counts, BOUNDS
                # OTLP's minimum and maximum are optional, though the SDK's types say otherwise.
                point = sdk.HistogramDataPoint(attributes, *times, *figures, None, None)  # type: ignore[arg-type]
                histograms.append(point)
            else:
                numbers.append(sdk.NumberDataPoint(attributes, *times, value))
        if metric.kind == "histogram":
            return sdk.Histogram(histograms, temporality)
        if metric.kind == "counter":
            return sdk.Sum(numbers, temporality, is_monotonic=True)
        return sdk.Gauge(numbers)
