import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daemon_runtime.admin.migration.history import read_arguments
from daemon_runtime.admin.migration.status import fleet_status
from daemon_runtime.admin.migration.verdicts import UNDECIDED, Judge, decider_over
from daemon_runtime.base.exact_json import canonical
from daemon_runtime.base.redaction import CUT, summarize
from daemon_runtime.policy.calls import Call, ToolInfo
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.store.protocol import ACL, KEY, PIN
from tests.support.host import AGENT

LONG = "word " * 200


def send(**constraints):
    return {"op": "tool:bank:send", "param_constraints": constraints}


def verdicts(migrate):
    return [(it["verdict"], it["calls"]) for it in migrate.status()["breakages"]]


def test_status_leads_through_the_steps(migrate):
    def next_step():
        return migrate.status()["next_step"]

    assert migrate.allows("bank:send") and migrate.allows("bank:balance")
    assert next_step() == "learn"
    migrate.run("derive", migrate.define(["mcp__bank__send", "mcp__bank__wipe", "mcp__mail"]), "--apply")
    status = migrate.status()
    assert (status["calls"], status["would_deny"], status["unused"]) == (2, 1, ["tool:bank:wipe", "tool:mail:*"])
    assert next_step() == "review"
    migrate.run("learn", AGENT, "--apply")
    assert next_step() == "observe"
    assert migrate.allows("mail:read")
    assert (next_step(), migrate.status()["unused"]) == ("enforce", ["tool:bank:wipe"])
    migrate.run("enforce", AGENT)
    assert next_step() == "finish"
    migrate.run("finish")
    assert next_step() == "none"


def test_status_of_some_agents_shows_no_others(migrate, host):
    for sub in (AGENT, "wren", None):
        migrate.called("bank:send", sub=sub)
    host.grant("tool:a:b", sub="stork", enforcement="shadow")
    with host.store() as store:
        assert [it.agent_sub for it in fleet_status(store, "2020")] == [AGENT, "stork", "wren", None]
        assert [it.agent_sub for it in fleet_status(store, "2020", ["wren", "stork", "x"])] == ["stork", "wren"]
        assert fleet_status(store, "2020", []) == []


@pytest.mark.parametrize(
    ("entries", "arguments", "verdict"),
    [
        ([send(max_amount=5)], {"amount": 5, "memo": LONG}, None),
        ([send(max_amount=5)], {"amount": 6, "memo": LONG}, "deny"),
        ([send(allowed_memo=["a"])], {"memo": LONG}, "undecided"),
        ([send(allowed_memo=["a"])], {"memo": "[redacted]"}, "deny"),
        ([send(allowed_pin=["1"])], {"pin": "1"}, "undecided"),
        ([send(allowed_pin=["1"], max_amount=5)], {"pin": "1", "amount": 6}, "deny"),
        ([send(allowed_pin=["1"]), send(max_amount=5)], {"pin": "1", "amount": 5}, None),
        ([send(allowed_pin=["1"]), send(max_amount=5)], {"pin": "1", "amount": 6}, "undecided"),
        ([send(**{"allowed_payee.iban": ["x"]})], {"payee": {"iban": "x", "token": "t"}}, None),
        ([send(forbidden_password=True)], {"password": "x"}, "deny"),
        ([send(forbidden_zz=True)], {f"key{n}": n for n in range(99)} | {"zz": LONG}, "undecided"),
        ([send(**{"max_items[*].n": 5})], {"items": [{"n": 1}] * 99}, "undecided"),
    ],
)
def test_a_partly_hidden_call_is_decided_where_it_can_be(migrate, host, entries, arguments, verdict):
    host.grant(*entries, enforcement="shadow")
    migrate.called("bank:send", arguments)
    assert verdicts(migrate) == ([(verdict, 1)] if verdict else [])


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        (f"git commit -m '{LONG}'", "undecided"),
        ("gh pr create", None),
        (f"rm -rf {LONG}", "deny"),
        (f"rm a && git commit -m '{LONG}'", "deny"),
        (f"gh pr '{LONG}'", "undecided"),
        ("git status && curl example.org", "deny"),
        ("gh pr create --fill", "deny"),
    ],
)
def test_shell_commands(migrate, host, command, verdict):
    host.grant({"op": "builtin:Bash", "rules": ["git:*", "gh pr create"]}, enforcement="shadow")
    migrate.called("builtin:Bash", {"command": command})
    assert verdicts(migrate) == ([(verdict, 1)] if verdict else [])


def test_replay_judges_files_where_the_record_says_the_call_ran(migrate, host):
    host.grant("builtin:Read", enforcement="shadow")
    migrate.called("builtin:Read", {"file_path": "../a"}, folder="/srv/work", cwd="/srv/work/sub")
    migrate.called("builtin:Read", {"file_path": "../b"})
    migrate.called("builtin:Read", {"file_path": "../c"}, folder="/srv/work", outcome="refused")
    assert verdicts(migrate) == []
    migrate.called("builtin:Read", {"file_path": "../d"}, folder="/srv/work")
    assert verdicts(migrate) == [("deny", 1)]


VALUES = st.sampled_from([1, 9, "a", "b", LONG, ["a"] * 40, ["a"] * 39 + ["b"], {"n": 1}, {"n": 9, "secret": 1}])
TERMS = {"max_n": 5, "allowed_s": ["a", LONG], "allowed_token": ["a"], "forbidden_z": True, "max_s.n": 5}


@given(
    st.lists(st.sets(st.sampled_from(sorted(TERMS)), max_size=2), min_size=1, max_size=2),
    st.dictionaries(st.sampled_from(["n", "s", "token", "z", "other"]), VALUES),
    st.sampled_from([0, 40]),
)
def test_a_verdict_from_a_summary_is_the_gates_or_undecided(entries, arguments, padding):
    arguments = {f"k{n}": "padding" for n in range(padding)} | arguments
    capabilities = [send(**{key: TERMS[key] for key in keys}) for keys in entries]
    decider = decider_over([AgentGrant.from_entity({"capabilities": capabilities})], AGENT)
    encoded = canonical(arguments)
    record = {"args_summary": summarize(arguments, encoded).text, "args_digest": hashlib.sha256(encoded).hexdigest()}
    replayed = Judge(decider, Call("bank", "send", {})).decide(*read_arguments(record))
    assert replayed.code == UNDECIDED or replayed.allowed == decider.decide(Call("bank", "send", arguments)).allowed


def test_what_the_gate_saw_in_shadow_counts_until_the_grant_changes(migrate, host):
    host.grant(send(allowed_pin=["1"]), enforcement="shadow")
    assert migrate.allows("bank:send", {"pin": "1"}) and migrate.allows("bank:send", {"pin": "2"})
    assert verdicts(migrate) == [("deny", 1)]
    host.grant(send(allowed_pin=["2"]), enforcement="shadow")
    assert verdicts(migrate) == [("undecided", 2)]


def test_an_argument_that_the_tool_does_not_declare_shows_up_in_shadow(migrate, host):
    host.grant(send(max_amount=5), enforcement="shadow")
    definition = {"name": "send", "inputSchema": {"properties": {"sats": {}}}}
    assert host.gate().authorize("bank", "send", {"amount": 1}, definition=definition)
    assert "which this tool does not have" in migrate.status()["breakages"][0]["reason"]


def test_a_pin_stands_in_for_the_schema(migrate, host):
    definition = {"name": "send", "inputSchema": {"properties": {"sats": {}}}}
    digests = {"send": ToolInfo.from_definition(definition).digest}
    host.put(PIN, pin_id="p", mcp_server="bank", digests=digests, definitions=json.dumps({"send": definition}))
    migrate.called("bank:send", *[{"sats": 9, "amount": 1}] * 6)
    assert migrate.json("learn", AGENT)[0]["capabilities"] == [send(max_sats=9)]
    host.grant(send(max_amount=5), enforcement="shadow")
    assert verdicts(migrate) == [("deny", 6)]


@pytest.mark.parametrize(
    ("limit", "denied"),
    [({"calls": 2, "per": "1h"}, 2), ({"sum": "n", "max": 9, "per": "1d"}, 3), ({"calls": 3, "per": "run"}, 0)],
)
def test_limits_are_replayed_over_the_recorded_times(migrate, host, limit, denied):
    host.grant({"op": "tool:bank:send", "limits": [limit]}, enforcement="shadow")
    migrate.called("bank:send", *[{"n": 3}] * 3, ago=7200, run_id="first")
    migrate.called("bank:send", *[{"n": 3}] * 3, run_id="second")
    assert migrate.status()["would_deny"] == denied


def test_what_is_denied_in_every_mode_does_not_count_as_breaking(migrate, host):
    host.grant({"op": "tool:bank:send", "consent": "always"}, enforcement="shadow")
    host.put(ACL, rule_id="r", operator="*", agent="*", tool="bank:wipe", effect="deny")
    migrate.called("bank:wipe")
    migrate.called("bank:pay", result="denied")
    migrate.called("bank:send")
    status = migrate.status()
    assert (status["calls"], status["denied"], status["would_deny"], status["would_ask"]) == (3, 1, 0, 1)


def test_a_suspended_agent_is_judged_by_its_capabilities(migrate, host):
    host.grant("tool:bank:send", enforcement="shadow", status="suspended")
    migrate.called("bank:send")
    migrate.called("bank:wipe")
    assert [it["op"] for it in migrate.status()["breakages"]] == ["tool:bank:wipe"]


def test_a_grant_that_names_only_a_key_counts_for_the_keys_subject(migrate, host):
    host.put(KEY, statement_id="s", agent_sub=AGENT, thumbprint="abc")
    host.grant("tool:bank:send", sub=None, match_thumbprint="abc")
    migrate.called("bank:send")
    migrate.called("bank:wipe", thumbprint="abc")
    assert [(it["agent_sub"], it["mode"], it["would_deny"]) for it in migrate.json("status")] == [
        (AGENT, "enforced", 1)
    ]
    before = migrate.grants()
    migrate.run("shadow", "--all")
    assert migrate.grants() == before


LEAK = {"deny": [{"op": "tool:mail:send", "after": ["untrusted"]}], "enforcement": "shadow"}


def test_marks_gather_for_each_run_in_the_order_of_its_calls(migrate, host):
    host.grant({"op": "tool:mail:read", "marks": ["untrusted"]}, "tool:mail:send", **LEAK)
    for run, tools in {"a": "send read send send", "b": "send", "c": "read send"}.items():
        for tool in tools.split():
            migrate.called(f"mail:{tool}", run_id=run, outcome="refused" if (run, tool) == ("c", "read") else "ok")
    (breakage,) = migrate.status()["breakages"]
    assert breakage["calls"] == 3
    assert "after mail:read marked this run `untrusted`" in breakage["reason"]


def test_a_sub_agents_call_is_held_to_its_own_entries(migrate, host):
    subagents = {"clerk": ["tool:bank:find", send(allowed_memo=["a"])], "lead": ["tool:bank:*"]}
    host.grant("tool:bank:*", subagents=subagents, enforcement="shadow")
    for subagent in (None, "lead", "lead/clerk"):
        migrate.called("bank:wipe", {"memo": LONG}, subagent=subagent)
        migrate.called("bank:find", subagent=subagent)
    migrate.called("bank:send", {"memo": LONG}, {"memo": LONG}, subagent="clerk")
    assert verdicts(migrate) == [("undecided", 2), ("deny", 1)]


def test_a_runs_only_marks_it_asks_and_keeps_its_own_budget(migrate, host):
    host.grant("tool:mail:*", **LEAK)
    read = {"op": "tool:mail:read", "marks": ["untrusted"], "consent": "always", "limits": [{"calls": 1, "per": "1h"}]}
    only = json.dumps({"capabilities": [read, "tool:mail:send"]})
    for run, shown in (("a", only), ("b", only), ("c", only[:20] + CUT)):
        migrate.called("mail:read", run_id=run, only=shown, marks=["untrusted"])
        migrate.called("mail:send", run_id=run, only=shown)
    assert (verdicts(migrate), migrate.status()["would_ask"]) == ([("deny", 3)], 2)


def test_enforcing_all_skips_and_names_agents_without_calls(migrate, host):
    for sub in (AGENT, "wren", "jay"):
        host.grant("tool:bank:send", sub=sub, enforcement="shadow")
    migrate.called("bank:send")
    migrate.called("bank:send", sub="jay", result="denied")
    shown = migrate.run("enforce", "--all").stdout
    assert "wren: skipped" in shown and "jay: skipped" in shown
    assert [it["mode"] for it in migrate.json("status")] == ["enforced", "shadow", "shadow"]
    assert [it["agent_sub"] for it in migrate.json("enforce", "--all", "--force")] == ["jay", "wren"]
    migrate.run("enforce", "wren")
    assert migrate.status("wren")["mode"] == "enforced"
