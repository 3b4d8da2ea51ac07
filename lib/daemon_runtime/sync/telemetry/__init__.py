"""Exports a span for each recorded call. Only the worker and `grantgate sync` do, so no call waits for a collector."""

from collections.abc import Mapping

from daemon_runtime.base.environment import is_on

# Held by each gate whose variables ask for spans.
TELEMETRY_LOCK = "telemetry"
# How far each journal has been exported.
SPANS_FILE = "spans.db"


def wants_spans(environ: Mapping[str, str]) -> bool:
    """Unlike the SDK, which would try localhost, this takes no variables to mean no."""
    if is_on(environ, "OTEL_SDK_DISABLED"):
        return False
    if exporters := environ.get("OTEL_TRACES_EXPORTER", "").strip().lower():
        return "otlp" in map(str.strip, exporters.split(","))
    return any(environ.get(f"OTEL_EXPORTER_OTLP_{it}", "").strip() for it in ("ENDPOINT", "TRACES_ENDPOINT"))
