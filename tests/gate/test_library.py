"""`GrantChecker` and `Gate`, as a user's own code calls them."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from daemon_runtime import (
    AgentGrant,
    GrantChecker,
    GrantgateError,
    check_param_constraints,
    restore_grant,
    revoke_grant,
    suspend_grant,
)
from daemon_runtime.audit.verify import verify
from daemon_runtime.base.timestamps import format_time
from tests.support.host import AGENT, OPERATOR
from tests.support.wire import eventually

CAP = {"max_amount_sats": 100}
CAPPED = {"op": "tool:bank:send", "param_constraints": CAP}


def test_a_grant_tells_its_tools():
    grant = AgentGrant.from_entity(
        {"entity_id": "g", "snapshot": {"match_sub": AGENT, "capabilities": [CAPPED, "tool:git:*"]}}
    )
    assert grant.tool_grants == {"bank:send": CAP, "git:*": {}}
    assert [grant.tool_constraints(*it) for it in [("bank", "send"), ("git", "log"), ("bank", "x")]] == [CAP, {}, None]


def test_the_checker_follows_the_store(host):
    checker = host.checker()
    assert (checker.is_active(), checker.check_tool("bank", "send")) == (True, (True, None))
    host.grant(
        "retrieve",
        CAPPED,
        "tool:bank:echo",
        {"op": "tool:bank:close", "consent": "always"},
        {"op": "tool:bank:spend", "limits": [{"calls": 1, "per": "1h"}]},
        {"op": "tool:bank:pay", "param_constraints": {"to_allowlist": True}},
        recipients=["alice"],
    )
    assert {tool: checker.check_tool("bank", tool) for tool in ("send", "echo", "pay", "close", "spend", "wipe")} == {
        "send": (True, CAP),
        "echo": (True, {}),
        "pay": (True, {"to_allowlist": ["alice"]}),
        **dict.fromkeys(["close", "spend", "wipe"], (False, None)),
    }
    assert [checker.check_capability(op) for op in ("retrieve", "store", "tool:bank:echo")] == [True, False, True]
    host.run("grant", "suspend", AGENT)
    assert (checker.is_active(), checker.is_suspended(), checker.is_revoked()) == (False, True, False)
    assert not checker.check_capability("retrieve")
    host.run("grant", "revoke", AGENT)
    assert (checker.is_suspended(), checker.is_revoked(), checker.check_tool("bank", "echo")) == (
        False,
        True,
        (False, None),
    )
    assert host.records() == []


def test_the_checker_takes_a_store(host, monkeypatch, tmp_path):
    host.grant(CAPPED)
    monkeypatch.setenv("GRANTGATE_HOME", str(tmp_path / "elsewhere"))
    with host.store() as store:
        assert GrantChecker(AGENT, store=store).load().check_tool("bank", "wipe") == (False, None)


def test_losing_the_last_tool_or_the_grant_frees_nobody(host):
    host.grant(CAPPED)
    grant_id = host.grant("retrieve")
    assert host.gate().authorize("bank", "wipe").decision.code == "not_granted"
    with host.store() as store:
        store.delete(grant_id)
    assert host.gate().authorize("bank", "wipe").decision.code == "not_granted"
    assert host.gate(None).authorize("bank", "wipe").decision.code == "no_identity"
    host.grant(enforcement="permissive")
    assert host.gate().authorize("bank", "wipe").allowed


def test_one_unreadable_grant_affects_only_its_subject(host):
    host.grant("tool:*")
    host.put("agent_grant", match_sub="egret", capabilities={"not": "a list"})
    assert host.gate().authorize("bank", "echo").allowed
    assert host.gate("egret").authorize("bank", "echo").decision.code == "unreadable"


def test_a_grant_expires_under_a_running_gate(host):
    gate = host.gate()
    expires_at = time.time() + 1.5
    host.grant("tool:*", expires_at=format_time(expires_at))
    assert gate.authorize("bank", "echo").allowed or time.time() >= expires_at
    eventually(lambda: time.time() >= expires_at)
    assert gate.authorize("bank", "echo").decision.code == "expired"


def test_both_names_of_the_identity_are_read_and_must_agree(host):
    grant_id = host.grant("tool:*")
    assert host.gate(None, ATELES_AGENT_SUB=AGENT, ATELES_AGENT_GRANT_ID=grant_id).authorize("bank", "echo").allowed
    assert "disagree" in host.gate(None, AGENT_SUB=AGENT, ATELES_AGENT_SUB="egret").authorize("bank", "echo").reason
    assert "disagree" in host.gate(GRANT_ID=grant_id, ATELES_AGENT_GRANT_ID="x").authorize("bank", "echo").reason
    assert host.gate("egret", GRANT_ID=grant_id).authorize("bank", "echo").decision.code == "wrong_grant"


def test_the_record_of_a_call(host):
    grant_id = host.grant({"op": "tool:bank:send", "param_constraints": CAP})
    gate = host.gate(GRANTGATE_RUN_ID="run-1")
    before = format_time(time.time())
    ticket = gate.authorize("bank", "send", {"to": "é", "amount_sats": 5, "api_key": "k"})
    assert host.records()[0]["outcome"] == "unknown"
    gate.finish(ticket, "ok")
    [record] = host.records()
    assert before <= record["observed_at"] <= format_time(time.time())
    assert record["latency_ms"] > 0
    assert (
        record.items()
        >= {
            "call_id": ticket.call_id,
            "agent_sub": AGENT,
            "grant_id": grant_id,
            "operator": OPERATOR,
            "run_id": "run-1",
            "mcp_server": "bank",
            "tool_name": "send",
            "result": "allowed",
            "decision": "granted",
            "outcome": "ok",
            "args_summary": '{"amount_sats":5,"api_key":"[redacted]","to":"é"}',
            "chain_seq": 1,
        }.items()
    )


def test_what_is_run_is_what_was_checked(host):
    host.grant(CAPPED)
    arguments = {"amount_sats": 5}
    ticket = host.gate().authorize("bank", "send", arguments)
    arguments["amount_sats"] = 10**9
    assert ticket.call.arguments == {"amount_sats": 5}
    for unfit in (object(), "\ud83d"):
        assert host.gate().authorize("bank", "send", {"amount_sats": 1, "x": unfit}).decision.code == "malformed"


def test_no_record_no_call(host):
    host.grant("tool:*")
    blocker = host.home.path / "journal"
    blocker.write_text("")
    gate = host.gate()
    ticket = gate.authorize("bank", "echo")
    assert (bool(ticket), ticket.decision.code) == (False, "no_record")
    blocker.unlink()
    assert gate.authorize("bank", "echo")


def test_threads_share_a_gate(host):
    host.grant(CAPPED)
    gate = host.gate()
    with ThreadPoolExecutor(8) as pool:
        tickets = list(pool.map(lambda amount: gate.authorize("bank", "send", {"amount": amount}), range(400)))
    assert [ticket.allowed for ticket in tickets] == [amount <= 100 for amount in range(400)]
    assert len(host.records()) == 400
    assert verify(host.home, None).problems == []


def test_a_forked_child_keeps_a_chain_of_its_own(host):
    host.grant("tool:*")
    program = """if True:
        import os, daemon_runtime
        gate = daemon_runtime.Gate()
        assert gate.authorize("bank", "before")
        child = os.fork()
        assert gate.authorize("bank", "after")
        os.wait() if child else os._exit(0)
    """
    subprocess.run([sys.executable, "-c", program], env=os.environ | host.env | {"AGENT_SUB": AGENT}, check=True)
    assert sorted(record["tool_name"] for record in host.records()) == ["after", "after", "before"]
    assert verify(host.home, None).problems == []


def test_the_checker_weighs_two_entries_as_the_gate_does(host):
    tiers = [
        {"op": "tool:bank:send", "param_constraints": {"allowed_to": [to], "max_amount": most}}
        for to, most in (("a", 5), ("b", 50))
    ]
    host.grant(*tiers)
    gate, (allowed, constraints) = host.gate(), host.checker().check_tool("bank", "send")
    calls = [{"to": to, "amount": amount} for to in "abc" for amount in (5, 50)]
    verdicts = [gate.authorize("bank", "send", arguments).allowed for arguments in calls]
    assert verdicts == [True, False, True, True, False, False]
    assert [allowed and check_param_constraints(constraints, arguments)[0] for arguments in calls] == verdicts


def test_the_names_that_ateles_programs_use(host):
    grant_id = host.grant("retrieve", CAPPED)
    checker = host.checker()
    [grant] = checker.grants
    assert (grant.entity_id, grant.aauth_sub, grant.is_active) == (grant_id, AGENT, True)
    assert (grant.has_capability("retrieve"), grant.has_capability("store")) == (True, False)
    with host.store() as store:
        assert suspend_grant(grant_id, "incident", store=store) and checker.grants[0].is_suspended
        assert restore_grant(grant_id, store=store) and checker.grants[0].is_active
        assert revoke_grant(grant_id, store=store) and checker.grants[0].is_revoked
        with pytest.raises(GrantgateError, match="that is final"):
            restore_grant(grant_id, store=store)


@pytest.mark.parametrize("subject", ["pay\n", "pay\u200b", " ", "p" * 600], ids=ascii)
def test_what_cannot_be_a_subject_is_denied_and_recorded(host, subject):
    assert host.gate(subject).authorize("bank", "echo").decision.code == "bad_identity"
    assert [record["result"] for record in host.records()] == ["denied"]
