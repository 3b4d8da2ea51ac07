"""Runs any agent program under a grant: confined as `claude` is, and handed a config of gated servers."""

import json
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from msgspec import Struct

from daemon_runtime.base import environment
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.dispatch.gated_run import DAY_SECONDS, GatedRun
from daemon_runtime.dispatch.processes import end_run
from daemon_runtime.dispatch.sandbox.attach import exit_status
from daemon_runtime.dispatch.supervisor import Ending, interruption
from daemon_runtime.policy.builtins import claude_spelling
from daemon_runtime.store.protocol import Record

PLACEHOLDER = "{mcp_config}"


class CommandResult(Struct, frozen=True):
    ending: Ending
    exit_status: int
    problem: str | None
    denied: list[Record]


class AgentCommand:
    """`signal` may be called from a signal handler, while `run` waits."""

    def __init__(self, run: GatedRun, command: Sequence[str]) -> None:
        if not command:
            raise InputError("there is no command; give it after --")
        self._run = run
        self._process: subprocess.Popen[bytes] | None = None
        search_path = run.environ.get("PATH")
        name = os.path.join(run.workspace.folder, command[0]) if "/" in command[0] else command[0]
        if not (program := shutil.which(name, path=search_path)):
            raise InputError(f"there is no program `{command[0]}`; install it, or give its path")
        entries = run.server_entries()
        self._config = str(run.write_config(entries))
        arguments = [word.replace(PLACEHOLDER, self._config) for word in command[1:]]
        self._command = [os.path.abspath(program)]
        if Path(program).name == "codex":
            self._command += _codex_flags(entries)
            if run.sandbox and not run.policy.offers("WebSearch"):
                # It would offer the search in every request, and the proxy would refuse them all.
                self._command += ["--config", 'web_search="disabled"']
        self._command += arguments

    def run(self, timeout: float | None, cancel: threading.Event, **streams: Any) -> CommandResult:
        run = self._run
        with run.start(self._command, {environment.MCP_CONFIG: self._config}, **streams) as self._process:
            try:
                ending, problem = self._watch(self._process, timeout, cancel)
            finally:
                end_run(run.id, self._process.pid)
        if not problem and (problem := run.breach()):
            ending = "revoked"
        denied: list[Record] = []
        with suppress(GrantgateError):
            denied = [call for call in run.backend.calls() if call.get("result") != "allowed"]
        return CommandResult(ending, exit_status(self._process.wait()), problem, denied)

    def _watch(
        self, process: "subprocess.Popen[bytes]", timeout: float | None, cancel: threading.Event
    ) -> tuple[Ending, str | None]:
        started = time.monotonic()
        (waiter := threading.Thread(target=process.wait, daemon=True)).start()
        while True:
            waiter.join(self._run.backend.check_seconds)
            if not waiter.is_alive():
                return "finished", None
            if ending := interruption(started, timeout, cancel):
                return ending
            if reason := self._run.stop_reason():
                return "revoked", reason

    def signal(self, number: int) -> None:
        """Passes on what a terminal would have sent: the command has a session of its own."""
        if self._process:
            with suppress(psutil.Error, OSError, IndexError):
                # Below bubblewrap, and the first process of its namespace.
                top = psutil.Process(self._process.pid)
                os.killpg(os.getpgid((top.children()[0].children()[0] if self._run.sandbox else top).pid), number)


def _codex_flags(entries: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Codex reads no `mcpServers` file. The proxy decides, and may wait for a person, so Codex need not ask."""
    flags = []
    for name, entry in entries.items():
        fields = {key: entry[key] for key in ("command", "args", "url") if key in entry}
        if entry.get("headers"):
            raise InputError("Codex would show the run's token on its command line; leave `--no-sandbox` out")
        fields |= {"default_tools_approval_mode": "approve", "tool_timeout_sec": DAY_SECONDS}
        table = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items())
        flags += ["--config", f"mcp_servers.{claude_spelling(name)}={{{table}}}"]
    return flags
