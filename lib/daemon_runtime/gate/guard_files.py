"""Keeps the built-in file tools away from the gate's own files, in every mode."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

_SEARCHES = ("Grep", "Glob")
# The system refuses a longer path, though the client may shorten one by dropping `.` and `..`.
_LONGEST_PATH = 4096
_DEEPEST_FOLDER = 64


class ProtectedFiles:
    def __init__(self, paths: Iterable[str | Path]) -> None:
        """/proc is always among them: it shows every process's environment."""
        spellings = (resolve(path) for path in (*paths, "/proc") for resolve in (os.path.abspath, os.path.realpath))
        self.paths = list(dict.fromkeys(map(Path, spellings)))

    def touched_by(self, event: Mapping[str, Any], *, above: bool = False) -> str | None:
        """Why the PreToolUse event's call must not run. With `above`, nor may a search of a folder that holds one."""
        for path in _named_paths(event):
            for protected in self.paths:
                encloses = above and event.get("tool_name") in _SEARCHES and protected.is_relative_to(path)
                if encloses or _is_inside(path, protected):
                    return f"{protected} is closed to agents' file tools; use another path"
        return None

    def deny_rules(self) -> list[str]:
        """The same as the client's own rules, which also keep these files out of a search of the folder above."""
        patterns = ["/" + re.sub(r"([\\*?\[\]])", r"\\\1", str(path)) for path in self.paths]
        return [f"{tool}({pattern}{tail})" for tool in ("Read", "Edit") for pattern in patterns for tail in ("", "/**")]


def path_arguments(arguments: Mapping[str, Any]) -> dict[str, str]:
    """`file_path`, `notebook_path`, `scriptPath` and the like, of any tool."""
    return {key: value for key, value in arguments.items() if key.lower().endswith("path") and isinstance(value, str)}


def _named_paths(event: Mapping[str, Any]) -> Iterator[Path]:
    arguments, folder = event.get("tool_input"), str(event.get("cwd") or "/")
    if not isinstance(arguments, Mapping):
        return
    named = list(path_arguments(arguments).values())
    if event.get("tool_name") in _SEARCHES:
        root = str(arguments.get("path") or "").strip() or "."
        pattern = str(arguments.get("pattern") or "") if event["tool_name"] == "Glob" else ""
        # A pattern may name a folder of its own.
        start, *rest = re.split(r"[*?\[{]", pattern, maxsplit=1)
        start = os.path.dirname(start) if rest else start
        named = [os.path.join(root, os.path.expanduser(start.replace("\0", "")))]
    for text in named:
        joined = os.path.join(folder, os.path.expanduser(text.replace("\0", "").strip())).replace("\0", "")
        # The client drops `..` before the system follows links, and a link in /proc leads out of it.
        plain = os.path.normpath("/" + joined.lstrip("/"))
        real = (os.path.realpath(path) for path in (plain, joined) if len(path) <= _LONGEST_PATH)
        yield from map(Path, dict.fromkeys([plain[:_LONGEST_PATH], *real]))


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
