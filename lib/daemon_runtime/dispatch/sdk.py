"""The same gate for those who drive `claude` through `claude-agent-sdk`.

The SDK starts a script of ours in the client's place, which lends its standard streams to this process. The client
is then started and watched here, as under `dispatch`.
"""

import json
import logging
import os
import shlex
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.terminal import printable
from daemon_runtime.dispatch import hook
from daemon_runtime.dispatch.arguments import check_flag, check_subagents, checked_arguments
from daemon_runtime.dispatch.control_socket import ControlRequest, ControlSocket
from daemon_runtime.dispatch.gated_run import GatedRun
from daemon_runtime.dispatch.launch import Launch
from daemon_runtime.dispatch.processes import end_run
from daemon_runtime.dispatch.run import find_claude
from daemon_runtime.dispatch.sandbox.attach import exit_status
from daemon_runtime.dispatch.supervisor import Supervisor
from daemon_runtime.gate.only import Only
from daemon_runtime.mcp.config import ConfigSource

if TYPE_CHECKING:
    from claude_agent_sdk import ClaudeAgentOptions

# The SDK's options that stand for a flag which dispatch may refuse.
_FLAGS = {
    "mcp_servers": "--mcp-config",
    "strict_mcp_config": "--mcp-config",
    "plugins": "--plugin-dir",
    "settings": "--settings",
    "setting_sources": "--setting-sources",
    "tools": "--tools",
    "allowed_tools": "--allowedTools",
    "skills": "--allowedTools",
    "sandbox": "--allowedTools",
    "permission_mode": "--permission-mode",
    "permission_prompt_tool_name": "--permission-prompt-tool",
    "can_use_tool": "--permission-prompt-tool",
}
_SDK_SETS = ("CLAUDE_", "TRACEPARENT", "TRACESTATE")
_STOPPED = 3


@contextmanager
def sdk_options(
    subject: str, mcp_config: ConfigSource | None = None, *, gateway: str | None = None, grant_id: str | None = None,
    only: Only | None = None, no_sandbox: bool = False, **options: Any,
) -> Iterator["ClaudeAgentOptions"]:  # fmt: skip
    """Options that work inside the `with` block. `options` are your own, such as `model`, `cwd` or `env`.

    A revocation, or leaving the block, ends every process that was started with them.
    """
    try:
        import claude_agent_sdk
    except ImportError:
        raise InputError("the package claude-agent-sdk is missing; install it with pip") from None
    environ = {**os.environ, **options.pop("env", {})}
    bundled = Path(claude_agent_sdk.__file__).with_name("_bundled") / "claude"
    program = find_claude(options.get("cli_path") or (bundled if bundled.exists() else "claude"), environ)
    with GatedRun(
        subject, mcp_config=mcp_config, gateway=gateway, grant_id=grant_id, cwd=options.get("cwd"), timeout=None,
        only=only, no_sandbox=no_sandbox, environ=environ, claude=program,
    ) as run:  # fmt: skip
        if run.policy.enforced:
            # As with the flags that these stand for.
            options.pop("allowed_tools", None)
            if options.get("permission_mode") != "plan":
                options.pop("permission_mode", None)
        _check(options, run.policy.enforced)
        launch = Launch(run, starts_once=False)
        # The SDK lays these over its own environment, so a variable can be emptied but not removed.
        variables = dict.fromkeys(os.environ, "") | run.environ | launch.pinned
        control = ControlSocket(run.runtime / "sdk", {"client": partial(_run_client, launch, program, variables)})
        (script := run.folder / "claude").write_text(
            f'#!/bin/sh\nexec {shlex.join([*run.client_script, control.path, "client"])} "$@"\n'
        )
        script.chmod(0o700)
        options |= {
            "cli_path": script,
            "mcp_servers": str(launch.config_path),
            "strict_mcp_config": True,
            "settings": str(launch.settings_path),
            "env": variables,
            "hooks": _judging_changes(options.get("hooks"), launch),
        }
        if run.policy.enforced:
            options |= {"setting_sources": [], "permission_mode": "dontAsk", "verbatim_prompts": True}
        left = threading.Event()
        watcher = threading.Thread(target=_watch, args=(run, left), name="grantgate-watch", daemon=True)
        watcher.start()
        try:
            with closing(control):
                yield claude_agent_sdk.ClaudeAgentOptions(**options)
        finally:
            left.set()
            watcher.join()
            end_run(run.id)
            for note in run.notes():
                logging.getLogger(__name__).warning("grantgate: %s", printable(note))


def _run_client(launch: Launch, program: str, given: Mapping[str, str], request: ControlRequest) -> int:
    arguments, variables = json.loads(request.body)
    stdin, stdout, stderr = request.descriptors
    added = {
        name: value for name, value in variables.items() if value != given.get(name) and name.startswith(_SDK_SETS)
    }
    cancel, output = threading.Event(), open(stdout, "wb", closefd=False)  # noqa: SIM115

    def forward(line: bytes) -> None:
        with suppress(BrokenPipeError):
            output.write(line + b"\n")
            output.flush()

    try:
        command = [program, *arguments, *launch.flags]
        with (
            launch.start(command, added, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr) as process,
            request.on_leaving(cancel.set),
        ):
            _, problem = Supervisor(launch, process, None, forward).supervise(None, cancel)
    except GrantgateError as error:
        problem = str(error)
    if not problem:
        return exit_status(process.returncode)
    if not cancel.is_set():
        os.write(stderr, f"grantgate: {problem}\n".encode(errors="replace"))
    return _STOPPED


def _judging_changes(hooks: Mapping[str, Any] | None, launch: Launch) -> Mapping[str, Any] | None:
    """Hooks run side by side, so ours never sees the input that one of the orchestrator's puts in a call's place."""

    async def judged(callback: Any, event: Mapping[str, Any], *rest: Any) -> Any:
        output = await callback(event, *rest)
        changed = ((output or {}).get("hookSpecificOutput") or {}).get("updatedInput")
        if changed is None or changed == event.get("tool_input") or hook.denial_reason(output):
            return output
        verdict = await anyio.to_thread.run_sync(launch.answer_changed, {**event, "tool_input": changed})
        return verdict if hook.denial_reason(verdict) else output

    if not hooks:
        return hooks
    import anyio.to_thread

    matchers = [replace(it, hooks=[partial(judged, one) for one in it.hooks]) for it in hooks.get("PreToolUse", ())]
    return {**hooks, "PreToolUse": matchers}


def _check(options: dict[str, Any], enforced: bool) -> None:
    for name in sorted(options.keys() & _FLAGS.keys()):
        check_flag(_FLAGS[name], enforced=enforced, spelled=name)
    extra = options.get("extra_args") or {}
    words = {name: f"--{name}" + ("" if it is None else f"={it}") for name, it in extra.items()}
    options["extra_args"] = {
        name: it for name, it in extra.items() if checked_arguments([words[name]], enforced=enforced)
    }
    agents = options.get("agents") or {}
    check_subagents({name: {k: v for k, v in vars(agent).items() if v is not None} for name, agent in agents.items()})


def _watch(run: GatedRun, left: threading.Event) -> None:
    """For what an earlier client left running. A client that still runs has its own supervisor."""
    while not left.wait(1):
        if run.stop_reason():
            end_run(run.id)
