from contextlib import closing

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from daemon_runtime import Gate
from daemon_runtime.admin.home.damage import lost_databases
from daemon_runtime.policy.calls import Call
from daemon_runtime.store.protocol import RecordQuery
from daemon_runtime.sync.telemetry import wants_spans
from daemon_runtime.sync.telemetry.export import ExportFailed, SpanExport
from tests.support.host import AGENT
from tests.support.otlp import attributes_of, receiving
from tests.support.wire import eventually

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture
def export(host, receiver, monkeypatch):
    """Exports as a new worker would, with these variables."""

    def run(**env):
        for name, value in (receiver.env | env).items():
            monkeypatch.setenv(name, value)
        with closing(SpanExport(host.home)) as spans:
            return spans.run()

    with host.home.locked("worker"):
        yield run


def test_spans_follow_the_conventions(host, receiver, export):
    host.grant("tool:bank:pay", "resource:bank:*", "prompt:bank:*", "builtin:TodoWrite")
    gate = host.gate()
    paid = gate.begin(Call("bank", "pay", {"to": "ada"}, session_id="s-1", traceparent=f"00-{TRACE}-{PARENT}-01"))
    gate.finish(paid, "error")
    gate.authorize("bank", "wipe")
    for kind, server, name in (
        ("resource", "bank", "a://b"),
        ("prompt", "bank", "hi"),
        ("builtin", "builtin", "TodoWrite"),
    ):
        gate.finish(gate.authorize(server, name, kind=kind), "ok")
    gate.finish(gate.begin(Call("bank", "pay", {}, traceparent=f"00-{TRACE}-{PARENT}-00")), "ok")  # Not sampled.
    export(OTEL_EXPORTER_OTLP_HEADERS="x-team=ops")
    assert (receiver.resource["service.name"], receiver.headers[0]["x-team"]) == ("grantgate", "ops")
    assert [(span.name, attributes_of(span).get("error.type")) for span in receiver.spans] == [
        ("tools/call pay", "tool_error"), ("tools/call wipe", "denied"), ("resources/read", None),
        ("prompts/get hi", None), ("execute_tool TodoWrite", None),
    ]  # fmt: skip
    pay, wipe, *_ = receiver.spans
    assert (pay.trace_id.hex(), pay.parent_span_id.hex(), wipe.parent_span_id) == (TRACE, PARENT, b"")
    assert (pay.kind, wipe.status.code) == (Span.SPAN_KIND_SERVER, Status.STATUS_CODE_ERROR)
    assert pay.end_time_unix_nano - pay.start_time_unix_nano == round(host.records()[0]["latency_ms"] * 1e6)
    assert attributes_of(pay).items() >= {
        "mcp.method.name": "tools/call", "gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "pay",
        "gen_ai.agent.id": AGENT, "gen_ai.conversation.id": "s-1", "grantgate.call_id": paid.call_id,
    }.items()  # fmt: skip
    assert "ada" not in str(attributes_of(pay))


def test_arguments_go_out_only_when_asked_for_and_then_masked(host, receiver, export):
    gate = host.gate()
    gate.finish(gate.authorize("bank", "pay", {"pin": "4711", "to": "ada"}), "ok")
    export(OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true", OTEL_SERVICE_NAME="gates")
    assert attributes_of(receiver.spans[0])["gen_ai.tool.call.arguments"] == '{"pin":"[redacted]","to":"ada"}'
    assert receiver.resource["service.name"] == "gates"


def test_each_call_is_exported_once_across_outages_and_workers(host, receiver, export):
    with Gate(AGENT, environ=host.env) as gate:
        slow = gate.authorize("bank", "slow")
        gate.authorize("bank", "never_ends")
        for _ in range(600):
            gate.finish(gate.authorize("bank", "quick"), "ok")
        receiver.status = 400
        with pytest.raises(ExportFailed, match="OTEL_EXPORTER_OTLP_ENDPOINT"):
            export()
        receiver.status = 200
        assert (export(), export()) == (600, 0)
        gate.finish(slow, "ok")
        assert export() == 1
    assert (export(), export()) == (1, 0)
    assert [attributes_of(span)["grantgate.outcome"] for span in receiver.spans[-2:]] == ["ok", "unknown"]
    assert len({span.span_id for span in receiver.spans}) == len(receiver.spans) == 602
    # Losing the notes only sends the same spans again.
    for path in host.home.path.glob("spans.db*"):
        path.unlink()
    assert (lost_databases(host.home), export(), len({span.span_id for span in receiver.spans})) == ([], 602, 602)


def test_a_worker_exports_and_a_collector_that_hangs_holds_up_no_call_and_no_record(host, receiver):
    # The home's worker was started without the variables, and has to make way.
    host.gate("egret").authorize("bank", "earlier")
    eventually(lambda: host.home.is_locked("worker"))
    receiver.answering.clear()
    with Gate(AGENT, environ=host.env | receiver.env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "100"}) as gate:
        gate.finish(gate.authorize("bank", "first"), "ok")
        eventually(lambda: receiver.headers)
        gate.finish(gate.authorize("bank", "second"), "ok")
        with host.store() as store:
            eventually(lambda: [it["outcome"] for it in store.records(RecordQuery(agent=AGENT))] == ["ok", "ok"])
    assert receiver.spans == []
    receiver.answering.set()
    eventually(lambda: [span.name for span in receiver.spans] == ["tools/call first", "tools/call second"])


def test_which_variables_ask_for_spans():
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}
    assert all(map(wants_spans, [endpoint, {"OTEL_TRACES_EXPORTER": "console, OTLP"}]))
    assert not any(map(wants_spans, [{}, endpoint | {"OTEL_TRACES_EXPORTER": "none"}]))
    assert not wants_spans(endpoint | {"OTEL_SDK_DISABLED": "true"})
