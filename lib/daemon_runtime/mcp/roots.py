"""Which of a client's roots reach an enforced agent's server. Some servers swap their own folders for them."""

import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from daemon_runtime.mcp.requests import META_PREFIX, Message, member
from daemon_runtime.policy.calls import Workspace
from daemon_runtime.policy.decider import Decider

# The folder after one of these is where the server's own code is.
_LAUNCHER_FLAGS = ("--directory", "--project", "--prefix", "--cwd", "--from", "-C")
_MOST_ROOTS = 1000


def is_about_roots(method: str | None) -> bool:
    return method in ("roots/list", "notifications/roots/list_changed")


class Roots:
    """Without a workspace the client may be on another machine, so none of its paths can be judged, and none passes."""

    def __init__(self, workspace: Workspace | None = None, command: Sequence[str] = (), cwd: str | None = None) -> None:
        self._workspace, self._command, self._cwd = workspace, command, cwd

    def are_withheld(self, decider: Decider) -> bool:
        return self._workspace is None and decider.mode == "enforced"

    def narrow_request(self, params: Message, decider: Decider) -> None:
        if self.are_withheld(decider):
            for declared in (params.get("capabilities"), member(params, "_meta", META_PREFIX + "clientCapabilities")):
                if type(declared) is dict:
                    declared.pop("roots", None)
        if type(answers := params.get("inputResponses")) is dict:
            for answer in answers.values():
                self.narrow_answer(answer, decider)

    def narrow_answer(self, answer: Any, decider: Decider) -> None:
        if type(answer) is dict and decider.mode == "enforced":
            # Go's JSON readers ignore case.
            for key in [key for key in answer if key.casefold() == "roots" and answer[key]]:
                answer[key] = self.inside(answer[key], decider)

    def inside(self, roots: Any, decider: Decider) -> list[Message]:
        """Each by its real path, so that the server takes the folder that was judged."""
        if self._workspace is None or type(roots) is not list:
            return []
        from urllib.parse import quote

        from daemon_runtime.policy.files import SYSTEM_PATHS, PathGlobs, is_inside

        view = decider.confinement(self._workspace).view
        denied, own = PathGlobs(view.deny), self._own_folders()
        granted = [] if view.problem else [folder for folder in view.read if folder not in SYSTEM_PATHS]
        kept = []
        for root in roots[:_MOST_ROOTS]:
            path = _real_path(member(root, "uri"))
            is_granted = path and any(is_inside(path, folder) for folder in granted) and not denied.match(path)
            if is_granted and (not own or any(is_inside(path, folder) for folder in own)):
                name = {"name": root["name"]} if type(root.get("name")) is str else {}
                kept.append({"uri": f"file://{quote(os.fsencode(path))}", **name})
        return kept

    def _own_folders(self) -> list[str]:
        """Those that the server was started on, beyond which no root may take it."""
        words = [word for before, word in pairwise(self._command) if before not in _LAUNCHER_FLAGS]
        values = [
            it.partition("=")[2] if it.startswith("-") else it for it in words if not it.startswith(_LAUNCHER_FLAGS)
        ]
        paths = (os.path.join(self._cwd or "", os.path.expanduser(value)) for value in values if value)
        return [os.path.realpath(path) for path in paths if os.path.isdir(path)]


def _real_path(uri: Any) -> str:
    from urllib.parse import unquote

    if type(uri) is not str or not uri.startswith(("file:///", "file://localhost/")):
        return ""
    try:
        return os.path.realpath(unquote(uri.removeprefix("file://").removeprefix("localhost")))
    except (OSError, ValueError):
        return ""
