"""What we assume of the real `claude`: its tools' arguments, their old names, and the meaning of its rules."""

import json
import subprocess

from daemon_runtime.policy.builtins import ARGUMENTS, BUILTINS, COMMAND_TOOLS, current_name
from daemon_runtime.policy.shell.parser import parse_command_line
from daemon_runtime.policy.shell.rules import parse_rule
from tests.support.forked import sdk_entry
from tests.support.scripted_api import ScriptedApi, claude, use

# The tools for resources are offered only beside a server that has some.
SERVER = "from mcp.server import MCPServer; s = MCPServer('s'); s.resource('a://b', name='b')(lambda: ''); s.run()"


def run_claude(api, folder, *options, **env):
    command = [claude(), "--print", "--setting-sources=", "--strict-mcp-config", *options]
    env = api.env(folder) | {"ENABLE_TOOL_SEARCH": "false"} | env
    subprocess.run(command, input="go", env=env, cwd=folder, text=True, capture_output=True, check=True)


def test_the_built_ins_have_the_arguments_that_claude_sends(tmp_path):
    config = json.dumps({"mcpServers": {"s": sdk_entry("-c", SERVER)}})
    switches = {"CLAUDE_CODE_USE_POWERSHELL_TOOL": "1", "CLAUDE_CODE_ENABLE_TASKS": "1"}
    with ScriptedApi() as api:
        for tools in ("default", ",".join(BUILTINS)):
            run_claude(api, tmp_path, f"--tools={tools}", f"--mcp-config={config}", **switches)
    schemas = {tool["name"]: tool["input_schema"] for request in api.requests for tool in request["tools"]}
    assert {name: frozenset(schema["properties"]) for name, schema in schemas.items()} == ARGUMENTS
    assert {name for name, arguments in ARGUMENTS.items() if "command" in arguments} == set(COMMAND_TOOLS)


def test_an_old_name_gives_the_tool_that_claude_offers_for_it(tmp_path):
    for name in ("Task", "KillShell", "KillBash", "Read"):
        with ScriptedApi() as api:
            run_claude(api, tmp_path, f"--tools={name}")
        assert api.tools() == [current_name(name)]


def test_a_rule_permits_what_it_does_in_claude(tmp_path):
    rules = ["pa one", "pb run:*", "pc run *", "pd*", "pe * main", "* --pf", "pg 'a b':*", "ph dir/*", "A=1 pi:*"]
    lines = [
        *(
            "pa one",
            "pa one two",
            "pa",
            "pb run",
            "pb run x",
            "pb runs",
            "pb run:unit",
            "pc run",
            "pc run x",
            "pc runs",
        ),
        *("pd", "pdx y", "pe a main", "pe a b main", "pe main", "pe a main b", "px --pf", "px --pf a", "pg 'a b' c"),
        *("pg a b", "ph dir/a b", "ph other", "A=1 pi a", "pi a", "timeout 5 pa one", "pa one && pb run", "pa one; px"),
    ]
    with ScriptedApi([use("Bash", command=line) for line in lines]) as api:
        allowed = json.dumps({"permissions": {"allow": [f"Bash({rule})" for rule in rules]}})
        run_claude(api, tmp_path, "--tools=Bash", "--permission-mode=dontAsk", f"--settings={allowed}")
    # No such program exists, so the shell says so of each that `claude` lets through.
    theirs = {line: "Exit code 127" in result.text for line, result in zip(lines, api.results(), strict=True)}
    ours = {
        line: all(any(parse_rule(rule).permits(it) for rule in rules) for it in parse_command_line(line).commands)
        for line in lines
    }
    assert ours == theirs
