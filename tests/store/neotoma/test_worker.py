"""Real proxies, commands and workers, with the fake on loopback."""

import contextlib
import json
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

from daemon_runtime.audit.shipper import ship
from daemon_runtime.store.protocol import GRANT, RECORD
from daemon_runtime.sync import worker
from tests.store.neotoma.fake import TOKEN, down, error
from tests.store.neotoma.test_grants import RETRIEVE, existing
from tests.support.wire import denial_of, eventually


@pytest.fixture
def patient_gate(monkeypatch):
    """A gate's clock runs twenty times as slowly, so that the worker ends its first wait, however busy the machine."""
    slow = SimpleNamespace(**vars(time) | {"monotonic": lambda: time.monotonic() / 20})
    monkeypatch.setattr("daemon_runtime.gate.live_policy.time", slow)


def worker_of(host):
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "grantgate-worker" in process.cmdline() and process.environ()["GRANTGATE_HOME"] == str(host.home.path):
                return process
    return None


def test_a_proxy_starts_a_worker_obeys_a_revocation_and_ships_its_records(host, served):
    host.stop_forking()
    grant_id = existing(served, "tool:bank:echo")
    proxy = host.proxy()
    # On a busy machine the worker may start more slowly than a first decision waits.
    eventually(lambda: denial_of(proxy.call("echo")) is None)
    assert denial_of(proxy.call("wipe")) == "not_granted"
    for child in psutil.Process(proxy.process.pid).children(recursive=True):
        assert TOKEN not in str([child.environ(), child.cmdline()])
    assert worker_of(host)
    served.fault = lambda request: request.url.path == "/events/stream" and error(500, "FAULT", f"for {TOKEN}")
    served.cut_streams()
    served.edit(grant_id, status="revoked")
    eventually(lambda: denial_of(proxy.call("echo")) == "revoked")
    eventually(lambda: "revoked" in {record["decision"] for record in served.snapshots(RECORD)})
    eventually(lambda: "for ***" in (host.home.path / "worker.log").read_text())
    assert not any(TOKEN.encode() in path.read_bytes() for path in host.home.path.rglob("*") if path.is_file())
    assert len(served.subscriptions) == 1


def test_a_revocation_arrives_by_the_stream_alone_also_after_it_was_cut(host, served, monkeypatch):
    grant_id = host.grant("tool:bank:echo")
    monkeypatch.setattr(worker, "POLL_SECONDS", 1000)
    with host.home.locked("worker"):
        gate = host.gate()
        (thread := threading.Thread(target=worker.Worker(host.location).run, daemon=True)).start()
        for status, code in (("suspended", "suspended"), ("active", "granted"), ("revoked", "revoked")):
            eventually(lambda: served.sent("/events/stream"))
            served.edit(grant_id, status=status)
            eventually(lambda code=code: gate.authorize("bank", "echo").decision.code == code)
            if status == "suspended":
                served.cut_streams()
        host.close()
    thread.join(60)


def test_a_stale_copy_is_refreshed_before_the_first_decision(host, served, patient_gate):
    served.edit(host.grant("tool:bank:echo"), status="revoked")
    assert host.gate().authorize("bank", "echo").decision.code == "revoked"


def test_a_store_that_hangs_holds_up_no_new_gate(host, served, patient_gate):
    host.grant("tool:bank:echo")
    released = threading.Event()
    served.fault = lambda request: released.wait() and None
    try:
        assert host.gate().authorize("bank", "echo").allowed
        assert "cannot reach" not in (host.home.path / "worker.log").read_text()
    finally:
        released.set()


def test_the_worker_stays_for_what_a_short_process_left_in_an_outage(host, served, monkeypatch):
    host.grant("tool:bank:echo")
    served.fault = down
    with host.home.locked("worker"):
        with host.gate() as gate:
            gate.authorize("bank", "echo")
        thread = threading.Thread(target=worker.Worker(host.location).run, daemon=True)
        # An idle worker would have left by then.
        a_minute_on = SimpleNamespace(**vars(time) | {"monotonic": lambda: time.monotonic() + 60})
        monkeypatch.setattr(worker, "time", a_minute_on)
        thread.start()
        eventually(lambda: len(served.sent(f"/schemas/{RECORD}")) > 4)
        served.fault = None
        eventually(lambda: served.snapshots(RECORD))
        a_minute_on.monotonic = lambda: time.monotonic() + 120
        thread.join(60)
    assert (thread.is_alive(), len(served.snapshots(RECORD))) == (False, 1)


def test_a_record_written_as_the_worker_leaves_is_shipped(host, monkeypatch):
    """The gate comes and goes after the last round of shipping, and finds the worker's lock still held."""
    host.grant("tool:bank:echo")
    visits = []

    def ship_then_visit(store):
        shipped = ship(store)
        if not visits:
            with host.gate() as gate:
                visits.append(gate.authorize("bank", "echo").call_id)
        return shipped

    monkeypatch.setattr(worker, "ship", ship_then_visit)
    with host.home.locked("worker"):
        worker.Worker(host.location).run()
    with host.store() as store:
        assert [entity.entity_id for entity in store.entities(RECORD)] == visits != []


def test_a_worker_with_an_old_token_gives_way(host, served):
    grant_id = host.grant("tool:bank:echo")
    old = host.proxy()
    assert denial_of(old.call("echo")) is None
    served.token = "the-token-after-rotation"
    new = host.proxy(NEOTOMA_BEARER_TOKEN=served.token)
    old.close()
    served.edit(grant_id, status="revoked")
    eventually(lambda: denial_of(new.call("echo")) == "revoked")


def test_a_store_that_cannot_be_opened_is_named_in_the_denial(host, served, patient_gate):
    host.env["NEOTOMA_BEARER_TOKEN"] = "naïve"
    assert "copy it again" in host.gate().authorize("bank", "echo").reason


def test_sync_ships_reports_and_retries(host, served):
    host.grant("tool:bank:echo")
    with host.home.locked("worker"), host.gate() as gate:
        for tool in ("echo", "wipe"):
            gate.authorize("bank", tool)
        gate.close()
    served.fault = lambda request: error(401, "AUTH_INVALID")
    assert "2 records are safe" in host.run("sync", status=2).stderr
    served.fault, served.refuses = None, lambda fields: fields.get("tool_name") == "wipe"
    assert "sync --retry" in host.run("sync", status=1).stderr
    served.refuses = lambda fields: False
    assert "1 records were set aside" in host.run("doctor", status=1).stdout
    assert host.json("sync", "--retry")[0].items() >= {"shipped": 1, "waiting": 0, "set_aside": []}.items()
    assert len(host.json("audit", GRANTGATE_HOME=str(host.folder / "another"))) == 2


def test_schema_commands(host, served):
    existing(served, RETRIEVE, {"op": "tool:bank:echo"})
    untouched = json.dumps([served.active, served.snapshots(GRANT)])
    assert "schema register" in host.run("schema", "check", status=1).stderr
    assert {row["state"] for row in host.json("schema", "register", "--dry-run")} == {"would add"}
    assert [row["action"] for row in host.json("schema", "repair", "--dry-run")] == ["would repair"]
    assert "dispatched agent" in host.run("schema", "repair", status=2, GRANTGATE_DISPATCHED="1").stderr
    assert json.dumps([served.active, served.snapshots(GRANT)]) == untouched
    host.run("schema", "register")
    assert {row["state"] for row in host.json("schema", "check")} == {"ok"}
    assert "schema repair" in host.run("doctor", status=1).stdout
    assert "repaired" in host.run("schema", "repair").stdout
    host.run("doctor")


@pytest.mark.parametrize("command", ["sync", "schema check"])
def test_the_embedded_store_has_nothing_to_do(host, command):
    assert host.run(*command.split()).stdout
