"""Keeps the built-in file tools away from the gate's own files, in every mode."""

import os
import re
from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from daemon_runtime.policy.builtins import COMMAND_TOOLS
from daemon_runtime.policy.calls import BUILTIN, Call, FileUse, Workspace
from daemon_runtime.policy.file_calls import file_targets
from daemon_runtime.policy.files import escape, normalize

_DEEPEST_FOLDER = 64


class ProtectedFiles:
    def __init__(self, paths: Iterable[str | Path]) -> None:
        """/proc is always among them: it shows every process's environment."""
        spellings = (resolve(path) for path in (*paths, "/proc") for resolve in (os.path.abspath, os.path.realpath))
        self.paths = list(dict.fromkeys(map(Path, spellings)))

    def touched_by(self, event: Mapping[str, Any], *, above: bool = False) -> str | None:
        """Why the PreToolUse event's call must not run. With `above`, nor may a search of a folder that holds one."""
        if not isinstance(arguments := event.get("tool_input"), dict):
            return None
        workspace = Workspace(str(event.get("cwd") or "/"), os.path.expanduser("~"))
        call = Call(BUILTIN, str(event.get("tool_name")), arguments, kind="builtin", workspace=workspace)
        return self.refusal(call, above=above)

    def refusal(self, call: Call, *, above: bool = False) -> str | None:
        """The same for a built-in's call."""
        workspace = call.workspace or Workspace("/", os.path.expanduser("~"))
        cwd = call.cwd or workspace.folder
        for target in file_targets(call.name, call.arguments, _redirections(call), cwd=cwd, home=workspace.home):
            # A link in /proc leads out of it, so the spelling counts too.
            spellings = (resolve(it) for it in target.readings for resolve in (normalize, os.path.realpath))
            for path, protected in product(map(Path, dict.fromkeys(spellings)), self.paths):
                encloses = above and target.access == "search" and protected.is_relative_to(path)
                if encloses or _is_inside(path, protected):
                    return f"{protected} is closed to agents' file tools; use another path"
        return None

    def deny_rules(self) -> list[str]:
        return deny_rules(escape(str(path)) for path in self.paths)


def deny_rules(globs: Iterable[str]) -> list[str]:
    """Absolute globs as the client's own rules, which also keep their files out of a search of the folder above."""
    patterns = ["/" + re.sub(r"\[([*?\[])\]|(\\)", r"\\\1\2", glob) for glob in globs]
    return [f"{tool}({pattern}{tail})" for tool in ("Read", "Edit") for pattern in patterns for tail in ("", "/**")]


def _redirections(call: Call) -> list[FileUse]:
    command = call.arguments.get("command")
    if call.name not in COMMAND_TOOLS or not isinstance(command, str) or not ("<" in command or ">" in command):
        return []
    from daemon_runtime.policy.shell.parser import parse_command_line  # few calls need the grammar

    # Scripts read the likes of /proc/cpuinfo, and only the sandbox can keep a shell from the rest.
    return [use for use in parse_command_line(command).files if not use.path.startswith("/proc/")]


def _is_inside(path: Path, protected: Path) -> bool:
    if path.is_relative_to(protected):
        return True
    # A hard link, or another letter case on macOS.
    return any(_is_same(folder, protected) for folder in (path, *path.parents[-_DEEPEST_FOLDER:]))


def _is_same(left: Path, right: Path) -> bool:
    try:
        return left.samefile(right)
    except OSError:
        return False
