import pytest

from daemon_runtime.policy.acl import AclRow
from daemon_runtime.policy.calls import Call

SEND, BASH = Call("bank", "send", {}), Call("builtin", "Bash", {}, kind="builtin")
NOTES, GREET = Call("bank", "bank://notes/a", {}, kind="resource"), Call("bank", "greet", {}, kind="prompt")
MONITOR, AGENT_TOOL = Call("builtin", "Monitor", {}, kind="builtin"), Call("builtin", "Agent", {}, kind="builtin")
CALLS = [SEND, BASH, NOTES, GREET, MONITOR, AGENT_TOOL]


def row(tool="*", effect="deny", agent="*"):
    return AclRow.from_fields("row", {"operator": "*", "agent": agent, "tool": tool, "effect": effect})


@pytest.mark.parametrize(
    ("tool", "denied", "pre_approved"),
    [
        ("bank:*", [SEND, NOTES, GREET], [SEND]),
        ("tool:*", [SEND, NOTES, GREET], [SEND]),
        ("tool:bank:send", [SEND], [SEND]),
        ("mcp__bank__send", [SEND], [SEND]),
        ("Bank:SEND", [SEND], []),
        ("resource:bank:*", [NOTES], [NOTES]),
        ("prompt:bank:greet, send", [SEND, GREET], [SEND, GREET]),
        ("Bash", [BASH, MONITOR], [BASH]),
        ("Bash(git status:*)", [BASH, MONITOR], []),
        ("builtin:Task", [AGENT_TOOL], [AGENT_TOOL]),
        ("other:*", [], []),
    ],
)
def test_a_deny_is_read_generously_and_a_pre_approval_strictly(tool, denied, pre_approved):
    assert [call for call in CALLS if row(tool).covers_call(call)] == denied
    assert [call for call in CALLS if row(tool, "pre_approve").covers_call(call)] == pre_approved


@pytest.mark.parametrize(
    ("pattern", "covered", "not_covered"),
    [
        ("dependabot[bot]", "dependabot[bot]", "dependabott"),
        ("*[bot]", "renovate[bot]", "robot"),
        ("node-[abc]", "node-b", "node-d"),
        ("heron, egret", "egret", "crane"),
    ],
)
def test_whom_a_row_covers(host, pattern, covered, not_covered):
    host.put("acl_rule", rule_id="1", operator="*", agent=pattern, tool="wipe", effect="deny")
    assert [host.gate(sub).authorize("bank", "wipe").allowed for sub in (covered, not_covered)] == [False, True]


def test_a_row_that_looks_at_arguments_is_refused_and_never_shown_as_in_force(host):
    added = host.run("acl", "add", "--operator=*", "--agent=*", "--tool=Bash(git status:*)", "--effect=deny", status=2)
    assert "a grant's `capabilities` or `deny`" in added.stderr
    host.put("acl_rule", rule_id="1", operator="*", agent="*", tool="Bash(ls:*)", effect="pre_approve")
    assert "is not in force" in host.run("acl", "list").stderr
