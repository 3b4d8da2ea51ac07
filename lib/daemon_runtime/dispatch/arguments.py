"""Checks the extra arguments for `claude`. It has flags that its help does not list, so only known ones pass."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.dispatch.hook import json_object

_Arity = Literal["none", "one", "optional", "many"]


_REASONS = {
    "--mcp-config --plugin-dir --plugin-url --chrome --ide --channels": (
        "would load servers outside the gate; add them to the MCP config"
    ),
    "--bare --safe-mode": "would switch the gate's hook off; leave it out",
    "--settings --managed-settings": "would replace the settings that hold the gate; leave it out",
    "--bg --background --cloud --remote --remote-control --teleport --environment --desktop --tmux --sdk-url": (
        "would let the agent run or be steered outside this dispatch; leave it out"
    ),
    "--output-format --input-format": "is set by dispatch; leave it out, and read the events with `--json`",
}
_REFUSED = {flag: reason for flags, reason in _REASONS.items() for flag in flags.split()}
# For an enforced agent the grant alone says what is approved.
_APPROVING: Mapping[str, _Arity] = {
    "--allowedTools": "many",
    "--allowed-tools": "many",
    "--tools": "many",
    "--permission-mode": "one",
    "--permission-prompt-tool": "one",
    "--setting-sources": "one",
    "--dangerously-skip-permissions": "none",
    "--allow-dangerously-skip-permissions": "none",
}
# These only spare prompts, so a launcher may keep them when its agent becomes enforced. They are then left out.
_DROPPED = _APPROVING.keys() - {"--tools", "--permission-prompt-tool", "--setting-sources"}
_HARMLESS: Mapping[_Arity, str] = {
    "none": """--print --verbose --strict-mcp-config --continue --fork-session --no-session-persistence --no-chrome
        --include-partial-messages --include-hook-events --forward-subagent-text --disable-slash-commands --restricted
        --exclude-dynamic-system-prompt-sections --allow-account-switch --brief""",
    "one": """--model --fallback-model --effort --thinking --max-thinking-tokens --max-turns --max-budget-usd --name
        --system-prompt --system-prompt-file --append-system-prompt --append-system-prompt-file --task-budget --agent
        --agents --system-prompt-snapshot --session-id --resume-session-at --json-schema --autocompact --debug-file
        --permission-prompts""",
    "optional": "--resume --debug --worktree --from-pr --prompt-suggestions",
    "many": "--add-dir --betas --file --disallowedTools --disallowed-tools",
}
_ARITY = {flag: arity for arity, flags in _HARMLESS.items() for flag in flags.split()} | dict(_APPROVING)
_SHORT = {"-p": "--print", "-c": "--continue", "-r": "--resume", "-d": "--debug", "-n": "--name", "-w": "--worktree"}
_SESSION_FLAGS = ("--resume", "--continue", "--session-id", "--fork-session", "--resume-session-at", "--from-pr")
_SESSION_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Not among them: `mcpServers`, which loads even in strict mode, `hooks` and `permissionMode`.
_SUBAGENT_KEYS = ("description", "prompt", "tools", "disallowedTools", "model", "effort", "maxTurns", "color")


def checked_arguments(arguments: Sequence[str], *, enforced: bool) -> list[str]:
    """The same arguments, each as `--flag` or `--flag=value`, so that no value can be read as a flag."""
    if isinstance(arguments, str):
        raise InputError('the arguments for claude are one string; give a list, as in ["--model", "opus"]')
    words, checked = list(arguments), []
    while words:
        flag, equals, value = words.pop(0).partition("=")
        flag, values = _SHORT.get(flag, flag), [value] if equals else []
        check_flag(flag, enforced=enforced and flag not in _DROPPED)
        arity = _ARITY[flag]
        if arity == "one" and words and not values:
            values.append(words.pop(0))
        while words and not words[0].startswith("-") and (arity == "many" or (arity == "optional" and not values)):
            values.append(words.pop(0))
        if arity != "optional" and bool(values) == (arity == "none"):
            raise InputError(f"`{flag}` takes {'no' if values else 'a'} value; see `claude --help`")
        if flag == "--agents":
            check_subagents(json_object(values[0]))
        if enforced and flag in _DROPPED:
            # Without its `plan` mode the agent would act where it was meant only to look.
            check_flag(flag, enforced=flag == "--permission-mode" and values == ["plan"])
            continue
        checked += [f"{flag}={value}" for value in values] or [flag]
    return checked


def resumed_sessions(command: Sequence[str]) -> Iterator[str | None]:
    """The id of each conversation that the command goes on with, or None where only the client can tell which."""
    for word, following in zip(command, [*command[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        if (flag := _SHORT.get(flag, flag)) in ("--resume", "--continue", "--from-pr"):
            named = (value if equals else following).lower()
            yield named if flag == "--resume" and _SESSION_ID.fullmatch(named) else None


def chooses_session(word: str) -> bool:
    """For a checked argument."""
    return word.partition("=")[0] in _SESSION_FLAGS


def check_flag(flag: str, *, enforced: bool, spelled: str | None = None) -> None:
    if flag in _REFUSED:
        problem = _REFUSED[flag]
    elif flag in _APPROVING and enforced:
        problem = "would overrule the grant of an enforced agent; leave it out, and change the grant"
    elif not flag.startswith("-"):
        problem = "is not a flag; give the prompt on standard input"
    elif flag not in _ARITY:
        problem = f"is not known to leave the gate in place{suggestion(flag, _ARITY)}; leave it out"
    else:
        return
    raise InputError(f"`{(spelled or flag)[:60]}` {problem}")


def check_subagents(agents: object) -> None:
    if not isinstance(agents, dict) or not all(isinstance(agent, dict) for agent in agents.values()):
        raise InputError("`--agents` is not a JSON object of agents; give it inline, since a file could change")
    for name, agent in agents.items():
        if key := next((key for key in agent if key not in _SUBAGENT_KEYS), None):
            raise InputError(f"`{key}` of `{name}` in `--agents` could reach outside the gate; leave it out")
