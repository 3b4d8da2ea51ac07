"""Keeps the built-in file tools away from the gate's own files, in every mode."""

import os
import re
from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from daemon_runtime.policy.calls import FileUse
from daemon_runtime.policy.file_calls import file_targets
from daemon_runtime.policy.file_calls import path_arguments as path_arguments
from daemon_runtime.policy.files import escape, normalize

_DEEPEST_FOLDER = 64


class ProtectedFiles:
    def __init__(self, paths: Iterable[str | Path]) -> None:
        """/proc is always among them: it shows every process's environment."""
        spellings = (resolve(path) for path in (*paths, "/proc") for resolve in (os.path.abspath, os.path.realpath))
        self.paths = list(dict.fromkeys(map(Path, spellings)))

    def touched_by(self, event: Mapping[str, Any], uses: Iterable[FileUse] = (), *, above: bool = False) -> str | None:
        """Why the PreToolUse event's call must not run. With `above`, nor may a search of a folder that holds one."""
        arguments, cwd = event.get("tool_input"), str(event.get("cwd") or "/")
        if not isinstance(arguments, Mapping):
            return None
        for target in file_targets(str(event.get("tool_name")), arguments, uses, cwd=cwd, home=os.path.expanduser("~")):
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
