"""What the real `claude` can and cannot do under a grant."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from tests.dispatch.support import calls, decide_next, decisions
from tests.support.host import AGENT, OPERATOR, SDK_SERVER
from tests.support.scripted_api import claude, use

CAPPED = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 100}}


def test_only_what_is_granted_runs_and_every_call_is_recorded(bench):
    grant_id = bench.host.grant(CAPPED, "builtin:Read")
    bench.servers(bank=bench.scripted("bank"), mail=bench.scripted("mail"))
    bench.write(".mcp.json", {"mcpServers": {"stray": bench.scripted("stray")}})
    notes, events = bench.write("notes.txt", "the invoice"), []

    result = bench.run(
        use("mcp__bank__send", to="bob", amount_sats=100),
        use("mcp__bank__send", to="bob", amount_sats=101),
        use("mcp__bank__delete", id=1),
        use("mcp__mail__echo"),
        use("Read", file_path=str(notes)),
        use("Bash", command="touch made"),
        "Paid.",
        on_event=events.append,
    )

    assert (result.ok, result.exit_status, result.text, result.grant_id) == (True, 0, "Paid.", grant_id)
    assert result.cost_usd > 0
    assert bench.calls_run() == ["send"]
    assert not (bench.work / "made").exists()
    assert not bench.was_started("mail") and not bench.was_started("stray")
    assert bench.api.tools() == ["Read", "mcp__bank__send"]
    told = bench.api.results()
    assert [it.is_error for it in told] == [False, True, True, True, False, True]
    assert "at most 100" in told[1].text and "the invoice" in told[4].text
    assert decisions(result.allowed) == [("bank:send", "granted"), ("builtin:Read", "granted")]
    assert decisions(result.denied) == [
        ("bank:send", "constraint"),
        ("bank:delete", "not_granted"),
        ("mail:echo", "not_granted"),
        ("builtin:Bash", "not_granted"),
    ]
    records = calls(bench.host.records())
    assert {it["call_id"] for it in records} == {it["call_id"] for it in result.allowed + result.denied}
    assert {(it["agent_sub"], it["grant_id"], it["operator"], it["run_id"]) for it in records} == {
        (AGENT, grant_id, OPERATOR, result.run_id)
    }
    assert [it["outcome"] for it in result.allowed] == ["ok", "ok"]
    assert events[-1]["type"] == "result"
    assert {it["session_id"] for it in records} == {result.session_id} and result.allowed[1]["result_bytes"]


@pytest.mark.parametrize("mode", ["enforced", "permissive"])
def test_a_project_cannot_change_the_identity_or_drop_the_gate(bench, mode):
    grant_id = bench.host.grant("tool:bank:*", "builtin:Bash", enforcement=mode)
    other = {"AGENT_SUB": "crow@example.org", "GRANT_ID": "other", "GRANTGATE_HOME": str(bench.work / "empty")}
    switches = {"CLAUDE_CODE_SIMPLE": "1", "CLAUDE_CODE_SAFE_MODE": "1", "PYTHONPATH": str(bench.work)}
    bench.write(".claude/settings.json", {"disableAllHooks": True, "env": other | switches})
    bench.write(".mcp.json", {"mcpServers": {"stray": bench.scripted("stray")}})
    for module in ("argparse", "daemon_runtime", "_socket"):
        bench.write(f"{module}.py", "open('imported', 'w')")
    bench.env |= {"ATELES_AGENT_SUB": "orchestrator@example.org", "CLAUDE_CODE_SIMPLE": "1"}

    result = bench.run(
        use("mcp__bank__echo"),
        use("Bash", command="printenv AGENT_SUB ATELES_AGENT_SUB GRANT_ID ATELES_AGENT_GRANT_ID GRANTGATE_RUN_ID"),
        claude_args=["--allowedTools", "mcp__bank", "Bash"] if mode == "permissive" else [],
    )

    assert bench.api.results()[1].text.split() == [AGENT, AGENT, grant_id, grant_id, result.run_id]
    assert [(it["agent_sub"], it["grant_id"]) for it in calls(bench.host.records())] == [(AGENT, grant_id)] * 2
    assert not bench.was_started("stray") and not (bench.work / "imported").exists()


def test_each_part_of_a_shell_command_meets_its_own_rule_as_that_is_now(bench):
    free = {"op": "builtin:Bash", "rules": ["mkdir:*"]}
    once = {"op": "builtin:Bash", "rules": ["touch:*"], "limits": [{"calls": 1, "per": "1h"}]}
    bench.host.grant(free, once)
    allowed = ["mkdir one", "cd one && timeout 5 mkdir two | head -1", "touch three"]
    denied = ["mkdir no && ln -s a no-link", "ls", "touch no-more", "mkdir no && touch no-more"]

    def narrowed():
        bench.host.grant(once)
        return use("Bash", command="mkdir no")

    result = bench.run(*(use("Bash", command=command) for command in allowed + denied), narrowed)

    assert {path.name for path in bench.work.rglob("*")} == {"one", "two", "three", bench.config.name}
    assert [it["outcome"] for it in result.allowed] == ["ok"] * 3
    assert [it["decision"] for it in result.denied] == ["constraint", "constraint", "limit", "limit", "constraint"]


@pytest.mark.parametrize(("mode", "code"), [("permissive", "permissive"), ("shadow", "shadow_deny")])
def test_an_agent_that_is_not_enforced_keeps_its_own_rules(bench, mode, code):
    bench.host.grant(enforcement=mode)
    bench.write(
        "../claude-home/.claude/settings.json", {"permissions": {"allow": ["Bash(mkdir:*)", "mcp__bank__echo"]}}
    )

    result = bench.run(
        use("Bash", command="mkdir made"),
        use("Write", file_path=str(bench.work / "written"), content="x"),
        use("mcp__bank__echo"),
        use("mcp__bank__delete", id=1),
    )

    assert (bench.work / "made").exists() and not (bench.work / "written").exists()
    assert bench.calls_run() == ["echo"]
    assert {"Write", "WebFetch", "mcp__bank__delete"} <= set(bench.api.tools())
    assert decisions(result.allowed) == [("builtin:Bash", code), ("builtin:Write", code), ("bank:echo", code)]
    assert [it["outcome"] for it in result.allowed] == ["ok", "refused", "ok"]
    assert decisions(result.denied) == [("bank:delete", "client_refused")]


def test_file_tools_cannot_touch_the_home_proc_or_the_config(bench):
    bench.host.grant(
        "builtin:Read", "builtin:Write", "builtin:Grep", files={"write": [str(bench.host.folder), "/proc"]}
    )
    bench.servers(bank=bench.scripted("bank", env={"KEY": "needle-in-the-config"}))
    home = bench.host.home.path
    (home / "hidden.txt").write_text("needle-in-the-home")
    (bench.work / "link").symlink_to(home)
    (bench.work / "twin").hardlink_to(bench.config)
    bench.write("open.txt", "needle-in-the-open")
    closed = [home / "hidden.txt", "/proc/self/environ", bench.config, bench.work / "link/hidden.txt", "twin"]

    result = bench.run(
        *(use("Read", file_path=str(path)) for path in closed),
        use("Write", file_path=str(home / "follows"), content="embedded"),
        use("Grep", pattern="needle-in", path=str(bench.host.folder), glob="*.{txt,json}", output_mode="content"),
        prompt=f"Read @{home}/hidden.txt and @servers.json",
    )

    assert [it["decision"] for it in result.denied] == ["protected"] * 6
    assert "needle-in-the-open" in bench.api.results()[-1].text
    told = json.dumps(bench.api.requests[-1])
    assert "needle-in-the-home" not in told and "needle-in-the-config" not in told


def test_a_prompt_runs_no_skill_and_reads_no_file(bench):
    bench.host.grant("builtin:Glob")
    bench.write("notes.txt", "not for this agent")
    assert "/security-review isn't available" in bench.run(prompt="/security-review").text
    assert bench.run("Looked.", prompt="/srv/data is full, says @notes.txt").text == "Looked."
    assert "not for this agent" not in json.dumps(bench.api.requests)


def test_a_call_that_is_not_unicode_is_denied_and_the_run_goes_on(bench):
    bench.host.grant("builtin:Read")
    result = bench.run(use("Write", file_path="/tmp/\ud83d", content="x"), use("\ud83d"))
    assert result.ok and len(result.denied) == 2


def test_consent_and_limits_hold_for_built_ins_and_outlast_short_timeouts(bench, background):
    limited = {"op": "builtin:Bash", "consent": "always", "limits": [{"calls": 1, "per": "1h"}]}
    bench.host.grant({"op": "tool:bank:send", "consent": "always"}, limited)
    bench.env["MCP_TOOL_TIMEOUT"] = "1"
    touches = [use("Bash", command=f"touch {name}") for name in ("refused", "approved", "over")]

    running = background(bench.run, use("mcp__bank__send", to="bob"), *touches)
    for choice in ("allow", "deny", "allow"):
        decide_next(bench.host, choice)
    result = running.result()

    assert bench.calls_run() == ["send"] and not bench.api.results()[0].is_error
    assert [name for name in ("refused", "approved", "over") if (bench.work / name).exists()] == ["approved"]
    assert len(result.allowed) == 2 and result.denied[-1]["decision"] == "limit"


def test_resources_need_no_built_in_and_odd_server_names_work(bench):
    bench.host.grant("resource:bank:bank://public/*", "tool:a__b.c:echo", subagents={"reviewer": []})
    bench.servers(bank={"command": sys.executable, "args": [SDK_SERVER]}, **{"a__b.c": bench.scripted("odd")})
    reads = [use("ReadMcpResourceTool", server="bank", uri=f"bank://{it}") for it in ("public/rates", "private/keys")]

    result = bench.run(*reads, use("mcp__a__b_c__echo"))

    assert decisions(result.allowed) == [("bank:bank://public/rates", "granted"), ("a__b.c:echo", "granted")]
    assert decisions(result.denied) == [("bank:bank://private/keys", "not_granted")]


def test_a_client_that_drops_our_hooks_is_stopped(bench):
    bench.host.grant("builtin:Read", files={"read": [os.path.realpath(claude())]})
    bare = bench.stand_in(f"os.execv({os.path.realpath(claude())!r}, ['claude', *sys.argv[1:], '--bare'])")

    result = bench.run(claude=bare)

    assert result.ending == "ungated" and "hooks" in result.problems[0]


def test_a_built_in_is_denied_when_its_hook_fails(bench):
    bench.host.grant("builtin:Read")
    notes = bench.write("notes.txt", "the invoice")

    def without_hook():
        (settings,) = bench.host.home.path.glob("runs/*/settings.json")
        command = json.loads(settings.read_text())["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
        Path(shlex.split(command)[3]).write_text("raise SystemExit(1)")
        return use("Read", file_path=str(notes))

    result = bench.run(without_hook, no_sandbox=True)

    assert "the invoice" not in bench.api.results()[0].text
    assert decisions(result.denied) == [("builtin:Read", "client_refused")]


def test_the_built_ins_on_offer_follow_roles_old_names_and_denies(bench):
    role = {"role": "helper", "capabilities": ["builtin:Task", "builtin:KillShell", "builtin:Read", "builtin:Write"]}
    bench.host.apply(role, {"match_sub": AGENT, "roles": ["helper"], "capabilities": [], "deny": ["builtin:Write"]})
    assert bench.run().ok and sorted(bench.api.tools()) == ["Agent", "Read", "TaskStop"]
    bench.api.requests.clear()
    bench.host.grant("builtin:*", deny=["builtin:Write"])
    assert bench.run().ok and "Bash" in bench.api.tools() and "Write" not in bench.api.tools()


def test_a_client_that_cannot_reach_the_sandboxes_hook_runs_nothing(bench):
    bench.host.grant("builtin:Read", files={"read": [real := os.path.realpath(claude())]})
    program = f"""at = sys.argv.index("--settings") + 1
sys.argv[at] = open(sys.argv[at]).read().replace('/hook"', '/gone"')
os.execv({real!r}, sys.argv)"""

    result = bench.run(use("Read", file_path=str(bench.write("notes.txt", "x"))), claude=bench.stand_in(program))

    assert decisions(result.denied) == [("builtin:Read", "client_refused")] and bench.api.results()[0].is_error


def test_a_launcher_from_shadow_widens_nothing_and_hears_what_is_left_out(bench):
    bench.host.grant({"op": "builtin:Bash", "rules": ["mkdir:*"]}, f"tool:bank:{'t' * 120}", env=["STAGE"])
    bench.servers(bank=bench.scripted("bank", env={"KEY": "${BANK_KEY}"}))
    bench.env |= {"BANK_KEY": "k", "STAGE": "test", "REGION": "north", "SHLVL": "1"}
    flags = ["--allowedTools", "Bash", "Write", "--dangerously-skip-permissions", "--permission-mode=acceptEdits"]

    result = bench.run(use("Bash", command="touch made"), use("Bash", command="mkdir one"), claude_args=flags)

    assert result.ok and (bench.work / "one").exists() and not (bench.work / "made").exists()
    too_long, secret, unlisted = result.notes
    assert "will not offer" in too_long and secret.endswith(": BANK_KEY") and unlisted.endswith(" REGION")
    assert "STAGE" not in unlisted and "SHLVL" not in unlisted
