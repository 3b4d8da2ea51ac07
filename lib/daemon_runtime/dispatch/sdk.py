"""The same gate for those who drive `claude` through `claude-agent-sdk`."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch.arguments import check_flag, check_subagents, checked_arguments
from daemon_runtime.dispatch.launch import Launch
from daemon_runtime.dispatch.processes import end_run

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


@contextmanager
def sdk_options(
    subject: str, mcp_config: str | Path | None = None, *, gateway: str | None = None, grant_id: str | None = None,
    **options: Any,
) -> Iterator["ClaudeAgentOptions"]:  # fmt: skip
    """Options that work inside the `with` block. `options` are your own, such as `model`, `cwd` or `env`.

    A revocation, or leaving the block, ends every process that was started with them.
    """
    try:
        from claude_agent_sdk import ClaudeAgentOptions
    except ImportError:
        raise InputError("the package claude-agent-sdk is missing; install it with pip") from None
    environ = {**os.environ, **options.pop("env", {})}
    launch = Launch(subject, mcp_config=mcp_config, gateway=gateway, grant_id=grant_id, timeout=None, environ=environ)
    with launch:
        _check(options, launch.policy.enforced)
        options |= {
            "mcp_servers": str(launch.config_path),
            "strict_mcp_config": True,
            "settings": str(launch.settings_path),
            # The SDK lays these over its own environment, so a variable can be emptied but not removed.
            "env": dict.fromkeys(os.environ, "") | launch.environ,
        }
        if launch.policy.enforced:
            # Ungranted built-ins stay on offer: we see no events here, so only the hook can record a try at one.
            options |= {"setting_sources": [], "permission_mode": "dontAsk", "verbatim_prompts": True}
        left = threading.Event()
        watcher = threading.Thread(target=_watch, args=(launch, left), name="grantgate-watch", daemon=True)
        watcher.start()
        try:
            yield ClaudeAgentOptions(**options)
        finally:
            left.set()
            watcher.join()
            end_run(launch.run_id)


def _check(options: Mapping[str, Any], enforced: bool) -> None:
    for name in sorted(options.keys() & _FLAGS.keys()):
        check_flag(_FLAGS[name], enforced=enforced, spelled=name)
    checked_arguments(
        [f"--{name}" + ("" if it is None else f"={it}") for name, it in (options.get("extra_args") or {}).items()],
        enforced=enforced,
    )
    agents = options.get("agents") or {}
    check_subagents({name: {k: v for k, v in vars(agent).items() if v is not None} for name, agent in agents.items()})


def _watch(launch: Launch, left: threading.Event) -> None:
    while not left.wait(launch.backend.check_seconds):
        if launch.backend.stop_reason():
            end_run(launch.run_id)
            left.wait(1)
