"""Logs, probes, metrics and traces of a running relay. See docs/telemetry.md."""
