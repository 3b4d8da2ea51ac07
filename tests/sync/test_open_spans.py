"""A call whose end is never reported, in a process that goes on."""

import time

from tests.sync.test_telemetry import export, receiver  # noqa: F401


def test_it_is_exported_after_an_hour_and_only_once(host, receiver, export, monkeypatch):  # noqa: F811
    gate = host.gate()
    ticket = gate.authorize("builtin", "TodoWrite", kind="builtin")
    assert export() == 0
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3601)
    assert export() == 1
    gate.finish(ticket, "ok")
    assert (export(), [span.name for span in receiver.spans]) == (0, ["execute_tool TodoWrite"])
