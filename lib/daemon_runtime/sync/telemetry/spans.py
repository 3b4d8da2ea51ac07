"""A record as a span, by OpenTelemetry's semantic conventions for MCP and for tool calls."""

import os
from collections.abc import Sequence
from hashlib import sha256
from importlib import import_module
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from daemon_runtime.base.timestamps import parse_time
from daemon_runtime.store.protocol import Record

_STANDARD_NAMES = {"agent_sub": "gen_ai.agent.id", "session_id": "gen_ai.conversation.id"}
_OWN_FIELDS = (
    "call_id", "run_id", "operator", "subagent", "grant_id", "policy_digest", "mcp_server", "mode", "result",
    "decision", "outcome", "result_bytes", "marks", "consent", "consent_by", "consent_latency_ms",
)  # fmt: skip
# What may quote the arguments. The conventions leave that out unless it is asked for.
_CONTENT_NAMES = {
    "args_summary": "gen_ai.tool.call.arguments", "commands": "grantgate.commands", "reason": "grantgate.reason",
}  # fmt: skip
_CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class _CallIds(IdGenerator):
    """A span that is sent again, after a crash or a lost answer, has the ids that it had before."""

    call_id = ""

    def generate_trace_id(self) -> int:
        return int.from_bytes(sha256(self.call_id.encode()).digest()[:16])

    def generate_span_id(self) -> int:
        return int.from_bytes(sha256(self.call_id.encode()).digest()[-8:])


class _Ended(SpanProcessor):
    """The SDK's own batching drops what a collector does not take. The journals are our queue."""

    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        self.spans.append(span)


class SpanSender:
    """The SDK reads its endpoint, headers, sampler and resource from this process's variables."""

    def __init__(self) -> None:
        self._exporter, self._ids, self._ended = _otlp_exporter(), _CallIds(), _Ended()
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "grantgate"}))
        provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        provider.add_span_processor(self._ended)
        self._tracer = provider.get_tracer("grantgate")
        self._names = _STANDARD_NAMES | {name: f"grantgate.{name}" for name in _OWN_FIELDS}
        if os.environ.get(_CAPTURE_CONTENT, "").strip().lower() in ("true", "span_only", "span_and_event"):
            self._names |= _CONTENT_NAMES

    def send(self, records: Sequence[Record]) -> bool:
        """Whether the collector took them."""
        self._ended.spans = []
        for record in records:
            self._trace(record)
        return not self._ended.spans or self._exporter.export(self._ended.spans) == SpanExportResult.SUCCESS

    def _trace(self, record: Record) -> None:
        name, kind, attributes = _operation(record)
        attributes |= {attribute: record[field] for field, attribute in self._names.items() if field in record}
        if error := _error_type(record):
            attributes["error.type"] = error
        self._ids.call_id = record["call_id"]
        parent = TraceContextTextMapPropagator().extract({"traceparent": record.get("traceparent", "")})
        start = round(parse_time(record["observed_at"]) * 1e6) * 1000
        span = self._tracer.start_span(name, parent, kind, attributes, start_time=start)
        if error:
            span.set_status(StatusCode.ERROR, record.get("decision") if error == "denied" else None)
        span.end(start + round(record.get("latency_ms", 0) * 1e6))

    def close(self) -> None:
        self._exporter.shutdown()


def _otlp_exporter() -> SpanExporter:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
    transport = "grpc" if protocol.strip().lower() == "grpc" else "http"
    module = import_module(f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter")
    exporter: SpanExporter = module.OTLPSpanExporter()
    return exporter


def _operation(record: Record) -> tuple[str, SpanKind, dict[str, Any]]:
    name = str(record.get("tool_name"))
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    match record.get("kind"):
        case "builtin":
            return f"execute_tool {name}", SpanKind.INTERNAL, tool
        case "resource":
            return "resources/read", SpanKind.SERVER, {"mcp.method.name": "resources/read", "mcp.resource.uri": name}
        case "prompt":
            prompt = {"mcp.method.name": "prompts/get", "gen_ai.prompt.name": name}
            return f"prompts/get {name}", SpanKind.SERVER, prompt
        case "network":
            host, _, port = name.rpartition(":")
            place = {"server.address": host.strip("[]"), "server.port": int(port)} if port.isdecimal() else {}
            return "connect", SpanKind.CLIENT, place
    return f"tools/call {name}", SpanKind.SERVER, tool | {"mcp.method.name": "tools/call"}


def _error_type(record: Record) -> str | None:
    if record.get("result") == "denied":
        return "denied"
    if (outcome := record.get("outcome")) == "error":
        return "tool_error" if record.get("kind") in ("tool", "builtin") else "_OTHER"
    return str(outcome) if outcome in ("refused", "cancelled") else None
