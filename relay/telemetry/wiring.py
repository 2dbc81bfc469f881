"""Connects a relay to the telemetry that its configuration and environment ask for."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from pydantic import BaseModel, SecretStr

from outbox.database import connection_options
from outbox.relay.config import Config
from outbox.relay.observer import Observer
from outbox.relay.service import Relay
from outbox.relay.telemetry.exporters import exporters
from outbox.relay.telemetry.gauges import DatabaseGauges
from outbox.relay.telemetry.logs import configure_logging
from outbox.relay.telemetry.metrics import Metric, Reading
from outbox.relay.telemetry.sends import Failures, SendMetrics
from outbox.schemas.message import Message

if TYPE_CHECKING:
    from outbox.relay.telemetry.spans import SendSpans

__all__ = ["observed_relay"]


@contextmanager
def observed_relay(config: Config) -> Iterator[Relay]:
    """Sets up this process's logging, and yields a relay to run with its probes and exporters."""
    password = connection_options(config.database_url.get_secret_value()).get("password", "")
    configure_logging(
        config.log_format,
        config.log_level,
        destinations=config.destinations,
        secrets=[password, *_secrets(config)],
    )
    span_exporters, metric_exporters = exporters("traces"), exporters("metrics")
    if not (config.listen or span_exporters or metric_exporters):
        yield Relay(config)
        return

    telemetry = _Telemetry(config)
    with ExitStack() as started:
        # These load only when they are wanted, to keep a bare relay's start quick.
        if span_exporters or metric_exporters:
            from outbox.relay.telemetry.otel import Sdk
            from outbox.relay.telemetry.spans import SendSpans

            sdk = Sdk(telemetry.relay.name, span_exporters, metric_exporters, telemetry.read)
            started.callback(sdk.close)
            if span_exporters:
                telemetry.spans = {
                    name: SendSpans(sdk.tracer, sdk.max_links, name, settings)
                    for name, settings in config.destinations.items()
                }
        if config.listen:
            from outbox.relay.telemetry.server import serve

            probes = {"live": telemetry.why_not_live, "ready": telemetry.why_not_ready}
            started.enter_context(serve(config.listen, **probes, metrics=telemetry.read))
        yield telemetry.relay


class _Telemetry(Observer):
    def __init__(self, config: Config) -> None:
        self.relay = Relay(config, self)
        self.spans: dict[str, SendSpans] = {}
        self._sends = {name: SendMetrics(name, s.type) for name, s in config.destinations.items()}
        url = config.database_url.get_secret_value()
        self._gauges = DatabaseGauges(url, config.schema_name, self.relay.name)
        self._stuck_after = 3 * max(config.lease, 1.0)  # The relay beats once a second.

    def sent(
        self,
        destination: str,
        type: str,
        messages: Sequence[Message],
        started_ns: int,
        failures: Failures,
    ) -> None:
        ended_ns = time.time_ns()
        self._sends[destination].record(messages, failures, started_ns, ended_ns)
        if self.spans:
            self.spans[destination].record(messages, failures, started_ns, ended_ns)

    def read(self) -> Iterator[Reading]:
        yield from self._gauges.read()
        for name, sends in self._sends.items():
            worker, labels = self.relay.workers.get(name), {"destination": name}
            yield Reading(Metric.LANES, labels, worker.lanes_held if worker else 0)
            yield Reading(Metric.BREAKER, labels, int(bool(worker and worker.breaker_open)))
            yield from sends.read()
        for spans in self.spans.values():
            yield from spans.read()

    def why_not_live(self) -> str | None:
        silence = self.relay.seconds_since_beat()
        return f"stuck for {silence:.0f} s" if silence > self._stuck_after else None

    def why_not_ready(self) -> str | None:
        if not self.relay.ready:
            return "starting, stopping or out of touch with PostgreSQL"
        return self.why_not_live()


def _secrets(value: object) -> Iterator[str]:
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, BaseModel | Mapping):
        yield from _secrets(list(dict(value).values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item)
