"""Follows the events that `claude` prints, for what only they can tell."""

from collections.abc import Iterator, Mapping
from typing import Any

from daemon_runtime.base.terminal import printable
from daemon_runtime.dispatch import hook
from daemon_runtime.dispatch.launch import Launch

StreamEvent = dict[str, Any]

_NO_HOOKS = (
    "claude does not run this dispatch's hooks, so its built-in tools would be outside the gate;"
    " look for `disableAllHooks` or `allowManagedHooksOnly` in its managed settings"
)


def _objects(value: object) -> Iterator[dict[str, Any]]:
    return (item for item in (value if isinstance(value, list) else ()) if isinstance(item, dict))


class Transcript:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._uses: dict[str, Mapping[str, Any]] = {}
        self._context: dict[str, Any] = {}
        self.result: StreamEvent = {}
        self.failed_servers: list[str] = []
        self.breach: str | None = None
        """Why the gate cannot be relied on in this run."""

    def take(self, event: StreamEvent) -> None:
        kind, message = event.get("type"), event.get("message")
        if kind == "system" and event.get("subtype") == "init":
            self._started(event)
        elif kind == "result":
            self.result = event
        for block in _objects(message.get("content") if isinstance(message, dict) else None):
            if block.get("type") == "tool_use":
                self._uses[str(block.get("id"))] = block
            elif block.get("type") == "tool_result":
                self._returned(block, event)

    def _started(self, event: StreamEvent) -> None:
        if isinstance(session := event.get("session_id"), str) and session != self._context.get("session_id"):
            self.breach = self.breach or self._launch.session_started(session)
        self._context = {key: event.get(key) for key in ("cwd", "session_id")}
        failed = [it for it in _objects(event.get("mcp_servers")) if it.get("status") not in ("connected", "pending")]
        self.failed_servers = [str(it.get("name")) for it in (*failed, *_objects(event.get("mcp_server_errors")))]
        # A stand-in for the client, as an orchestrator's tests may use, names no version and has no tools.
        if "claude_code_version" in event:
            if self._launch.starts_once:
                # It has read the config for good, and a shell should not find the proxies' tickets there.
                self._launch.config_path.unlink(missing_ok=True)
            if not self._launch.hooks_run:
                self.breach = _NO_HOOKS

    def _returned(self, block: Mapping[str, Any], event: StreamEvent) -> None:
        use_id, failed = str(block.get("tool_use_id")), block.get("is_error")
        # A resumed run returns a call whose start it does not show.
        use = self._uses.pop(use_id, None) or {"id": use_id}
        if use_id in self._launch.hooked:
            rejected = _permission(use, event).get("decision") == "reject"
            self._launch.ended(use_id, "refused" if rejected else "error" if failed else "ok", block.get("content"))
        elif "name" not in use:
            return
        elif (
            not failed
            and not hook.is_for_server(str(use["name"]))
            and _permission(use, event).get("source") == "config"
        ):
            self.breach = _NO_HOOKS
        elif failed and not _reached_proxy(use, event):
            said = str(block.get("content")).removeprefix("<tool_use_error>").removesuffix("</tool_use_error>")
            self._launch.record_refusal(use, f"claude turned it down by itself: {printable(said[:300])}", self._context)


def _reached_proxy(use: Mapping[str, Any], event: StreamEvent) -> bool:
    """Goes by the client's own notes on the result, never by its text, which a server may have written."""
    name = str(use.get("name"))
    if not hook.is_for_server(name):
        return False
    if permission := _permission(use, event):
        return permission.get("decision") != "reject"
    return _notes(use, event).get("call_ended") != "target_unavailable"


def _notes(use: Mapping[str, Any], event: StreamEvent) -> dict[str, Any]:
    return next((it for it in _objects(event.get("tool_result_meta")) if it.get("id") == use.get("id")), {})


def _permission(use: Mapping[str, Any], event: StreamEvent) -> dict[str, Any]:
    return next(_objects([_notes(use, event).get("permission_decision")]), {})
