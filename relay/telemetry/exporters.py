"""Which exporters the standard OTEL_* variables ask for. Loads no part of the SDK."""

import os
from importlib.metadata import entry_points
from typing import Any, Literal

from outbox.errors import ConfigError

__all__ = ["exporters"]

_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def exporters(signal: Literal["traces", "metrics"]) -> list[Any]:
    """Unlike the SDK's own set-up, this exports nothing unless an endpoint or exporter is named."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    chosen = os.environ.get(variable) or ("otlp" if _otlp_setting(signal, "ENDPOINT") else "")
    # Prometheus is served on `listen`.
    names = {name.strip().lower() for name in chosen.split(",")} - {"", "none", "prometheus"}
    return [_load(signal, name, variable) for name in sorted(names)]


def _otlp_setting(signal: str, setting: str) -> str:
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}")
    return (own or os.environ.get(f"OTEL_EXPORTER_OTLP_{setting}", "")).strip()


def _load(signal: str, name: str, variable: str) -> Any:
    remedy = f"Install its package, or set {variable} to otlp, console or none."
    if name == "otlp":
        protocol = _otlp_setting(signal, "PROTOCOL") or "http/protobuf"
        if protocol not in _OTLP:
            raise ConfigError(
                f"The OTLP protocol {protocol!r} is not supported. "
                "Set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf or grpc."
            )
        name = _OTLP[protocol]
        remedy = (
            "Install opentelemetry-exporter-otlp-proto-grpc, or set OTEL_EXPORTER_OTLP_PROTOCOL "
            "to http/protobuf and use the collector's HTTP port."
        )
    for entry in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return entry.load()()
    raise ConfigError(f"The OpenTelemetry exporter {name!r} is not installed. {remedy}")
