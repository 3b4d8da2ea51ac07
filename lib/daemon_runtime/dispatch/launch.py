"""All that one gated `claude` needs around it, whoever starts it: its config, its settings and its variables."""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from math import ceil, inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch import control_client, hook
from daemon_runtime.dispatch.admission import identity_variables
from daemon_runtime.dispatch.backend import LocalBackend
from daemon_runtime.dispatch.control_socket import ControlSocket
from daemon_runtime.dispatch.variables import for_agent
from daemon_runtime.dispatch.watchdog import watchdog
from daemon_runtime.gate.guard_files import ProtectedFiles
from daemon_runtime.home import Home
from daemon_runtime.mcp.config import SERVERS, read_config
from daemon_runtime.policy.builtins import MCP_PREFIX, claude_spelling
from daemon_runtime.policy.subject import checked_subject

if TYPE_CHECKING:
    from daemon_runtime.dispatch.gateway import GatewayBackend

_DAY_SECONDS = 24 * 3600
# A token outlasts its run's timeout, and a hook its prompt, by this much.
_MARGIN_SECONDS = 60
# What a call gets beside its prompt, where the user has set no limit.
_CALL_MS, _SILENCE_MS = _DAY_SECONDS * 1000, 1800 * 1000
# A longer timer overflows in the client, and fires at once.
_LONGEST_MS = 2**31 - 1
_IDLE_TIMEOUT = "CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT"
_TOOL_SEARCH = "ENABLE_TOOL_SEARCH"
# The first two drop hooks in silence. The last would add an account's own servers.
_SWITCHES = {"CLAUDE_CODE_SIMPLE": "0", "CLAUDE_CODE_SAFE_MODE": "0", "ENABLE_CLAUDEAI_MCP_SERVERS": "false"}


def _tool_prefix(server_key: str) -> str:
    return f"{MCP_PREFIX}{claude_spelling(server_key)}__"


class Launch:
    """Raises before anything starts if the subject, the config or the gateway will not do."""

    def __init__(
        self, subject: str, *, mcp_config: str | Path | None, gateway: str | None, grant_id: str | None,
        timeout: float | None, environ: Mapping[str, str],
    ) -> None:  # fmt: skip
        if gateway is not None and mcp_config is not None:
            raise InputError("a gateway brings its own servers; give either an MCP config or a gateway")
        if timeout is not None and not 0 < timeout < inf:
            raise InputError(f"the timeout cannot be {timeout}; give a number of seconds above 0")
        subject, lifetime = checked_subject(subject), (timeout or _DAY_SECONDS) + _MARGIN_SECONDS
        servers = {} if mcp_config is None else read_config(mcp_config)
        home = Home.from_environment(environ)
        self._files = ProtectedFiles([home.path, *filter(None, [mcp_config])])
        self.hooked: set[str] = set()
        """The ids of the tool uses that have reached the hook."""
        with ExitStack() as stack:
            self.backend: LocalBackend | GatewayBackend
            if gateway is None:
                self.backend = LocalBackend(subject, grant_id, servers, lifetime, environ)
            else:
                from daemon_runtime.dispatch import gateway as remote  # httpx is slow to import

                self.backend = remote.GatewayBackend(gateway, subject, grant_id, lifetime, environ)
            stack.callback(self.backend.close)
            self.policy, self.run_id = self.backend.policy, self.backend.claim.run_id or ""
            # In the home, where no agent's file tools reach.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=home.folder("runs"))))
            self.config_path, self.settings_path = folder / "mcp.json", folder / "settings.json"
            self._hooks_mark = folder / "hooks-run"
            control = stack.enter_context(closing(ControlSocket({"hook": self._answer, "server": self._hand_over})))
            stack.enter_context(watchdog(self.run_id, str(folder), os.path.dirname(control.path)))
            entries = dict(self.backend.server_entry(name, control.path) for name in self.policy.servers)
            self._prefixes = tuple(map(_tool_prefix, entries))
            self._names = {_tool_prefix(name): name for name in self.policy.servers}
            self._names |= {_tool_prefix(server.alias or name): name for name, server in servers.items()}
            pinned = self._pinned_variables(home, environ)
            self.environ = for_agent(environ, servers.values()) | pinned
            usual_ms = _milliseconds(environ, "MCP_TOOL_TIMEOUT") or _CALL_MS
            for entry in entries.values():
                entry["timeout"] = self._with_consent(entry.get("timeout") or usual_ms)
            _write(self.config_path, {SERVERS: entries})
            # A copy, which an agent that may write to our own source still cannot change.
            script = shutil.copyfile(control_client.__file__, folder / "hook.py")
            _write(self.settings_path, self._settings([sys.executable, "-I", "-S", str(script), control.path], pinned))
            self._stack = stack.pop_all()

    def _with_consent(self, milliseconds: float) -> int:
        return min(ceil(milliseconds + self.backend.consent_seconds * 1000), _LONGEST_MS)

    def _pinned_variables(self, home: Home, environ: Mapping[str, str]) -> dict[str, str]:
        """These are also in our settings, which outrank a project's and a user's."""
        tools, silence_ms = self.policy.tools(), _milliseconds(environ, _IDLE_TIMEOUT)
        may_search = tools is None or "ToolSearch" in tools
        return {
            **identity_variables(self.backend.claim),
            **_SWITCHES,
            environment.HOME: str(home.path),
            environment.DISPATCHED: self.run_id,
            # Else the client hides MCP tools from the model until it calls ToolSearch.
            _TOOL_SEARCH: (may_search and environ.get(_TOOL_SEARCH)) or "false",
            # On this limit the client gives up without a cancellation, so a late approval would still run the call.
            _IDLE_TIMEOUT: "0" if silence_ms == 0 else str(self._with_consent(silence_ms or _SILENCE_MS)),
        }

    def _settings(self, hook_command: list[str], pinned: Mapping[str, str]) -> dict[str, Any]:
        seconds = self._with_consent(_MARGIN_SECONDS * 1000) // 1000
        gate = {"type": "command", "command": f"{shlex.join(hook_command)} || exit 2", "timeout": seconds}
        mark = {"type": "command", "command": f": > {shlex.quote(str(self._hooks_mark))}"}
        # Our servers' tools meet their proxies instead.
        matcher = f"^(?!{'|'.join(self._prefixes)}).*" if self._prefixes else "*"
        # Built-ins are not among these: should the hook fail in a new way, they stay unapproved.
        approved = [f"{prefix}*" for prefix in self._prefixes]
        return {
            "disableAllHooks": False,
            "hooks": {
                "PreToolUse": [{"matcher": matcher, "hooks": [gate | {"onFailure": "block"}]}],
                "SessionStart": [{"hooks": [mark]}],
            },
            "permissions": {"allow": approved if self.policy.enforced else [], "deny": self._files.deny_rules()},
            "env": pinned,
        }

    @property
    def hooks_run(self) -> bool:
        """Whether the client, once it has started, has shown that it runs our hooks."""
        return self._hooks_mark.exists()

    def _hand_over(self, ticket: bytes, has_left: Callable[[], bool]) -> Mapping[str, Any] | None:
        return self.backend.hand_over(ticket.decode(errors="replace"))

    def _answer(self, body: bytes, has_left: Callable[[], bool]) -> Mapping[str, Any]:
        event = hook.parse_event(body)
        name = str(event.get("tool_name"))
        if name.startswith(self._prefixes) or name in hook.RESOURCE_TOOLS:
            return {}
        self.hooked.add(str(event.get("tool_use_id")))
        if name.startswith(MCP_PREFIX):
            event = hook.refused(event, "ungated", f"{name} has no proxy; add its server to the MCP config")
        elif reason := self._files.touched_by(event):
            event = hook.refused(event, "protected", reason)
        return self.backend.answer(event, has_left) or {}

    def record_refusal(self, use: Mapping[str, Any], reason: str, cwd: object) -> None:
        """For a tool use that the client turned down before any gate saw it."""
        # Read as the hook would have, so that what is not plain JSON is recorded as malformed.
        use = hook.parse_event(json.dumps(use).encode())
        name = str(use.get("name"))
        prefix = max((prefix for prefix in self._names if name.startswith(prefix)), key=len, default="")
        event = {"tool_name": name.removeprefix(prefix), "tool_input": use.get("input"), "cwd": cwd}
        protected = None if prefix else self._files.touched_by(event)
        code, reason = ("protected", protected) if protected else ("client_refused", reason)
        self.backend.answer(hook.refused(event, code, reason, server=self._names.get(prefix)), lambda: False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()


def _milliseconds(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    return int(text) if re.fullmatch("[0-9]{1,15}", text) else None


def _write(path: Path, content: Mapping[str, Any]) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        json.dump(content, file)
