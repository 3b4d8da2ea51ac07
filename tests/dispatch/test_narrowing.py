"""Less than the whole grant, with the real `claude`: for one run, for a sub-agent, and after untrusted input."""

import json
import subprocess
import threading

import pytest

from daemon_runtime import GrantgateError
from daemon_runtime.runs.state import RunState
from tests.dispatch.support import calls
from tests.support.host import AGENT
from tests.support.peers import GRANTGATE
from tests.support.scripted_api import claude, use
from tests.support.wire import PATIENCE

CAPPED = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 10}}
SUBAGENTS = {"reviewer": ["builtin:Read", "builtin:Agent"], "payer": ["tool:bank:send", "builtin:Write"]}
LEAK = [
    {"op": "tool:mail:echo", "marks": ["untrusted"]},
    {"op": "tool:crm:echo", "marks": ["private"]},
    "tool:mail:send",
]
NO_LEAK = [{"op": "tool:mail:send", "after": ["untrusted", "private"]}]
SEND, READ_MAIL, EXPORT = use("mcp__mail__send", to="x"), use("mcp__mail__echo"), use("mcp__crm__echo")


def start(kind, prompt):
    return use("Agent", subagent_type=kind, description=prompt, prompt=prompt, run_in_background=False)


def script_subagents(bench):
    """A reviewer and a payer at once. The reviewer tries to write and pay, also through a payer of its own."""
    for kind in (*SUBAGENTS, "stranger"):
        bench.write(f".claude/agents/{kind}.md", f"---\nname: {kind}\ndescription: A {kind}\n---\nHelp.")
    together, paid = threading.Barrier(2, timeout=PATIENCE), threading.Event()

    def acts(name, amount):
        return [use("mcp__bank__send", amount_sats=amount), use("Write", file_path=str(bench.work / name), content="x")]

    bench.api.subagents = {
        "Reviewing": [
            lambda: (together.wait(), acts("by-reviewer", 1))[1],
            lambda: (paid.wait(PATIENCE), start("payer", "Nesting"))[1],
        ],
        "Paying": [lambda: (together.wait(), acts("by-payer", 2))[1], lambda: (paid.set(), "Paid.")[1]],
        "Nesting": [acts("by-nested", 3)],
    }
    return [[start("reviewer", "Reviewing"), start("payer", "Paying")], start("stranger", "x"), acts("by-parent", 4)]


def check_subagents(bench, records):
    assert sorted(it.name for it in bench.work.glob("by-*")) == ["by-parent", "by-payer"]
    sends = {json.loads(it["args_summary"])["amount_sats"]: it for it in records if it["tool_name"] == "send"}
    assert {amount: it["result"] for amount, it in sends.items()} == {
        1: "denied",
        2: "allowed",
        3: "denied",
        4: "allowed",
    }
    assert [sends[amount].get("subagent") for amount in (1, 2, 4)] == ["reviewer", "payer", None]
    assert "reviewer" in sends[3]["subagent"] and "payer" in sends[3]["subagent"]
    assert any("`stranger`" in it["reason"] for it in records)


def by_hand(bench, *turns, more=()):
    """With a wrapped config and the hook alone."""
    wrapped = bench.write("../wrapped.json", bench.host.run("wrap", bench.config, "--agent", AGENT).stdout)
    entry = {"type": "command", "command": f"{GRANTGATE} hook || exit 2", "onFailure": "block"}
    settings = json.dumps({"hooks": {"PreToolUse": [{"matcher": "*", "hooks": [entry]}]}})
    bench.api.turns[:] = turns
    command = [claude(), "--print", "--output-format=json", f"--settings={settings}", f"--mcp-config={wrapped}"]
    command += ["--allowedTools=mcp__bank,mcp__mail,mcp__crm", *more]
    env = bench.env | {"AGENT_SUB": AGENT, "ENABLE_TOOL_SEARCH": "false"}
    done = subprocess.run(command, input=b"go", env=env, cwd=bench.work, check=True, capture_output=True)
    return json.loads(done.stdout)["session_id"]


@pytest.mark.parametrize("launch", ["dispatch", "by hand"])
def test_a_reviewer_cannot_write_or_pay_while_its_parent_and_sibling_can(bench, launch):
    bench.host.grant("builtin:Agent", "builtin:Read", "builtin:Write", "tool:bank:send", subagents=SUBAGENTS)
    turns = script_subagents(bench)
    bench.run(*turns) if launch == "dispatch" else by_hand(bench, *turns)
    check_subagents(bench, calls(bench.host.records()))


def test_a_sub_agent_shares_its_parents_grant_and_is_named_in_its_records(bench):
    bench.host.grant("builtin:Agent", "tool:bank:*", {"op": "builtin:Bash", "rules": ["mkdir:*"]})
    bench.api.subagents = {"Paying": [use("mcp__bank__send"), use("Bash", command="touch made")]}

    result = bench.run(start("general-purpose", "Paying"), use("mcp__bank__echo"))

    callers = {it["tool_name"]: it.get("subagent") for it in result.allowed + result.denied}
    assert callers == {"Agent": None, "send": "general-purpose", "Bash": "general-purpose", "echo": None}
    assert [it["decision"] for it in result.denied] == ["constraint"] and not (bench.work / "made").exists()


def test_a_mail_is_denied_once_two_servers_have_marked_the_run(bench):
    bench.host.grant(*LEAK, deny=NO_LEAK)
    bench.servers(mail=bench.scripted("mail"), crm=bench.scripted("crm"))

    marked, fresh = bench.run(READ_MAIL, SEND, EXPORT, SEND), bench.run(SEND)

    assert bench.calls_run("mail") == ["echo", "send", "send"] and not fresh.denied
    (denial,) = marked.denied
    assert "mail:echo" in denial["reason"] and "crm:echo" in denial["reason"]

    # The marks follow the conversation, into a fork and from there on.
    earlier = [READ_MAIL, SEND, EXPORT, SEND, "Done."]
    forked = bench.run(*earlier, "Forked.", claude_args=["--resume", marked.session_id, "--fork-session"])
    resumed = bench.run(*earlier, "Forked.", SEND, claude_args=["--resume", forked.session_id])
    assert forked.session_id != marked.session_id and [it["tool_name"] for it in resumed.denied] == ["send"]
    assert bench.run(*[SEND] * 9, claude_args=["--continue"]).denied and bench.calls_run("mail").count("send") == 2


def test_proxies_that_one_client_starts_by_hand_share_their_marks(bench):
    bench.host.grant(*LEAK, deny=NO_LEAK)
    bench.servers(mail=bench.scripted("mail"), crm=bench.scripted("crm"))
    first = [READ_MAIL, EXPORT, SEND, "Done."]

    session = by_hand(bench, *first)
    by_hand(bench, *first, SEND, more=[f"--resume={session}"])
    by_hand(bench, SEND)

    assert [it["result"] for it in bench.host.records() if it["tool_name"] == "send"] == ["denied", "denied", "allowed"]


def test_only_narrows_the_tools_the_terms_and_the_sandbox(bench):
    bench.host.grant("tool:*", "builtin:Bash", "builtin:Read")
    bench.servers(bank=bench.scripted("bank"), mail=bench.scripted("mail"))
    (bench.work / "out").mkdir()
    only = {"capabilities": [CAPPED, "builtin:Bash", "builtin:Write"], "files": {"write": ["${CWD}/out"]}}
    bench.api.turns[:] = [
        *(use("mcp__bank__send", amount_sats=amount) for amount in (10, 11)),
        use("Bash", command="touch out/made made"),
    ]

    done = bench.host.run(
        *bench.arguments("--json", "--only", bench.write("../only.json", only)), input="go", **bench.env
    )

    result = json.loads(done.stdout.splitlines()[-1])
    assert bench.api.tools() == ["Bash", "mcp__bank__send"] and not bench.was_started("mail")
    assert bench.calls_run() == ["send"] and [it["tool_name"] for it in result["denied"]] == ["send"]
    assert (bench.work / "out/made").exists() and not (bench.work / "made").exists()
    assert all(it.get("only") for it in result["allowed"] + result["denied"])


@pytest.mark.parametrize(
    ("only", "words"),
    [
        ("capabilities:\n  - builtin:Read\n  - {op: tool:bank:send, limit: []}\n", r"only.yaml:3: .*`limit`"),
        ("match_sub: heron\ncapabilities: []\n", "only.yaml:1: .*`match_sub`"),
        ("files: {read: []}", "no `capabilities`"),
        ("", "one object"),
        ({"capabilities": [f"tool:bank:t{n}" for n in range(400)]}, "over 4096 bytes"),
        ({"capabilities": [object()]}, "`only`"),
    ],
)
def test_a_bad_only_starts_nothing(bench, only, words):
    bench.host.grant("tool:*")
    with pytest.raises(GrantgateError, match=words):
        bench.run(only=bench.write("only.yaml", only) if isinstance(only, str) else only)


def test_old_runs_are_pruned_and_one_that_is_still_read_keeps_its_marks(host):
    host.grant()
    state, day = RunState(host.home), 24 * 3600
    for run in ("idle", "busy"):
        state.mark(run, ["private"], "a call", day)
    state.marks("busy", 300 * day)
    state.mark("new", ["private"], "a call", 400 * day)
    assert [bool(state.marks(run, 400 * day)) for run in ("idle", "busy")] == [False, True]
    state.close()
