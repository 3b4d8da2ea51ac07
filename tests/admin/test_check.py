import json
import shutil

import pytest

from daemon_runtime.admin import pins
from daemon_runtime.admin.acl import put_row
from daemon_runtime.admin.explain import Caller, Case, Explainer, parse_call, read_cases
from daemon_runtime.base.errors import InputError
from tests.support.configs import offering, tool, write_config
from tests.support.host import AGENT
from tests.support.keys import Operator

CAPABILITIES = [
    {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 100}},
    {"op": "tool:bank:balance", "consent": "mutating"},
    {"op": "tool:bank:tip", "limits": [{"calls": 1, "per": "1h"}]},
    {"op": "builtin:Bash", "rules": ["git status:*"]},
    "builtin:Read",
    "resource:bank:bank://public/*",
    "prompt:bank:greet",
    "tool:prompt:list",
]
TOOLS = [tool("send", {"sats": {}}), tool("balance", annotations={"readOnlyHint": True})]


@pytest.fixture
def granted(host):
    host.grant(*CAPABILITIES)
    return host


def explain(host, target, arguments=None, caller=None):
    return Explainer(host.env).explain(caller or Caller(AGENT), [parse_call(target, arguments or {})])[0]


def test_the_exit_status_is_the_verdict_and_nothing_changes(granted):
    assert granted.run("check", AGENT, "bank:send", '{"amount_sats": 100}').stdout.startswith("allow: granted by")
    over = granted.json("check", AGENT, "bank:send", '{"amount_sats": 100.000000000000000001}', status=1)
    assert over[0]["decision"] == "constraint"
    assert granted.run("check", AGENT, "bank:balance", status=3).stdout.startswith("ask")
    granted.run("check", AGENT, "bank:tip"), granted.run("check", AGENT, "bank:tip")
    assert granted.records() == []
    assert granted.gate().authorize("bank", "tip").allowed
    assert explain(granted, "bank:tip").decision.code == "limit"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([AGENT, "send"], "names no call"),
        ([AGENT, "bank:send", "[1]"], "not a JSON object"),
        ([AGENT], "a subject and then SERVER:TOOL"),
        ([" ", "bank:send"], "a subject has 1 to 512"),
        ([AGENT, "bank:send", "--grant-id", "\udcff"], "is not UTF-8 text"),
    ],
)
def test_bad_arguments_are_errors(host, arguments, words):
    assert words in host.run("check", *arguments, status=2).stderr


def test_a_policy_that_cannot_be_read_is_an_error_and_not_a_denial(granted):
    (granted.home.path / "follows").write_text("https://store.example.org\n")
    assert "never read its policy" in granted.run("check", AGENT, "bank:send", status=2).stderr


@pytest.mark.parametrize(
    ("target", "arguments", "code"),
    [
        ("tool:bank:send", {"amount_sats": 1}, "granted"),
        ("resource:bank:bank://public/rates", {}, "granted"),
        ("resource:bank:bank://private/keys", {}, "not_granted"),
        ("prompt:bank:greet", {}, "granted"),
        ("prompt:bank:internal", {}, "not_granted"),
        ("prompt:list", {}, "granted"),
        ("builtin:Read", {"file_path": "notes"}, "granted"),
        ("builtin:Read", {"file_path": "/srv/notes"}, "out_of_reach"),
        ("builtin:Read", {"file_path": "/proc/self/environ"}, "protected"),
        ("builtin:Write", {}, "not_granted"),
        ("builtin:Bash", {"command": "git status && rm -r x"}, "constraint"),
    ],
)
def test_every_kind_of_call_is_explained(granted, target, arguments, code):
    assert explain(granted, target, arguments).decision.code == code


def test_each_term_is_traced_to_its_entry_or_role(host):
    wildcard = {"op": "tool:bank:*", "consent": "always", "limits": [{"calls": 9, "per": "1h"}]}
    host.apply({"role": "teller", "capabilities": [wildcard]})
    grant_id = host.grant({"op": "tool:bank:send", "param_constraints": {"max_amount": 5}}, roles=["teller"])
    [found] = host.json("check", AGENT, "bank:send", '{"amount": 5}', status=3)
    assert found["terms"] == [
        f"permitted, by `tool:bank:send` in the grant {grant_id}",
        f"`max_amount`, by `tool:bank:send` in the grant {grant_id}",
        "consent: always, by `tool:bank:*` in the role teller",
        "the limit of 9 calls per 1h, by `tool:bank:*` in the role teller",
    ]


def test_an_unknown_subject_gets_a_warning(granted):
    done = granted.run("check", "herno@example.org", "bank:send")
    assert f"has no grant (did you mean `{AGENT}`?)" in done.stderr
    assert explain(granted, "bank:send").warning is None


def test_the_tools_schema_comes_from_its_server_or_its_pin(granted):
    decoy = {"amount_sats": 1, "sats": 9_000_000}
    unknown = explain(granted, "bank:send", decoy)
    assert (unknown.verdict, "--mcp-config" in unknown.notes[0]) == ("allow", True)
    config = write_config(granted, bank=offering(granted, TOOLS), unrelated=["no-such-program"])
    granted.run("check", AGENT, "bank:send", json.dumps(decoy), "--mcp-config", config, status=1)
    with granted.store() as store:
        pins.store_pins(store, [pins.review("bank", TOOLS, None)], "ops")
    codes = [explain(granted, f"bank:{name}", decoy).decision.code for name in ("send", "balance", "tip")]
    assert codes == ["constraint", "granted", "tool_changed"]


def test_an_operator_checks_a_keyed_subject_without_its_key_file(host):
    with Operator() as operator:
        thumbprint = operator.mint(host)
        host.grant("tool:bank:send", sub=None, match_thumbprint=thumbprint)
        shutil.rmtree(host.home.path / "keys")
        assert f"assumes that the agent proves its key {thumbprint}" in host.run("check", AGENT, "bank:send").stderr
        assert explain(host, "bank:wipe").decision.code == "not_granted"
        operator.revoke(host)
    assert explain(host, "bank:send").decision.code == "key_revoked"


CASES = f"""\
agent: {AGENT}
calls:
  - {{call: "bank:send", arguments: {{amount_sats: 100}}, expect: allow}}
  - name: the cap holds
    call: bank:send
    arguments: {{amount_sats: 101}}
    expect: Deny
    decision: constraint
  - {{call: "bank:balance", expect: ask}}
  - {{call: "bank:tip", operator: wren, expect: deny, decision: acl_deny}}
  - {{call: "bank:tip", expect: allow}}
  - {{call: "bank:tip", agent: newcomer, expect: allow, decision: permissive}}
"""


def test_a_file_of_calls_passes_and_then_catches_a_wider_grant(granted):
    with granted.store() as store:
        put_row(store, "wren", AGENT, "bank:tip", "deny", "ops")
    (granted.folder / "calls.yaml").write_bytes(b"\xef\xbb\xbf" + CASES.replace("\n", "\r\n").encode())
    assert granted.run("check", "calls.yaml").stdout == "6 passed, 0 failed\n"
    granted.grant("tool:bank:send", *CAPABILITIES[1:])
    assert granted.run("check", "calls.yaml", status=1).stdout.splitlines() == [
        "calls.yaml:4: the cap holds: expected deny (constraint), got allow (granted): granted by tool:bank:send",
        "5 passed, 1 failed",
    ]
    results = granted.json("check", "-", input=CASES, status=1)
    assert [it["passed"] for it in results] == [True, False, True, True, True, True]


def test_a_case_cannot_pass_for_the_wrong_reason(granted):
    cases = [
        {"agent": "herno@example.org", "call": "bank:send", "expect": "allow"},
        {"agent": AGENT, "call": "bank:sned", "expect": "deny", "decision": "constraint"},
        {"agent": AGENT, "call": "bank:tip", "grant_id": "ent_other", "expect": "allow"},
    ]
    results = granted.json("check", "-", input=json.dumps(cases), status=1)
    for result, words in zip(results, ["did you mean", "not_granted", "wrong_grant"], strict=True):
        assert words in result["failure"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no call"),
        ("agent: a\ncalls: []", "holds no call"),
        ("- 7", ":1: a case must be an object"),
        ("- agent: a\n  call: s:t\n  expcet: deny", r":3: unknown key `expcet` \(did you mean `expect`"),
        ("- agent: a\n  call: s:t", ":1: the case has no `expect`"),
        ("- call: s:t\n  expect: deny", "has no `agent`"),
        ("- agent: a\n  call: s:t\n  expect: maybe", ":3: `expect` cannot be"),
        ("- agent: a\n  call: s:t\n  expect: true", ":3: `expect` must be text"),
        ("- agent: a\n  call: t\n  expect: deny", ":2: `t` names no call"),
        ("- agent: a\n  call: s:t\n  expect: deny\n  arguments:", ":4: `arguments` must be an object"),
        ("agent: a\nexpect: deny\ncalls: []", ":2: unknown key `expect`"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    (file := tmp_path / "calls.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_cases(file)


def test_a_file_of_many_agents_is_decided_as_each_call_alone_is(host):
    agents = [f"Team{number % 2}/a{number}" for number in range(14)]
    capped = {"op": "tool:bank:send", "limits": [{"calls": 1, "per": "1h"}]}
    rows = [("team1/*", "bank:list"), ("x, Team0/a12", "bank:note"), ("*3", "note"), (agents[10], "bank:*")]
    host.apply(
        {"role": "clerk", "capabilities": ["tool:bank:list", "tool:bank:note"]},
        *({"match_sub": it, "roles": ["clerk"], "capabilities": [capped]} for it in agents),
        *({"operator": "*", "agent": agent, "tool": tool, "effect": "deny"} for agent, tool in rows),
    )
    assert host.gate(agents[-1]).authorize("bank", "send")
    cases = [
        Case("", None, Caller(agent), parse_call(f"bank:{tool}", {}), "allow", None)
        for agent in (*agents, "team0/A2", "stranger")
        for tool in ("send", "list", "note")
    ]
    together = Explainer(host.env).run(cases)
    alone = [Explainer(host.env).explain(it.caller, [it.call])[0] for it in cases]
    assert [(it.decision.code, it.terms) for it in together] == [(it.decision.code, it.terms) for it in alone]
    assert {it.decision.code for it in together[30:]} == {"granted", "acl_deny", "limit", "near_subject", "permissive"}
