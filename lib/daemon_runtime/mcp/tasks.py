"""Which of a server's tasks an agent may reach: those that its own requests were answered with.

A server that many agents share sees one client, so it cannot tell them apart. A task outlives its connection, so each
is noted in the home, in a file whose name is a digest and which holds the call that started the task.
"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from daemon_runtime.base import exact_json
from daemon_runtime.gate.gate import Gate
from daemon_runtime.mcp.requests import LISTEN, META_PREFIX, Message, member
from daemon_runtime.policy.calls import Call

LIST = "tasks/list"
NOTICES = ("notifications/tasks", "notifications/tasks/status")

_FOLDER = "tasks"
_KEPT_SECONDS = 30 * 86400
_SWEEP_SECONDS = 86400
_RELATED, _RELATED_IDS = META_PREFIX + "related-task", META_PREFIX + "relatedTaskIds"
_NOT_GIVEN = "this agent was not given that task; send the `taskId` that one of its own calls returned"
_NOT_GRANTED = "the call that started this task is no longer granted; an operator can grant it again"


class Tasks:
    def __init__(self, gate: Gate, server: str) -> None:
        self._gate, self._server = gate, server
        self._sweep_at = 0.0

    def _path(self, task_id: str) -> Path:
        caller = self._gate.decider().policy.identity
        name = exact_json.digest([caller.subject, caller.operator, self._server, task_id])
        return self._gate.location.home.path / _FOLDER / name

    def note(self, result: Message, call: Call | None) -> None:
        """Notes the task that `result` hands out, if any. Raises OSError."""
        task_id = result.get("taskId") if result.get("resultType") == "task" else member(result, "task", "taskId")
        if type(task_id) is not str:
            return
        path = self._path(task_id)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.write_bytes(exact_json.encode([call.kind, call.name] if call else []))
        if (now := time.time()) >= self._sweep_at:
            self._sweep_at = now + _SWEEP_SECONDS
            for other in path.parent.iterdir():
                with suppress(OSError):
                    if other.stat().st_mtime < now - _KEPT_SECONDS:
                        other.unlink()

    def _obstacle(self, task_id: Any, *, to_cancel: bool = False) -> str | None:
        try:
            origin = exact_json.decode(self._path(task_id).read_bytes()) if type(task_id) is str else None
        except (OSError, *exact_json.DECODE_ERRORS):
            origin = None
        if origin is None:
            return _NOT_GIVEN
        decider = self._gate.decider()
        is_granted = decider.shows(origin[0], self._server, origin[1]) if origin else decider.opens(self._server)
        return None if is_granted or to_cancel else _NOT_GRANTED

    def reaches(self, task_id: Any) -> bool:
        return self._obstacle(task_id) is None

    def refusal(self, method: str, params: Any) -> str | None:
        """Why a request that names tasks may not reach the server."""
        if method == LISTEN:
            ids = member(params, "notifications", "taskIds") or []
            return next(filter(None, map(self._obstacle, ids if type(ids) is list else [None])), None)
        if method.startswith("tasks/") and method != LIST:
            return self._obstacle(member(params, "taskId"), to_cancel=method == "tasks/cancel")
        return None

    def filtered(self, page: Message) -> Message:
        tasks = page["tasks"] if type(page.get("tasks")) is list else []
        return page | {"tasks": [task for task in tasks if self.reaches(member(task, "taskId"))]}

    def withhold_related(self, meta: Message) -> None:
        """Any request can say that it belongs to a task, and a server may then act on that task."""
        if _RELATED in meta and not self.reaches(member(meta, _RELATED, "taskId")):
            del meta[_RELATED]
        if (ids := meta.get(_RELATED_IDS)) is not None:
            meta[_RELATED_IDS] = list(filter(self.reaches, ids)) if type(ids) is list else []
