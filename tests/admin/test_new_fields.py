"""Denies, roles and the other later fields, as `grant apply` takes and stores them."""

import time

import pytest

from daemon_runtime.admin.grants.declared import read_declared
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.grant import FORMAT_KEY
from tests.support.host import AGENT
from tests.support.wire import eventually


@pytest.mark.parametrize(
    ("lines", "line", "readings"),
    [
        (["match_sub: team-a/*"], 1, ["one agent with that very name", "a pattern", "in a role"]),
        (
            ["match_sub: a", "capabilities:", "- op: tool:s:pay", "  limits: [{calls: 1, per: 1M}]"],
            4,
            ["minute", "month"],
        ),
        (
            [
                "match_sub: a",
                "deny:",
                "- op: tool:s:pay",
                "  param_constraints:",
                "    allowed_to: [b]",
                "    optional: [to]",
            ],
            6,
            ["is denied", "let through"],
        ),
        (
            ["match_sub: a", "capabilities:", "- op: tool:s:pay", "  consent: {unless: {}}"],
            4,
            ["every call asks", "none does"],
        ),
        (["match_sub: a", "deny:", "- {op: tool:s:pay, after: []}"], 3, ["always", "never"]),
        (["match_sub: a", "subagents:", "  helper: [Read]"], 3, ["a tool or a role"]),
    ],
)
def test_an_ambiguous_grant_is_refused_with_its_line_and_its_readings(tmp_path, lines, line, readings):
    (path := tmp_path / "grant").write_text("\n".join(lines))
    with pytest.raises(InputError) as refusal:
        read_declared(path)
    assert f"grant:{line}: " in str(refusal.value)
    assert [reading for reading in readings if reading not in str(refusal.value)] == []


@pytest.mark.parametrize(
    ("item", "words"),
    [
        ({"role": "a", "roles": ["b"]}, "do not nest"),
        ({"role": "a", "status": "active"}, "a role takes"),
        ({"match_sub": "a", "deny": ["wipe"]}, "is not an op"),
        ({"match_sub": "a", "deny": [{"op": "tool:s:pay", "consent": "always"}]}, "no meaning in a deny"),
        (
            {
                "match_sub": "a",
                "capabilities": [{"op": "tool:*", "limits": [{"calls": 1, "per": "1h", "shared": True}]}],
            },
            "for a role",
        ),
        (
            {
                "match_sub": "a",
                "capabilities": [{"op": "tool:*", "param_constraints": {"json_schema": {"maxitems": 1}}}],
            },
            "`maxItems`",
        ),
        (
            {
                "match_sub": "a",
                "capabilities": [{"op": "tool:*", "param_constraints": {"json_schema": {"pattern": r"(a)\1"}}}],
            },
            "not valid",
        ),
        (
            {
                "match_sub": "a",
                "capabilities": [
                    {"op": "tool:*", "param_constraints": {"json_schema": {"$ref": "http://127.0.0.1:9/"}}}
                ],
            },
            "not valid",
        ),
    ],
)
def test_what_cannot_hold_is_refused(host, item, words):
    with pytest.raises(InputError, match=words):
        host.apply(item)


def test_all_of_an_agents_grants_carry_the_format_key_while_any_needs_it(host):
    def keyed():
        with host.store() as store:
            return [FORMAT_KEY in grant.snapshot for grant in store.entities("agent_grant")]

    host.grant("tool:*"), host.grant("tool:*", sub="other")
    assert keyed() == [False, False]
    host.grant("retrieve", match_iss="second", deny=["tool:bank:wipe"])
    assert keyed() == [True, False, True]
    host.grant("retrieve", match_iss="second")
    assert keyed() == [False, False, False]


def test_a_role_binds_the_next_call_and_its_loss_frees_nobody(host):
    host.apply({"role": "quiet", "deny": ["tool:bank:wipe"]}, {"match_sub": AGENT, "roles": ["quiet"]})
    gate = host.gate()
    assert [gate.authorize("bank", tool).decision.code for tool in ("echo", "wipe")] == ["permissive", "denied"]
    [applied] = host.apply({"role": "quiet", "capabilities": ["tool:bank:send"]})
    assert [gate.authorize("bank", tool).decision.code for tool in ("send", "echo")] == ["granted", "not_granted"]
    host.apply({"role": "quiet"})
    assert gate.authorize("bank", "echo").decision.code == "not_granted"
    with host.store() as store:
        store.delete(applied.stored.entity_id)
    assert gate.authorize("bank", "echo").decision.code == "missing_role"


def test_a_role_takes_the_payees_of_the_grant_that_names_it(host):
    host.apply(
        {"role": "payer", "capabilities": [{"op": "tool:bank:send", "param_constraints": {"to_allowlist": True}}]}
    )
    host.grant(roles=["payer"], recipients=["ann"])
    assert [host.gate().authorize("bank", "send", {"to": to}).allowed for to in ("ann", "bob")] == [True, False]


def test_an_entry_expires_under_a_running_gate(host):
    gate, ends = host.gate(), time.time() + 1
    host.grant("tool:bank:echo", {"op": "tool:bank:send", "expires_at": format_time(ends)})
    assert gate.authorize("bank", "send") or time.time() >= ends
    eventually(lambda: time.time() >= ends)
    assert [gate.authorize("bank", tool).allowed for tool in ("echo", "send")] == [True, False]


def test_a_trailing_newline_names_the_near_subject(host):
    host.grant("tool:bank:echo")
    for gate in (host.gate(AGENT + "\n"), host.gate(None, AGENT_SUB=AGENT + "\n"), host.gate(AGENT.upper())):
        ticket = gate.authorize("bank", "echo")
        assert ticket.decision.code == "near_subject" and f"`{AGENT}`" in ticket.reason


def test_an_error_in_a_decision_is_a_recorded_denial(host):
    (host.folder / "loop").symlink_to("loop")
    host.grant({"op": "tool:files:*", "param_constraints": {"paths_path": [str(host.folder)]}}, "tool:bank:*")
    assert not host.gate().authorize("files", "read", {"path": f"{host.folder}/loop/a"})
    gate = host.gate()
    gate.guard = lambda call: 1 / 0
    assert gate.authorize("bank", "echo").decision.code == "internal_error"
    assert [record["result"] for record in host.records()] == ["denied", "denied"]


def test_no_grant_left_after_finish_is_not_called_permissive(host):
    host.run("migrate", "finish")
    assert "every agent is denied" in host.run("grant", "list").stderr
