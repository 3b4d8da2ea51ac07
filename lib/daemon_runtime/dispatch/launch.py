"""What `claude` needs for a gated run, whoever starts it: its settings, its variables and an answer to its hook."""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from math import ceil
from typing import Any

from msgspec.structs import replace

from daemon_runtime.dispatch import hook
from daemon_runtime.dispatch.admission import Refused
from daemon_runtime.dispatch.arguments import resumed_sessions
from daemon_runtime.dispatch.client_rules import inherited_rules
from daemon_runtime.dispatch.control_socket import ControlRequest
from daemon_runtime.dispatch.egress.model import config_folder
from daemon_runtime.dispatch.gated_run import DAY_SECONDS, MARGIN_SECONDS, GatedRun
from daemon_runtime.dispatch.project import MENTION, PREFIX, Project
from daemon_runtime.dispatch.sandbox.claude_files import add_claude_files
from daemon_runtime.dispatch.sandbox.sandbox import CONTROL_URL
from daemon_runtime.dispatch.variables import client_settings
from daemon_runtime.gate.gate import Outcome
from daemon_runtime.gate.guard_files import deny_rules
from daemon_runtime.gate.run_facts import session_name
from daemon_runtime.policy.builtins import MCP_PREFIX, SUBAGENT_TOOLS, claude_spelling

# What a call gets beside its prompt, where the user has set no limit.
_CALL_MS, _SILENCE_MS = DAY_SECONDS * 1000, 1800 * 1000
# A longer timer overflows in the client, and fires at once.
_LONGEST_MS = 2**31 - 1
_IDLE_TIMEOUT = "CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT"
_TOOL_SEARCH = "ENABLE_TOOL_SEARCH"
# The first two drop hooks in silence. The last would add an account's own servers.
_SWITCHES = {"CLAUDE_CODE_SIMPLE": "0", "CLAUDE_CODE_SAFE_MODE": "0", "ENABLE_CLAUDEAI_MCP_SERVERS": "false"}
# The argument by which each of these tools names something of the project's.
_NAMED_BY = {"Agent": "subagent_type", "Skill": "skill"}
_CHANGED = " as changed"


def _tool_prefix(server_key: str) -> str:
    return f"{MCP_PREFIX}{claude_spelling(server_key)}__"


class Launch:
    """`starts_once` is false where many clients may start, as under an SDK. A run that `parks` can be resumed."""

    def __init__(self, run: GatedRun, *, starts_once: bool, parks: bool = False) -> None:
        self.run, self.starts_once, self.parks = run, starts_once, parks
        self.hooked: set[str] = set()
        """The ids of the tool uses that have reached the hook, and not yet returned."""
        self._hooks_mark = run.temporary / ".hooks-run"
        entries = run.server_entries()
        self._prefixes = tuple(map(_tool_prefix, entries))
        self._names = {_tool_prefix(name): name for name in run.policy.servers}
        self._names |= {_tool_prefix(server.alias or name): name for name, server in run.config.items()}
        usual_ms = _milliseconds(run.environ, "MCP_TOOL_TIMEOUT") or _CALL_MS
        for entry in entries.values():
            entry["timeout"] = self._with_consent(entry.get("timeout") or usual_ms)
        # A record names the sub-agent whose call it is, and only the hook is told that.
        grants_subagents = run.policy.enforced and any(map(run.policy.offers, SUBAGENT_TOOLS))
        self._hooks_servers = run.policy.hooks_servers or grants_subagents
        self._project = Project(run) if run.policy.enforced else None
        self.flags = self._flags()
        """Beside those that every launch has."""
        self.pinned = self._pinned_variables()
        self.config_path = run.write_config(entries)
        self.settings_path = run.write("settings.json", self._settings())
        run.handlers["hook"] = self._hook

    def _with_consent(self, milliseconds: float) -> int:
        return min(ceil(milliseconds + self.run.backend.consent_seconds * 1000), _LONGEST_MS)

    def _flags(self) -> list[str]:
        flags = self._project.flags if self._project else []
        if (tools := self.run.policy.tools) is not None:
            flags = [*flags, f"--tools={','.join([*tools, *hook.RESOURCE_TOOLS])}"]
            # A prompt that starts with a slash would run a skill.
            flags += [] if "Skill" in tools else ["--disable-slash-commands"]
        elif withheld := self.run.policy.withheld:
            flags = [*flags, f"--disallowedTools={','.join(withheld)}"]
        return flags

    def _pinned_variables(self) -> dict[str, str]:
        """These are also in our settings, which outrank a project's and a user's."""
        environ = self.run.environ
        tools, silence_ms = self.run.policy.tools, _milliseconds(environ, _IDLE_TIMEOUT)
        may_search = tools is None or "ToolSearch" in tools
        return {
            **self.run.pinned,
            **_SWITCHES,
            **(self._project.variables if self._project else {}),
            # Else the client hides MCP tools from the model until it calls ToolSearch.
            _TOOL_SEARCH: (may_search and environ.get(_TOOL_SEARCH)) or "false",
            # On this limit the client gives up without a cancellation, so a late approval would still run the call.
            _IDLE_TIMEOUT: "0" if silence_ms == 0 else str(self._with_consent(silence_ms or _SILENCE_MS)),
        }

    def _settings(self) -> dict[str, Any]:
        run, seconds = self.run, self._with_consent(MARGIN_SECONDS * 1000) // 1000
        gate = {"type": "command", "command": f"{shlex.join([*run.client, 'hook'])} || exit 2", "timeout": seconds}
        if run.sandbox:
            # Elsewhere a loopback port would be open to other users, or go by way of a company's proxy.
            gate = {"type": "http", "url": f"{CONTROL_URL}/hook", "timeout": seconds}
        mark = {"type": "command", "command": f": > {shlex.quote(str(self._hooks_mark))}"}
        # Our servers' tools meet their proxies instead, and most runs need not show them to the hook.
        matcher = f"^(?!{'|'.join(self._prefixes)}).*" if self._prefixes and not self._hooks_servers else "*"
        permissions = {"deny": [*run.protected.deny_rules(), *deny_rules(run.view.deny)]}
        settings = {
            "disableAllHooks": False,
            "hooks": {
                "PreToolUse": [{"matcher": matcher, "hooks": [gate | {"onFailure": "block"}]}],
                "SessionStart": [{"hooks": [mark]}],
            },
            "permissions": permissions,
            "env": self.pinned,
        }
        if not run.policy.enforced:
            return settings
        # Built-ins are not approved: should the hook fail in a new way, they do not run.
        permissions["allow"] = [f"{prefix}*" for prefix in self._prefixes]
        for kind, rules in inherited_rules(run.workspace, config_folder(run.environ, run.workspace.home)).items():
            permissions[kind] = [*permissions.get(kind, ()), *rules]
        # The commands in a skill's text would run with no hook. WebFetch would first ask a host that is closed.
        return (
            settings | {"disableSkillShellExecution": True} | ({"skipWebFetchPreflight": True} if run.sandbox else {})
        )

    def start(
        self, command: Sequence[str], variables: Mapping[str, str], **streams: Any
    ) -> AbstractContextManager["subprocess.Popen[bytes]"]:
        run, variables = self.run, {**variables, **self.pinned}
        resumed = {session_name(it) if it else self._folder_name for it in resumed_sessions(command)}
        if resumed and (problem := self._follow(list(resumed), [])):
            raise Refused(problem)
        if run.policy.enforced:
            variables["CLAUDE_CODE_TMPDIR"] = str(run.temporary)
        if run.sandbox:
            variables |= add_claude_files(run, run.sandbox.additions, command, {**run.environ, **variables})
        return run.start(command, variables, client_settings(run.environ), **streams)

    @property
    def _folder_name(self) -> str:
        """Stands for all of the agent's conversations in the working folder."""
        return f"folder {self.run.workspace.folder!a}"

    def session_started(self, session_id: str) -> str | None:
        """Returns why the run may not go on."""
        name = session_name(session_id.lower())
        return self._follow([name], [name, self._folder_name])

    def _follow(self, continues: list[str], joins: list[str]) -> str | None:
        problem = hook.denial_reason(self.run.backend.answer(hook.conversation(continues, joins)))
        return problem and f"the run's marks cannot be kept with its conversation: {problem}"

    @property
    def hooks_run(self) -> bool:
        """Whether the client, once it has started, has shown that it runs our hooks."""
        return os.path.lexists(self._hooks_mark)

    def _hook(self, request: ControlRequest) -> Mapping[str, Any]:
        return self._answer(hook.parse_event(request.body), request.has_left)

    def answer_changed(self, event: hook.HookEvent) -> Mapping[str, Any]:
        """For a call whose input another hook has replaced."""
        return self._answer({**event, "tool_use_id": f"{event.get('tool_use_id')}{_CHANGED}"}, lambda: False)

    def _answer(self, event: hook.HookEvent, has_left: Callable[[], bool]) -> Mapping[str, Any]:
        name, run = str(event.get("tool_name")), self.run
        if name.startswith(self._prefixes) or name in hook.RESOURCE_TOOLS:
            is_needed = run.policy.hooks_servers or event.get("agent_id") is not None
            event = _without_prefix(hook.in_workspace(event, run.workspace))
            return (run.backend.answer(self._parkable(event), has_left) if is_needed else None) or {}
        self.hooked.add(str(event.get("tool_use_id")))
        workspace = replace(run.workspace, in_tmp=run.sandbox.in_tmp) if run.sandbox else run.workspace
        event = _without_prefix(hook.in_workspace(event, workspace))
        arguments = event["tool_input"] if isinstance(event.get("tool_input"), dict) else {}
        if name.startswith(MCP_PREFIX):
            event = hook.refused(event, "ungated", f"{name} has no proxy; add its server to the MCP config")
        elif reason := run.protected.touched_by(event) or run.breach():
            event = hook.refused(event, "protected", reason)
        elif name == "Skill" and run.policy.enforced and MENTION.search(str(arguments.get("args", ""))):
            event = hook.refused(event, "ungated", "`@` would read a file with no tool call; name the file without it")
        output = run.backend.answer(self._parkable(event), has_left) or {}
        if not hook.lets_run(output):
            return output
        if name == "WebFetch" and run.sandbox:
            run.sandbox.allow_fetch(str(arguments.get("url")))
        if name == "Agent" and output and self._project and arguments.get("subagent_type") in self._project.agents:
            renamed = arguments | {"subagent_type": PREFIX + arguments["subagent_type"]}
            return {"hookSpecificOutput": output["hookSpecificOutput"] | {"updatedInput": renamed}}
        return output

    def _parkable(self, event: hook.HookEvent) -> hook.HookEvent:
        """The client cannot put off a sub-agent's call."""
        if not self.parks or event.get("agent_id") is not None:
            return event
        return hook.parkable(event, *self._server_and_tool(str(event.get("tool_name"))))

    def _server_and_tool(self, name: str) -> tuple[str | None, str]:
        prefix = max((prefix for prefix in self._names if name.startswith(prefix)), key=len, default="")
        return self._names.get(prefix), name.removeprefix(prefix)

    def ended(self, use_id: str, outcome: Outcome, result: object) -> None:
        """A call that reached the hook has returned."""
        if use_id + _CHANGED in self.hooked:
            self.ended(use_id + _CHANGED, outcome, result)
            outcome = "refused"
        self.hooked.discard(use_id)
        self.run.backend.ended(use_id, outcome, None if outcome == "refused" else result)

    def record_refusal(self, use: Mapping[str, Any], reason: str, context: Mapping[str, Any]) -> None:
        """For a tool use that the client turned down before any gate saw it."""
        # Read as the hook would have, so that what is not plain JSON is recorded as malformed.
        use = hook.parse_event(json.dumps(use).encode())
        server, tool = self._server_and_tool(str(use.get("name")))
        event = {"tool_name": tool, "tool_input": use.get("input"), **context}
        event = _without_prefix(hook.in_workspace(event, self.run.workspace))
        protected = None if server else self.run.protected.touched_by(event)
        code, reason = ("protected", protected) if protected else ("client_refused", reason)
        self.run.backend.answer(hook.refused(event, code, reason, server=server))


def _without_prefix(event: dict[str, Any]) -> dict[str, Any]:
    """Grants and records call the project's skills and sub-agents by their own names."""
    key, arguments = _NAMED_BY.get(str(event.get("tool_name"))), event.get("tool_input")
    if isinstance(arguments, dict) and isinstance(arguments.get(key), str):
        event["tool_input"] = arguments | {key: arguments[key].removeprefix(PREFIX)}
    if isinstance(event.get("agent_type"), str):
        event["agent_type"] = event["agent_type"].removeprefix(PREFIX)
    return event


def _milliseconds(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    return int(text) if re.fullmatch("[0-9]{1,15}", text) else None
