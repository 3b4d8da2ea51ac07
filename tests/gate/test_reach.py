"""`files` and `hosts` give one verdict through `Gate`, `check` and the hook."""

import json
from collections import Counter

import pytest

from daemon_runtime.admin.explain import Caller, Explainer
from daemon_runtime.admin.migration.reach import needs_of, suggest_reach
from daemon_runtime.dispatch import hook
from daemon_runtime.policy.calls import BUILTIN, Call
from tests.support.host import AGENT

CASES = [
    ("Read", {"file_path": "src/a.py"}, "granted"),
    ("Read", {"file_path": "~/data/b"}, "granted"),
    ("Read", {"file_path": "~/.ssh/id"}, "out_of_reach"),
    ("Read", {"file_path": "keys/id"}, "out_of_reach"),
    ("Edit", {"file_path": "src/../.env"}, "denied"),
    ("Write", {"file_path": "../data/b"}, "out_of_reach"),
    ("Write", {"file_path": ".git/hooks/pre-push"}, "out_of_reach"),
    ("Grep", {"pattern": "x"}, "denied"),
    ("Grep", {"pattern": "x", "path": "src"}, "granted"),
    ("Glob", {"pattern": "../.ssh/*"}, "out_of_reach"),
    ("Bash", {"command": "ls > log 2>/dev/null"}, "granted"),
    ("Bash", {"command": "cat < .env"}, "denied"),
    ("Bash", {"command": "cd ../data && echo > b"}, "out_of_reach"),
    ("Bash", {"command": "echo >> ~/.bashrc"}, "out_of_reach"),
    ("WebFetch", {"url": "https://docs.example.org/a"}, "granted"),
    ("WebFetch", {"url": "https://docs.example.org/a/../b"}, "out_of_reach"),
    ("WebFetch", {"url": "https://example.org/"}, "out_of_reach"),
]
REACH = {"files": {"read": ["~/data"], "deny": ["**/.env"]}, "hosts": ["docs.example.org"]}


@pytest.fixture
def work(host, monkeypatch):
    for name in (".ssh/id", "data/b", "app/.env", "app/src/a.py"):
        (host.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (host.folder / name).write_text("x")
    (host.folder / "app/keys").symlink_to("../.ssh")
    monkeypatch.chdir(host.folder / "app")
    monkeypatch.setenv("HOME", str(host.folder))
    return host.folder / "app"


def call(name, arguments):
    return Call(BUILTIN, name, arguments, kind="builtin")


def test_every_interface_decides_and_records_alike(host, work):
    host.apply({"role": "coder", "capabilities": ["builtin:*"], **REACH}, {"match_sub": AGENT, "roles": ["coder"]})
    gate, codes = host.gate(), [code for *_, code in CASES]
    explained = Explainer(host.env).explain(Caller(AGENT), [call(*case[:2]) for case in CASES])
    assert [it.decision.code for it in explained] == codes
    for name, arguments, _ in CASES:
        gate.authorize(BUILTIN, name, arguments, kind="builtin")
        hook.HookGate(gate).answer({"tool_name": name, "tool_input": arguments, "cwd": str(work)})
    gate.close()
    assert [it["decision"] for it in host.records()] == [code for code in codes for _ in range(2)]


def test_a_deny_binds_a_permissive_agent_and_outlasts_its_grant(host, work):
    host.grant("builtin:Read", enforcement="permissive")
    host.grant(
        match_iss="https://other.example.org", status="revoked", enforcement="permissive", files={"deny": ["**/.env"]}
    )
    gate = host.gate()
    allowed = [gate.authorize(BUILTIN, "Read", {"file_path": it}, kind="builtin").allowed for it in (".env", "keys/id")]
    assert allowed == [False, True]


def test_what_shadow_records_is_enough_to_suggest_the_lines(host, work):
    host.grant("builtin:*", enforcement="shadow")
    gate = host.gate()
    assert gate.authorize(BUILTIN, "Read", {"file_path": "../data/b"}, kind="builtin").allowed
    assert gate.authorize(BUILTIN, "Bash", {"command": "date > /srv/out/log"}, kind="builtin").allowed
    gate.close()
    suggestion = suggest_reach(Counter(need for record in host.records() for need in needs_of(record)), [])
    assert suggestion.additions == {"files": {"read": ["${HOME}/data"], "write": ["${CWD}", "/srv/out"]}}


@pytest.mark.parametrize(
    ("name", "arguments"), [("Read", {"file_path": "~/home/a"}), ("Bash", {"command": "echo > ~/home/a"})]
)
def test_no_grant_opens_the_gates_own_files(host, work, name, arguments):
    host.grant("builtin:*", files={"write": ["~"]})
    assert not host.gate().authorize(BUILTIN, name, arguments, kind="builtin").allowed
    assert not Explainer(host.env).explain(Caller(AGENT), [call(name, arguments)])[0].decision.allowed
    answer = hook.HookGate(host.gate()).answer({"tool_name": name, "tool_input": arguments, "cwd": str(work)})
    assert answer["hookSpecificOutput"]["permissionDecision"] == "deny"


def test_leaving_the_project_does_not_move_the_working_folder(host, work):
    host.grant("builtin:Read")
    event = {"tool_name": "Read", "tool_input": {"file_path": "id"}, "cwd": str(host.folder / ".ssh")}
    done = host.run("hook", input=json.dumps(event), AGENT_SUB=AGENT, CLAUDE_PROJECT_DIR=str(work))
    assert json.loads(done.stdout)["hookSpecificOutput"]["permissionDecision"] == "deny"
