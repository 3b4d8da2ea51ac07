"""Tells git to pass over the tracked files that a sandbox hides. It would fail on them, or commit their deletion.

They get the index's `skip-worktree` bit. A list beside the index names them, each run holds a shared lock on it, and
the last to leave takes the bits off.
"""

import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from daemon_runtime.dispatch.control_socket import runtime_folder
from daemon_runtime.home import try_lock
from daemon_runtime.policy.files import is_inside

_LIST = "grantgate-skipped"
_GIT_SECONDS = 30
_FAILURES = (OSError, subprocess.SubprocessError)


class GitIndex(Struct, frozen=True):
    git: str
    top: str
    folder: str
    """Holds the index."""

    def skip(self, hidden: Sequence[str], roots: Sequence[str], cleanup: ExitStack) -> str | None:
        """Until `cleanup` has closed and `restore` is called. Returns what to tell the operator if that fails."""
        with suppress(*_FAILURES):
            if not (names := self._tracked(hidden)):
                return None
            # These two kinds of index cannot be rewritten without the repository's config.
            is_plain = not any(any(Path(self.folder).glob(it)) for it in ("sharedindex.*", "info/sparse-checkout"))
            if is_plain and any(is_inside(self.folder, root) for root in roots):
                with self._alone():
                    cleanup.callback(os.close, listed := self._open_list(os.O_CREAT | os.O_APPEND))
                    fcntl.flock(listed, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    if new := b"".join(name + b"\0" for name in self._tagged(b"H") if name in names):
                        os.write(listed, new)
                        self._git("update-index", "--skip-worktree", "-z", "--stdin", given=new)
                return None
        return (
            f"git in the sandbox may fail on the hidden files that {self.top} tracks, or take them for deleted;"
            " mark them with `git update-index --skip-worktree`"
        )

    def restore(self) -> str | None:
        try:
            with suppress(FileNotFoundError), self._alone(), open(self._open_list(0), "rb") as listed:
                if try_lock(listed.fileno()):
                    names = set(listed.read().split(b"\0"))
                    ours = b"".join(name + b"\0" for name in self._tagged(b"S") if name in names)
                    self._git("update-index", "--no-skip-worktree", "-z", "--stdin", given=ours)
                    os.unlink(f"{self.folder}/{_LIST}")
        except _FAILURES:
            return (
                f"git still passes over the files in {self.folder}/{_LIST}; use `git update-index --no-skip-worktree`"
            )
        return None

    def _tracked(self, hidden: Sequence[str]) -> set[bytes]:
        """Without those that the user has marked, unless a run has marked some too."""
        starts = tuple(os.fsencode(os.path.relpath(path, self.top)) + b"/" for path in hidden)
        tags = (b"H", b"S") if os.path.lexists(f"{self.folder}/{_LIST}") else (b"H",)
        return {name for name in self._tagged(*tags) if (name + b"/").startswith(starts)}

    def _tagged(self, *tags: bytes) -> list[bytes]:
        return [line[2:] for line in self._git("ls-files", "-t", "-z").split(b"\0") if line[:1] in tags]

    def _open_list(self, flags: int) -> int:
        return os.open(f"{self.folder}/{_LIST}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | flags, 0o644)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def _git(self, *arguments: str, given: bytes = b"") -> bytes:
        """With an empty repository around the index, so that git reads no config that an agent could have written."""
        if os.path.islink(index := f"{self.folder}/index"):
            raise OSError("the index is a link")
        with tempfile.TemporaryDirectory(dir=runtime_folder()) as empty:
            for name in ("objects", "refs"):
                Path(empty, name).mkdir()
            Path(empty, "HEAD").write_text("ref: refs/heads/main\n")
            env = {"GIT_DIR": empty, "GIT_WORK_TREE": self.top, "GIT_INDEX_FILE": index, "GIT_CONFIG_NOSYSTEM": "1"}
            return subprocess.run(
                [self.git, *arguments], env=env, cwd=self.top, input=given, capture_output=True, check=True,
                timeout=_GIT_SECONDS,
            ).stdout  # fmt: skip


def indexes_above(git: str, hidden: Iterable[str]) -> dict[GitIndex, list[str]]:
    """The hidden paths, by the repository that each lies in."""
    found: dict[GitIndex, list[str]] = {}
    for path in hidden:
        for top in Path(path).parents:
            with suppress(OSError, ValueError):
                folder = top / ".git"
                if folder.is_file():
                    folder = top / folder.read_text().removeprefix("gitdir:").strip()
                if (folder / "index").is_file():
                    found.setdefault(GitIndex(git, str(top), os.path.realpath(folder)), []).append(path)
                    break
    return found
