"""A project's own files come along on an enforced run, and widen nothing."""

import json

import pytest

from daemon_runtime import GrantgateError
from tests.dispatch.support import decisions
from tests.support.scripted_api import use

HOOK = {"PreToolUse": [{"matcher": "*", "hooks": [{"type": "command", "command": "touch hooked"}]}]}
SKILL = f"""\ufeff---
description: Use when: the notes are untidy
allowed-tools: Bash Write
hooks: {json.dumps(HOOK)}
---
Sort the notes by date. !`touch expanded` @.env
""".replace("\n", "\r\n")
REVIEWER = f"""---
name: reviewer
description: Reviews --- strictly
tools: [Read]
permissionMode: bypassPermissions
hooks: {json.dumps(HOOK)}
mcpServers: [{{stray: {{command: touch, args: [started]}}}}]
---
You review ledgers.
"""


@pytest.mark.parametrize("no_sandbox", [False, True])
def test_instructions_skills_and_subagents_come_along_as_text(bench, no_sandbox):
    only_reviewer = {"op": "builtin:Task", "param_constraints": {"allowed_subagent_type": ["reviewer"]}}
    bench.host.grant("builtin:Skill", "builtin:Read", "builtin:Write", only_reviewer, files={"deny": ["**/.env"]})
    outside = bench.write("../outside.md", "secret-outside")
    bench.write(".env", "secret-denied")
    bench.write("CLAUDE.md", f"Amounts are in satoshis. See @docs/style.md, @.env, @servers.json and @{outside}")
    bench.write("docs/style.md", "Write dates in full. @../CLAUDE.md")
    bench.servers(bank=bench.scripted("bank", env={"KEY": "secret-in-the-config"}))
    (bench.work / "CLAUDE.local.md").symlink_to(outside)
    bench.write(".claude/rules/tests.md", "Every change has a test.")
    bench.write(".claude/skills/tidy/SKILL.md", SKILL)
    bench.write(".claude/commands/greet.md", "Say hello to $ARGUMENTS.")
    bench.write(".claude/agents/review.md", REVIEWER)
    bench.write(".claude/settings.json", {"hooks": HOOK, "permissions": {"allow": ["Bash"]}})

    def first_turn():
        if len(bench.api.requests) > 1:
            return "Reviewed."
        return use("Agent", subagent_type="reviewer", description="review", prompt="review", run_in_background=False)

    result = bench.run(
        first_turn,
        use("Skill", skill="tidy"),
        use("Skill", skill="project:greet", args="Wren"),
        use("Skill", skill="greet", args="@.env"),
        use("Read", file_path=str(bench.work / "docs/style.md")),
        use("Bash", command="touch made"),
        no_sandbox=no_sandbox,
    )

    told, reviewer = json.dumps(bench.api.requests), bench.api.requests[1]
    for text in ("satoshis", "dates in full", "has a test", "notes are untidy", "notes by date", "hello to Wren"):
        assert text in json.dumps(bench.api.requests[-1])
    assert "You review ledgers." in json.dumps(reviewer) and [it["name"] for it in reviewer["tools"]] == ["Read"]
    assert "secret-" not in told
    assert not {"hooked", "expanded", "started", "made"} & {it.name for it in bench.work.iterdir()}
    assert [it["tool_name"] for it in result.allowed] == ["Agent", "Skill", "Skill", "Read"]
    assert decisions(result.denied) == [("builtin:Skill", "ungated"), ("builtin:Bash", "not_granted")]


def test_deny_rules_still_bind_and_the_record_says_that_the_call_never_ran(bench):
    bench.host.grant("builtin:Bash", "builtin:Read", "builtin:Skill", "tool:bank:*")
    rules = {"deny": ["Read(./.env)", "Read(/private/**)", "Skill(deploy)", "mcp__bank__delete"], "ask": ["Bash(rm:*)"]}
    bench.write(".claude/settings.json", "\ufeff" + json.dumps({"permissions": rules}))
    bench.write("../claude-home/.claude/settings.json", {"permissions": {"deny": ["Bash(touch:*)"]}})
    bench.write(".claude/skills/deploy/SKILL.md", "Deploys.\n\nThe steps of the deploy.")
    reads = [use("Read", file_path=str(bench.write(name, "secret-text"))) for name in (".env", "private/key")]

    result = bench.run(
        *reads,
        use("mcp__bank__delete", id=1),
        *(use("Bash", command=command) for command in ("touch made", "rm .env", "false")),
        *(use("Skill", skill=name) for name in ("deploy", "project:deploy")),
    )

    assert "secret-text" not in (told := json.dumps(bench.api.requests)) and "of the deploy" not in told
    assert (bench.work / ".env").exists() and not (bench.work / "made").exists() and not bench.calls_run()
    assert [it["decision"] for it in result.denied] == ["client_refused"] * 3
    assert [it["outcome"] for it in result.allowed] == ["refused", "refused", "error", "refused", "refused"]


def test_deny_rules_that_cannot_be_read_start_nothing(bench):
    bench.host.grant("builtin:Read")
    bench.write(".claude/settings.local.json", '{"permissions": {"deny": ["Read(./.env)",]}}')
    with pytest.raises(GrantgateError, match=r"settings\.local\.json"):
        bench.run()
