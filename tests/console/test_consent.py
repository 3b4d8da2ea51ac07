"""The broker, end to end: real proxies, answered at the terminal."""

import json
import sqlite3
from contextlib import closing

import pytest

from daemon_runtime.admin.prompts.answering import answer_prompt
from daemon_runtime.consent.broker import AlreadyAnswered, Broker
from daemon_runtime.policy.calls import Call
from tests.console.calls import ASKS, PAYMENT, Held, pending
from tests.support.host import AGENT
from tests.support.wire import denial_of, eventually, text_of


def decide(host, held, answer, **options):
    return host.run("consent", "decide", held.id, answer, **options)


def test_allow_runs_this_one_call_and_records_who_said_so(host, wire):
    held = Held(host, wire)
    assert denial_of(wire.call("echo")) is None
    assert wire.calls_run() == ["echo"]
    decide(host, held, "allow", OPERATOR_ID="lead")
    assert json.loads(text_of(wire.answer_to(held.request_id)))["params"]["arguments"] == PAYMENT
    record = host.records()[-1]
    assert (record["result"], record["consent"], record["consent_by"]) == ("allowed", "allow", "lead")
    assert record["consent_latency_ms"] > 0
    assert Held(host, wire).id != held.id
    assert wire.calls_run() == ["echo", "send"]


def test_deny_runs_nothing_and_the_first_answer_stands(host, wire):
    held = Held(host, wire)
    decide(host, held, "deny")
    assert "ops already answered deny" in decide(host, held, "allow", status=2).stderr
    assert held.denial() == "consent_denied"
    assert wire.calls_run() == []
    assert [(it["result"], it["consent"], it["consent_by"]) for it in host.records()] == [("denied", "deny", "ops")]


def test_allow_for_session_covers_one_operator_agent_tool_and_run_for_an_hour(host):
    host.grant(ASKS)
    host.grant(ASKS, sub="wren@example.org")
    run = {"GRANTGATE_RUN_ID": "run-1"}
    wire = host.proxy(**run)
    held = Held(host, wire)
    decide(host, held, "allow-session")
    assert held.denial() is None

    def asks(server="bank", tool="send", **other):
        return host.gate(**run | other).begin(Call(server, tool, PAYMENT | {"amount_sats": 4})).question is not None

    assert not asks()
    assert (host.records()[-1]["consent"], host.records()[-1]["consent_by"]) == ("session", "ops")
    assert asks("bar") and asks(tool="pay") and asks(sub="wren@example.org")
    assert asks(GRANTGATE_RUN_ID="run-2") and asks(OPERATOR_ID="lead")
    with closing(sqlite3.connect(host.home.path / "consent.db")) as database, database:
        database.execute("UPDATE prompt_allowances SET given_at = given_at - 3600")
    assert asks()


def test_deny_forever_stores_one_row_that_outlasts_the_run(host, wire):
    first, second = Held(host, wire), Held(host, wire)
    decide(host, first, "deny-forever")
    decide(host, second, "Deny_Forever")
    assert first.denial() == second.denial() == "consent_denied"
    [row] = host.json("acl", "list")
    assert (row["operator"], row["agent"], row["tool"], row["effect"]) == ("ops", AGENT, "bank:send", "deny")
    assert denial_of(host.proxy().call("send")) == "acl_deny"
    host.run("acl", "remove", row["id"])
    Held(host, wire)


@pytest.mark.parametrize("tool", ["*", "s?nd", "[s]end", "send ", "send\n", "a:b"])
def test_deny_forever_denies_exactly_the_tool_however_it_is_named(host, tool):
    host.grant(ASKS)
    gate = host.gate(OPERATOR_ID="o*")
    gate.begin(Call("bank", tool, {}))
    with closing(Broker.open(host.location)) as broker:
        answer_prompt(broker, host.location, broker.pending()[0], "deny_forever", "ops")
    assert gate.authorize("bank", tool).decision.code == "acl_deny"
    assert gate.begin(Call("bank", "send", {})).question
    assert host.gate().decider().policy.acl == []


def test_an_answer_that_loses_the_race_stores_no_row(host, wire):
    held = Held(host, wire)
    with closing(Broker.open(host.location)) as broker:
        broker.answer(held.id, "allow", "ops")
        with pytest.raises(AlreadyAnswered):
            answer_prompt(broker, host.location, held.prompt, "deny_forever", "lead")
    assert host.json("acl", "list") == []


def test_a_caller_without_a_subject_cannot_be_denied_forever(host):
    held = Held(host, host.proxy(sub=None), "ask", {})
    assert "only a named agent" in decide(host, held, "deny-forever", status=2).stderr
    assert host.json("acl", "list") == []
    assert pending(host) == [held.prompt]


def test_a_prompt_times_out_to_a_denial_that_says_so(host, wire):
    prompt = Held(host, wire).prompt
    assert prompt.expires_at - prompt.created_at == pytest.approx(120)
    hasty = host.proxy(GRANTGATE_CONSENT_TIMEOUT="0.2")
    answer = hasty.call("send")
    assert denial_of(answer) == "consent_timeout"
    assert "timed out after 0.2 s" in text_of(answer)
    assert hasty.calls_run() == []
    assert host.records()[-1]["consent"] == "timeout"
    assert pending(host) == [prompt]


def test_an_operator_has_at_most_sixteen_prompts_across_proxies(host, wire):
    other = host.proxy()
    for proxy in [wire, other] * 8:
        proxy.start_call("send")
    eventually(lambda: len(pending(host)) == 16)
    assert denial_of(other.call("send")) == "consent_too_many"
    Held(host, host.proxy(OPERATOR_ID="lead"))
    host.run("consent", "decide", pending(host)[0].consent_id, "deny")
    Held(host, other)
    assert wire.calls_run() == other.calls_run() == []


def test_an_approval_after_the_client_cancelled_runs_nothing(host, wire):
    held = Held(host, wire)
    wire.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": held.request_id}})
    wire.request("ping")
    assert "withdrawn" in decide(host, held, "allow", status=2).stderr
    wire.call("echo")
    assert wire.calls_run() == ["echo"]
    assert wire.skipped == []
    assert [host.records()[0][key] for key in ("result", "consent", "outcome")] == ["denied", "withdrawn", "cancelled"]


def test_two_operators_with_colliding_call_ids_each_get_their_own_answer(host, wire):
    ours, theirs = Held(host, wire), Held(host, host.proxy(OPERATOR_ID="lead"))
    assert ours.request_id == theirs.request_id
    assert [it["consent_id"] for it in host.json("consent", "list", "--operator", "lead")] == [theirs.id]
    decide(host, theirs, "allow", OPERATOR_ID="lead")
    assert theirs.denial() is None
    assert pending(host) == [ours.prompt]
    decide(host, ours, "deny")
    assert ours.denial() == "consent_denied"
    assert (wire.calls_run(), theirs.wire.calls_run()) == ([], ["send"])


def test_a_revocation_while_the_person_thinks_withdraws_the_prompt(host, wire):
    held = Held(host, wire)
    host.run("grant", "revoke", AGENT)
    assert held.denial() == "revoked"
    assert "withdrawn" in decide(host, held, "allow", status=2).stderr
    assert wire.calls_run() == []


@pytest.mark.parametrize("end", ["answer", "kill"])
def test_the_arguments_leave_the_disk_with_the_prompt(host, wire, end):
    def on_disk():
        return any(b"wrenfeather" in path.read_bytes() for path in host.home.path.glob("consent.db*"))

    held = Held(host, wire, "send", {"memo": "wrenfeather " * 5000})
    assert on_disk()
    if end == "kill":
        wire.process.kill()
        wire.process.wait()
    decide(host, held, "allow", status=2 if end == "kill" else 0)
    assert not on_disk()


def test_a_timeout_of_any_length_can_be_listed(host):
    host.grant(ASKS)
    held = Held(host, host.proxy(GRANTGATE_CONSENT_TIMEOUT="999999999w"))
    assert [prompt["consent_id"] for prompt in host.json("consent", "list")] == [held.id]


def test_a_call_that_cannot_be_shown_is_denied_and_recorded(host):
    host.grant(ASKS)
    arguments = {}
    for _ in range(600):
        arguments = {"a": arguments}
    gate = host.gate(GRANTGATE_CONSENT_TIMEOUT="0.1")
    assert "nested too deeply" in gate.authorize("bank", "send", arguments).reason
    assert "too long" in gate.authorize("bank", "s" * 5000).reason
    assert [record["result"] for record in host.records()] == ["denied", "denied"]
