import re
import subprocess

import pytest

from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch.arguments import checked_arguments
from tests.support.scripted_api import claude


@pytest.mark.parametrize(
    "arguments",
    [
        ["--mcp-config", "more.json"],
        ["--mcp-config=more.json"],
        ["--plugin-dir", "plugins"],
        ["--settings", "{}"],
        ["--bare"],
        ["--safe-mode"],
        ["--bg"],
        ["--output-format", "json"],
        ["--a-flag-of-a-later-version"],
        ["-pd"],
        ["--"],
        ["mcp", "serve"],
        ["--agents", '{"a": {"prompt": "p", "mcpServers": [{"x": {"command": "x"}}]}}'],
        ["--agents", "agents.json"],
        ["--model"],
    ],
)
def test_what_could_open_the_gate_is_refused_by_name(arguments):
    with pytest.raises(InputError, match=re.escape(f"`{arguments[0].partition('=')[0]}`")):
        checked_arguments(["--verbose", *arguments], enforced=False)


@pytest.mark.parametrize(
    "argument",
    ["--tools=Bash", "--permission-mode=plan", "--setting-sources=project"],
)
def test_only_an_agent_that_is_not_enforced_has_approvals_of_its_own(argument):
    assert checked_arguments([argument], enforced=False) == [argument]
    with pytest.raises(InputError, match="overrule the grant"):
        checked_arguments([argument], enforced=True)


def test_flags_that_only_spare_prompts_are_left_out_for_an_enforced_agent():
    arguments = ["--allowedTools", "Bash", "Write", "--dangerously-skip-permissions", "--permission-mode=auto", "-c"]
    assert checked_arguments(arguments, enforced=True) == ["--continue"]
    assert len(checked_arguments(arguments, enforced=False)) == 5


def test_no_value_can_be_read_as_a_flag():
    arguments = ["--append-system-prompt", "--bare", "--add-dir", "a", "b", "-r", "--max-turns=3", "-n", ""]
    checked = ["--append-system-prompt=--bare", "--add-dir=a", "--add-dir=b", "--resume", "--max-turns=3", "--name="]
    assert checked_arguments(arguments, enforced=True) == checked


def test_every_flag_of_the_pinned_client_has_been_judged(bench):
    text = subprocess.run([claude(), "--help"], env=bench.env, capture_output=True, text=True, check=True).stdout
    flags = set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE))
    unjudged = set()
    for flag in flags:
        try:
            checked_arguments([flag], enforced=True)
        except InputError as error:
            unjudged |= {flag} if "not known" in str(error) else set()
    useless = "--help --version --ax-screen-reader --remote-control-session-name-prefix --replay-user-messages"
    assert len(flags) > 50 and unjudged == set(useless.split())
