import json
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest

from daemon_runtime import Gate
from daemon_runtime.admin.retention import prune
from daemon_runtime.audit.chain import LINE, all_journal_ids, link
from daemon_runtime.audit.journal import Journal
from daemon_runtime.audit.shipper import ship
from daemon_runtime.audit.verify import verify
from daemon_runtime.base.exact_json import encode
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.calls import Call, Workspace
from daemon_runtime.store.protocol import RecordQuery
from tests.support.host import AGENT
from tests.support.peers import GRANTGATE
from tests.support.wire import call_message, eventually


def make_calls(host, count=4, sub=AGENT, **env):
    with Gate(sub, environ=host.env | env) as gate:
        for number in range(count):
            gate.finish(gate.authorize("bank", "echo", {"n": number}), "ok")


def settled_journal(host):
    with host.home.locked("worker"), host.store() as store:
        make_calls(host)
        ship(store)
    [path] = host.home.path.glob("journal/**/*.jsonl")
    return path


def problems(host):
    with host.store() as store:
        return [problem.problem for problem in verify(host.home, store).problems]


def test_audit_filters_by_agent_operator_and_time(host):
    make_calls(host, 1)
    middle = format_time(time.time())
    make_calls(host, 2, "egret", OPERATOR_ID="night")

    def agents(*options):
        return [record["agent_sub"] for record in host.json("audit", *options)]

    assert (
        agents()
        == agents("--since", "2h")
        == agents("--since", "2020-01-01")
        == agents("--local")
        == [AGENT, "egret", "egret"]
    )
    assert agents("--agent", AGENT) == agents("--until", middle) == [AGENT]
    assert agents("--operator", "night") == agents("--since", middle) == agents("--limit", "2") == ["egret", "egret"]
    assert agents("--until", "1 day") == []
    assert "such as 2h" in host.run("audit", "--since", "01/02/2027", status=2).stderr


def test_what_an_agent_wrote_stays_text_in_the_terminal(host):
    host.gate().authorize("bank", "\x1b[2J\n\u202egnp", {"a": "\x9b31m\u2066\u3164"})
    for output in (host.run("audit").stdout, host.run("audit", "--json").stdout):
        assert all(line.isprintable() and line.isascii() for line in output.split("\n"))
    assert host.json("audit")[0]["tool_name"] == "\x1b[2J\n\u202egnp"


def test_following_shows_a_call_when_it_is_decided_and_when_it_has_ended(host):
    make_calls(host, 1)
    gate = host.gate("egret")
    with subprocess.Popen([GRANTGATE, "audit", "--follow", "--json"], env=host.env, stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["agent_sub"] == AGENT
            for outcome in ("ok", "error"):
                ticket = gate.authorize("bank", "echo")
                assert json.loads(follower.stdout.readline())["call_id"] == ticket.call_id
                gate.finish(ticket, outcome)
                assert json.loads(follower.stdout.readline())["outcome"] == outcome
        finally:
            follower.terminate()


def test_records_reach_the_store_with_no_command_run(host):
    wire = host.proxy()
    wire.call("echo")
    with host.store() as store:
        eventually(lambda: [record["outcome"] for record in store.records(RecordQuery())] == ["ok"])
    wire.close()
    eventually(lambda: not host.home.is_locked("worker"))


def test_verify_passes_with_many_writers_at_work(host):
    wires = [host.proxy() for _ in range(6)]
    for round in range(5):
        for wire in wires:
            for number in range(40):
                wire.send(call_message(f"{round}-{number}", "echo"))
        assert problems(host) == []
    assert [wire.close() for wire in wires] == [0] * 6
    assert host.json("audit", "verify") == [{"ok": True, "journals": 6, "records": 1200, "problems": []}]


def rehashed(lines):
    previous, forged = b"", []
    for line in lines:
        previous = link(previous, line[84:-2])
        forged.append(LINE % (previous, line[84:-2]))
    return forged


def edited(lines):
    return [line.replace(b'"allowed"', b'"denied"') if at == 3 else line for at, line in enumerate(lines)]


TAMPERINGS = {
    "edited": edited,
    "last edited": lambda lines: [*lines[:-1], lines[-1].replace(b'"ok"', b'"error"')],
    "removed": lambda lines: lines[:3] + lines[5:],
    "first removed": lambda lines: lines[1:],
    "reordered": lambda lines: [*lines[:3], *lines[5:7], *lines[3:5], *lines[7:]],
    "cut short": lambda lines: lines[:-2],
    "emptied": lambda lines: [],
    "garbled": lambda lines: [*lines[:3], b"\xff\xfe\n", *lines[4:]],
    "edited and hashed anew": lambda lines: rehashed(edited(lines)),
}


def test_verify_finds_each_kind_of_tampering_with_a_journal(host):
    path = settled_journal(host)
    lines = path.read_bytes().splitlines(keepends=True)
    assert problems(host) == []
    for name, tamper in TAMPERINGS.items():
        path.write_bytes(b"".join(tamper(lines)))
        assert problems(host), name
    path.write_bytes(b"".join(edited(lines)))
    assert f"{path.stem}  4 " in host.run("audit", "verify", status=1).stdout
    path.unlink()
    assert "the journal was removed" in problems(host)
    for leftover in host.home.path.glob("shipping.db*"):
        leftover.unlink()
    assert "which is in no journal" in problems(host)[0]


@pytest.mark.parametrize(
    ("sql", "problem"),
    [
        ("UPDATE records SET snapshot = json_set(snapshot, '$.tool_name', 'x') WHERE rowid = 2", "differs"),
        (
            "UPDATE records SET snapshot = json_remove(json_set(snapshot, '$.outcome', 'unknown'), '$.latency_ms')"
            " WHERE rowid = 2",
            "differs",
        ),
        ("UPDATE records SET snapshot = json_set(snapshot, '$.chain_id', 'other') WHERE rowid = 2", "differs"),
        ("DELETE FROM records WHERE rowid = 2", "no longer holds"),
        (
            "INSERT INTO records SELECT 'x', '2020', agent_sub, operator, json_set(snapshot, '$.call_id', 'x')"
            " FROM records WHERE rowid = 2",
            "in no journal",
        ),
    ],
)
def test_verify_finds_tampering_with_the_store(host, sql, problem):
    settled_journal(host)
    with sqlite3.connect(host.home.path / "store.db") as connection:
        connection.execute(sql)
    [found] = problems(host)
    assert problem in found


def test_verify_follows_a_call_from_one_journal_into_the_next(host):
    with host.home.locked("worker"), host.store() as store:
        decision = {"observed_at": format_time(time.time()), "result": "allowed", "outcome": "unknown"}
        for ended, begun in (None, "a"), ("a", "b"), ("b", "c"):
            with closing(Journal(host.home)) as journal:
                if ended:
                    journal.append(encode({"call_id": ended, "outcome": "ok", "latency_ms": 1.5}))
                journal.append(encode({"call_id": begun, **decision}))
            ship(store)
    assert problems(host) == []
    with closing(sqlite3.connect(host.home.path / "store.db")) as connection, connection:
        connection.execute("UPDATE records SET snapshot = json_set(snapshot, '$.outcome', 'error') WHERE call_id = 'b'")
    assert problems(host) == ["the store's record of call b differs from the journal's"]


def test_verify_misses_no_end_that_a_live_writer_gave_to_an_earlier_journals_call(host):
    decision = {"call_id": "a", "observed_at": format_time(time.time()), "result": "allowed", "outcome": "unknown"}
    with host.home.locked("worker"), host.store() as store, closing(Journal(host.home)) as live:
        with closing(Journal(host.home)) as earlier:
            earlier.append(encode(decision))
        live.append(encode({"call_id": "a", "outcome": "ok", "latency_ms": 1.5}))
        ship(store)
        live.append(encode(decision | {"call_id": "unshipped"}))
        assert problems(host) == []
        undone = "json_remove(json_set(snapshot, '$.outcome', 'unknown'), '$.latency_ms')"
        with closing(sqlite3.connect(host.home.path / "store.db")) as connection, connection:
            connection.execute(f"UPDATE records SET snapshot = {undone}")
        assert problems(host) == ["the store's record of call a differs from the journal's"]


@pytest.mark.parametrize("outcome", ['error: "x"', "two\nlines", "\udc80", 'ok","result":"denied', None, OSError(), []])
def test_an_invalid_outcome_is_recorded_as_an_error(host, outcome, caplog):
    with host.store() as store:
        gate = host.gate()
        gate.finish(gate.authorize("bank", "echo"), outcome)
        ship(store)
        [record] = store.records(RecordQuery())
    assert (record["result"], record["outcome"], problems(host)) == ("allowed", "error", [])
    assert "pass one of ok, error" in caplog.text


def test_a_withdrawn_prompt_and_a_second_outcome_are_no_alterations(host):
    host.grant({"op": "tool:bank:wipe", "consent": "always"}, "tool:bank:echo")
    gate = host.gate()
    gate.withdraw(gate.begin(Call("bank", "wipe", {})))
    ticket = gate.authorize("bank", "echo")
    for outcome in ("unknown", "ok"):
        gate.finish(ticket, outcome)
        with host.store() as store:
            ship(store)
        assert problems(host) == []
    assert [record["outcome"] for record in host.records()] == ["cancelled", "ok"]
    with closing(sqlite3.connect(host.home.path / "store.db")) as connection, connection:
        connection.execute("UPDATE records SET snapshot = json_set(snapshot, '$.outcome', 'error')")
    assert len(problems(host)) == 2


def test_a_run_without_a_sandbox_says_so(host):
    make_calls(host, 1, GRANTGATE_SANDBOX="off")
    make_calls(host, 1)
    assert [record.get("sandbox") for record in host.records()] == ["off", None]


def test_a_built_in_is_recorded_with_its_folders(host):
    gate = host.gate()
    for cwd in ("/srv/work", "/srv/work/lib"):
        gate.begin(Call("builtin", "Glob", {}, kind="builtin", workspace=Workspace("/srv/work", "/home/a"), cwd=cwd))
    places = [(record["folder"], record.get("cwd")) for record in host.records()]
    assert places == [("/srv/work", None), ("/srv/work", "/srv/work/lib")]


def test_a_torn_last_line_is_no_fault(host):
    with settled_journal(host).open("ab") as file:
        file.write(b'{"hash":"12')
    assert (problems(host), len(host.records())) == ([], 4)


def test_a_journal_of_a_newer_format_is_not_misread(host):
    (host.home.folder("journal") / "next.jsonl").write_bytes(LINE % (b"0" * 64, b'{"format":2}'))
    assert "upgrade grantgate" in host.run("audit", "verify", status=2).stderr


def test_a_call_may_end_in_the_next_journal(host):
    gate = host.gate()
    ticket = gate.authorize("bank", "echo")
    # A writer that finds its journal removed puts it back, and begins the next.
    [path] = host.home.path.glob("journal/*.jsonl")
    path.unlink()
    eventually(path.exists)
    gate.finish(ticket, "ok")
    with host.store() as store:
        ship(store)
    assert [record["outcome"] for record in host.records()] == ["ok"]
    assert (problems(host), len(all_journal_ids(host.home))) == ([], 2)


def test_pruning_keeps_verify_true(host):
    make_calls(host, 2)
    running = host.gate()
    running.authorize("bank", "old")
    cutoff = format_time(time.time())
    running.authorize("bank", "new")
    assert host.json("audit", "prune")[0]["records"] == 0
    [pruned] = host.json("audit", "prune", "--older-than", cutoff)
    assert (pruned["records"], pruned["journals"]) == (3, 1)
    assert ([record["tool_name"] for record in host.records()], problems(host)) == (["new"], [])


def test_pruning_never_removes_a_record_that_is_not_shipped(host, monkeypatch):
    with host.store() as store:
        monkeypatch.setattr(store, "deliver", lambda records: {record["call_id"]: "refused" for record in records})
        with host.home.locked("worker"):
            make_calls(host, 1)
            ship(store)
            assert prune(store, format_time(time.time()), "ops").journals == 0
    assert len(host.json("audit", "--local")) == 1
