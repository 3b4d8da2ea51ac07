"""Disarms the git repositories that a run made or changed, since git outside would run what their config names.

A repository is known by what its folder holds, not by its name: a `.git` file may point to any folder. The agent
may still be running, and may put a link in a folder's place at any time, so each is changed through a descriptor.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from daemon_runtime.dispatch.sandbox.placeholders import is_placeholder, set_aside
from daemon_runtime.policy.files import is_inside

_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf"
    r"|eol|sparsecheckout(cone)?)|extensions\.(objectformat|refstorage|worktreeconfig)|user\.(name|email)"
    r"|remote\.(url|fetch|mirror|tagopt|promisor|partialclonefilter)|branch\.(remote|merge|rebase)|pull\.(rebase|ff)"
    r"|submodule\.(url|active)|init\.defaultbranch|lfs\.repositoryformatversion|index\.sparse"
)
_SECTION = re.compile(r'\s*\[(\w+)( "[^"\\\0]*")?\]\s*', re.ASCII)
# A backslash would join lines, and `NAME::` in a URL starts a helper program.
_SETTING = re.compile(r"\s*(\w+) *= *((?:(?!::)[^\\\0\r])*)\r?", re.ASCII)
_NAMES_CODE = re.compile(r'^\s*(hookspath|fsmonitor|path)\s*=\s*"?([^"#;\0\r\n]+)', re.IGNORECASE | re.MULTILINE)
_MOST_CONFIG_BYTES = 1 << 20
_SHAPE = ("HEAD", "objects", "refs", "commondir")


class WrittenFolders(Struct, frozen=True):
    """Where one sandbox could write, and since when."""

    roots: list[str]
    closed: frozenset[str]
    """What it could not change there."""
    since: float

    def disarm(self) -> list[str]:
        """Returns a sentence for each repository that it changed, or could not."""
        notes = []
        for folder in self._repositories():
            try:
                with _held(folder) as held:
                    moved = ", ".join(map(os.path.basename, self._disarm(folder, held)))
                if moved:
                    notes.append(
                        f"git would have run what the agent may have written in {folder}, so that was switched off;"
                        f" the originals are kept there as {moved}"
                    )
            except FileNotFoundError:
                continue
            except OSError as error:
                notes.append(f"cannot check {folder} ({error.strerror}); read its config and hooks before you run git")
        return notes

    def _is_changed(self, path: str) -> bool:
        """No program can set this time back."""
        try:
            return os.lstat(path).st_ctime >= self.since
        except OSError:
            return False

    def _repositories(self) -> Iterator[str]:
        pending, seen = list(self.roots), {"/proc", "/sys", "/dev", *self.closed}
        while pending:
            if (folder := pending.pop()) in seen:
                continue
            seen.add(folder)
            with suppress(OSError):
                if not os.access(folder, os.R_OK | os.X_OK) and self._is_changed(folder):
                    # Git needs no listing to find its way in.
                    with _held(folder) as held:
                        _open_to_owner(held)
                entries = {it.name: it for it in os.scandir(folder)}
                pending += (it.path for it in entries.values() if it.is_dir(follow_symlinks=False))
                # A linked worktree can use a repository that has no HEAD of its own.
                is_whole = {"objects", "refs"} <= entries.keys() and ("HEAD" in entries or "worktrees" in entries)
                if is_whole or {"HEAD", "commondir"} <= entries.keys():
                    yield folder

    def _disarm(self, folder: str, held: str) -> Iterator[str]:
        is_new = any(self._is_changed(f"{held}/{name}") for name in (*_SHAPE, "worktrees"))
        for name in ("commondir", "config", "config.worktree", "hooks"):
            named, path = f"{folder}/{name}", f"{held}/{name}"
            is_granted = any(is_inside(root, named) for root in self.roots)
            if named in self.closed or is_granted or not os.path.lexists(path) or is_placeholder(named):
                continue
            hooks = _hooks(path) if name == "hooks" else []
            if not (is_new or any(map(self._is_changed, [path, *hooks]))):
                continue
            text, kept = _text(path), None
            if name == "hooks":
                is_harmless = not hooks
            elif name == "commondir":
                is_harmless = text in ("../..\n", "") and os.path.basename(os.path.dirname(folder)) == "worktrees"
            else:
                lines = [it for it in (text or "").split("\n") if it.strip()]
                kept = list(self._harmless(lines, folder))
                is_harmless = text is not None and kept == lines
            if not is_harmless:
                _open_to_owner(held)
                yield set_aside(path)
                if kept is not None:
                    with open(path, "xb") as file:
                        file.writelines(os.fsencode(f"{line}\n") for line in kept)

    def _harmless(self, lines: list[str], folder: str) -> Iterator[str]:
        section = ""
        for line in lines:
            if header := _SECTION.fullmatch(line):
                section = header[1]
                yield line
            elif line.lstrip().startswith("["):
                section = ""
            elif setting := _SETTING.fullmatch(line):
                key = f"{section}.{setting[1]}".lower()
                if _HARMLESS.fullmatch(key) or (key == "core.worktree" and self._is_written(folder, setting[2])):
                    yield line

    def _is_written(self, folder: str, value: str) -> bool:
        """A submodule names its folder so."""
        path = os.path.realpath(os.path.join(folder, value))
        return bool(re.fullmatch(r"[\w./-]+", value)) and any(is_inside(path, root) for root in self.roots)


def named_code(config: str) -> Iterator[str]:
    """The hooks' folder, the monitor and the included files that a repository's config names."""
    folder = os.path.dirname(config)
    for key, value in _NAMES_CODE.findall(_text(config) or ""):
        start = folder if key.lower() == "path" else os.path.dirname(folder)
        path = os.path.normpath(os.path.join(start, os.path.expanduser(value.strip())))
        # A placeholder is a folder, on which git would fail in a file's place.
        if key.lower() == "hookspath" or os.path.isfile(path):
            yield path


@contextmanager
def _held(folder: str) -> Iterator[str]:
    """A path that leads to this very folder, whatever is renamed meanwhile."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        if os.readlink(held := f"/proc/self/fd/{descriptor}") != folder:
            raise FileNotFoundError(folder)
        yield held
    finally:
        os.close(descriptor)


def _open_to_owner(folder: str) -> None:
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(folder, os.stat(folder).st_mode | stat.S_IRWXU)


def _hooks(path: str) -> list[str]:
    """A link stands for whatever it may lead to."""
    with suppress(OSError):
        if not os.path.islink(path):
            return [it.path for it in os.scandir(path) if not it.name.endswith(".sample")]
    return [path]


def _text(path: str) -> str | None:
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if (
            stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            and len(text := file.read(_MOST_CONFIG_BYTES + 1)) <= _MOST_CONFIG_BYTES
        ):
            return os.fsdecode(text)
    return None
