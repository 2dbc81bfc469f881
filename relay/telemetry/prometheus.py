"""Readings in Prometheus's text format, under the names that OpenTelemetry's bridges give them."""

from collections.abc import Iterator
from itertools import accumulate

import prometheus_client
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from outbox.relay.telemetry.metrics import BOUNDS, Distribution, Metric, Source, group

__all__ = ["Exposition", "prometheus_name"]

_EDGES = [*map(floatToGoString, BOUNDS), "+Inf"]


def prometheus_name(metric: Metric) -> str:
    unit = "_seconds" if metric.unit == "s" else ""
    return metric.otel_name.replace(".", "_") + unit + "_total" * (metric.kind == "counter")


class Exposition(Collector):
    content_type = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, source: Source) -> None:
        self._source = source

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self)

    def collect(self) -> Iterator[prometheus_client.Metric]:
        yield from prometheus_client.PROCESS_COLLECTOR.collect()
        for metric, readings in group(self._source()).items():
            name = prometheus_name(metric)
            stem = name.removesuffix("_total")
            family = prometheus_client.Metric(stem, metric.description, metric.kind)
            for _, attributes, value in readings:
                labels = {key.replace(".", "_"): text for key, text in attributes.items()}
                if isinstance(value, Distribution):
                    for edge, count in zip(_EDGES, accumulate(value.counts), strict=True):
                        family.add_sample(f"{name}_bucket", labels | {"le": edge}, count)
                    family.add_sample(f"{name}_count", labels, sum(value.counts))
                    family.add_sample(f"{name}_sum", labels, value.total)
                else:
                    family.add_sample(name, labels, value)
            yield family
