"""Which files a call of a built-in tool would touch."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from msgspec import Struct

from daemon_runtime.policy.calls import FileUse
from daemon_runtime.policy.files import LONGEST_PATH, normalize

FileAccess = Literal["read", "write", "search"]

# Any other tool is taken to read the paths that it is given.
FILE_TOOLS: Mapping[str, FileAccess] = {
    "Read": "read", "NotebookRead": "read", "LSP": "read", "LS": "search", "Glob": "search", "Grep": "search",
    "Edit": "write", "MultiEdit": "write", "NotebookEdit": "write", "Write": "write",
}  # fmt: skip

# What JavaScript's trim() removes.
_BLANKS = " \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200B)))
_DEVICE = re.compile(r"/dev/(null|zero|u?random|tty|std(in|out|err)|fd/[0-9]+)")
# These links lead elsewhere for the agent than for the gate.
_PER_PROCESS = re.compile(r"/dev/fd/|/proc/[^/]+/(task/[^/]+/)?(cwd|root|fd)(/|$)")
_OTHER_HOME = re.compile(r"~[A-Za-z_][\w-]*/")
_CLIMBS = re.compile(r"(^|[/{,])\.\.($|[/},])|^\{([^}]*,)?[/~]")
_ENDINGS = re.compile(r"[\w./*-]*?\*\.(\w+|\{\w+(,\w+)*\})")


class FileTarget(Struct, frozen=True, gc=False):
    access: FileAccess
    readings: tuple[str, ...]
    """Absolute paths, with links not yet followed: each that a client or the system could take the text for."""
    problem: str = ""
    """The remedy, if nobody can tell where it leads."""
    endings: tuple[str, ...] = ("",)
    """A search meets only the files that end in one of these, given in lower case."""


def path_arguments(arguments: Mapping[str, Any]) -> dict[str, str]:
    """`file_path`, `notebook_path`, `scriptPath` and the like, of any tool."""
    return {key: value for key, value in arguments.items() if key.lower().endswith("path") and isinstance(value, str)}


def file_targets(
    tool: str, arguments: Mapping[str, Any], uses: Iterable[FileUse] = (), *, cwd: str, home: str
) -> Iterator[FileTarget]:
    for use in uses:
        if not _DEVICE.fullmatch(use.path):
            yield _target("write" if use.writes else "read", use.path, cwd, home)
    access, named = FILE_TOOLS.get(tool), path_arguments(arguments)
    if access == "search":
        named.pop("path", None)
        yield from _searched(tool, arguments, cwd, home)
    elif access and not named:
        yield FileTarget(access, (), "send the file's path as a string")
    for text in named.values():
        yield _target(access or "read", text, cwd, home)


def _searched(tool: str, arguments: Mapping[str, Any], cwd: str, home: str) -> Iterator[FileTarget]:
    root = arguments.get("path") or "."
    pattern = arguments.get("pattern" if tool == "Glob" else "glob") or ""
    if not isinstance(root, str) or not isinstance(pattern, str) or len(pattern) > LONGEST_PATH:
        yield FileTarget("search", (), f"send the folder and the pattern as strings of up to {LONGEST_PATH} characters")
        return
    # With a `type` too, Grep may take either.
    only = None if arguments.get("type") else _ENDINGS.fullmatch(pattern)
    endings = tuple(f".{it}" for it in only[1].lower().strip("{}").split(",")) if only else ("",)
    folder = _target("search", root, cwd, home, endings)
    if tool != "Glob":
        yield folder
        return
    # A pattern may name a folder of its own.
    start, *wild = re.split(r"[*?\[{]", pattern, maxsplit=1)
    start = start[: start.rfind("/") + 1] if wild else start
    if folder.problem or _CLIMBS.search(pattern[len(start) :]):
        yield FileTarget("search", folder.readings, folder.problem or "put the folder in `path`, not in the pattern")
    for reading in folder.readings:
        yield _target("search", start, reading, home, endings)


def _target(access: FileAccess, text: str, cwd: str, home: str, endings: tuple[str, ...] = ("",)) -> FileTarget:
    spelt = text.replace("\0", "")
    trimmed = spelt.strip(_BLANKS)
    readings: dict[str, None] = {}
    for spelling in dict.fromkeys((trimmed, spelt, unicodedata.normalize("NFC", trimmed))):
        if spelling == "~" or spelling.startswith("~/"):
            spelling = home + spelling[1:]
        joined = spelling if spelling.startswith("/") else f"{cwd}/{spelling}".replace("\0", "")
        # The client drops `link/..`, where the system goes up from the link's target.
        readings[normalize(joined)[:LONGEST_PATH]] = None
        if "/.." in joined and len(joined) <= LONGEST_PATH:
            readings[joined] = None
    if spelt != text or max(len(text), *map(len, readings)) >= LONGEST_PATH:
        problem = f"send a path of under {LONGEST_PATH} characters, without NUL"
    elif _OTHER_HOME.match(trimmed) or not cwd.startswith("/") or any(map(_PER_PROCESS.match, readings)):
        problem = "send the file's own absolute path"
    else:
        problem = ""
    return FileTarget(access, tuple(readings), problem, endings)
