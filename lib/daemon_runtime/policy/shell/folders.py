"""Follows `cd` through a line, to tell which files its redirections open."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from daemon_runtime.base.redaction import shorten
from daemon_runtime.policy.calls import FileUse
from daemon_runtime.policy.files import LONGEST_PATH
from daemon_runtime.policy.shell.commands import Unknowable, Word

# Where the shell could be: "" is where it started, and None is a folder that cannot be known.
Folders = frozenset[str | None]
START: Folders = frozenset([""])
LOST: Folders = frozenset([None])
CHANGES_FOLDER = frozenset(["cd", "pushd", "popd", "chdir"])

_MOST_FOLDERS = 32
_NO_FILE = {
    True: frozenset(["/dev/null", "/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2"]),
    False: frozenset(["/dev/null", "/dev/stdin", "/dev/fd/0", "/dev/zero", "/dev/random", "/dev/urandom"]),
}
# Connections, and names for what the shell has open, which would mean something else to whoever checks the path.
_NOT_A_PLAIN_FILE = re.compile(r"(^|\.\.)/+(dev/(tcp/|udp/|fd/|std(in|out|err))|proc/(self|thread-self)/)")


def after_cd(folders: Folders, program: str, arguments: Sequence[Word]) -> Folders:
    """Where the shell could be once the command has succeeded."""
    if arguments and arguments[0].value in ("--", "-L", "-P"):
        arguments = arguments[1:]
    if program == "cd" and not arguments:
        return frozenset(["~/"])
    target = _path(arguments[0]) if len(arguments) == 1 and program in ("cd", "pushd") else None
    if target is None or target.startswith(("-", "+")):
        return LOST
    reached: set[str | None] = set()
    for path in (_joined(folder, target) for folder in folders):
        # `cd link/..` comes back to where the link is, unless the shell is told to follow links.
        reached.update([path, _tidied(path)] if path and ".." in path else [path])
    is_too_much = len(reached) > _MOST_FOLDERS or any(len(it or "") > LONGEST_PATH for it in reached)
    return LOST if is_too_much else frozenset(reached)


def either(first: Folders, second: Folders) -> Folders:
    return LOST if len(both := first | second) > _MOST_FOLDERS else both


def files_opened(folders: Folders, target: Word, *, writes: bool) -> Iterator[FileUse]:
    shown = shorten(target.source, 40)
    # To zsh, `>!` is an operator.
    if (name := _path(target)) is None or target.source.startswith("!"):
        raise Unknowable(f"the file `{shown}` of a redirection is not known until it runs; write its path out")
    if name in _NO_FILE[writes]:
        return
    for path in sorted({_joined(folder, name) for folder in folders}, key=str):
        if path is None:
            raise Unknowable(f"the folder of `{shown}` is not known after that `cd`; give the file's absolute path")
        if _NOT_A_PLAIN_FILE.search(_tidied(path)):
            raise Unknowable(f"`{shown}` is a connection or an open descriptor; redirect to a plain file")
        yield FileUse(path, writes)


def is_relative(target: Word) -> bool:
    return not (_path(target) or "").startswith(("/", "~/"))


def _path(word: Word) -> str | None:
    if word.value and word.value.startswith("~"):
        if word.source == "~":
            return "~/"
        if not word.source.startswith("~/"):
            # A quoted tilde is an ordinary name. The shells differ on one that only stands beside quotes.
            return f"./{word.value}" if re.match(r"""['"\\]~""", word.source) else None
    return word.value


def _joined(folder: str | None, path: str) -> str | None:
    if path.startswith(("/", "~/")):
        return path
    return None if folder is None else posixpath.join(folder, path)


def _tidied(path: str) -> str:
    if path.startswith("~/"):
        return "~/" + posixpath.normpath(path[2:].lstrip("/"))
    tidy = posixpath.normpath(path)
    return f"./{tidy}" if tidy.startswith("~") else tidy
