"""Stand-ins for paths that an agent must not create, since only what exists can be mounted read-only.

Most are empty folders, which git does not show. Removing one would lift its mount in every sandbox, so each run
holds a shared lock on those that it uses, and the last to leave removes them.
"""

import errno
import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path

from daemon_runtime.home import try_lock

# The sticky bit tells ours from the user's own, also after a crash.
_FOLDER_MODE, _FILE_MODE = 0o1755, 0o1644
# Git fails on a folder in these places. This content changes nothing.
_GIT_FILES = {"commondir": b"./\n", "config.worktree": b"", "config": b""}
_LIST = "placeholders"


def _content(path: str) -> bytes | None:
    folder, name = os.path.split(path)
    return _GIT_FILES.get(name) if folder.endswith("/.git") else None


def is_placeholder(path: str) -> bool:
    with suppress(OSError):
        found, content = os.lstat(path), _content(path)
        if content is None:
            return found.st_mode == stat.S_IFDIR | _FOLDER_MODE and not os.listdir(path)
        return found.st_mode == stat.S_IFREG | _FILE_MODE and Path(path).read_bytes() == content
    return False


def hold(path: str) -> int | None:
    """Makes a placeholder, or shares one. Returns its lock, or None if the agent cannot create the path either."""
    folder = os.path.dirname(path)
    parent = os.open(folder, os.O_RDONLY)
    try:
        # No other run makes or removes it meanwhile.
        fcntl.flock(parent, fcntl.LOCK_EX)
        if not os.path.lexists(path):
            _make(path)
        lock = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        fcntl.flock(lock, fcntl.LOCK_SH)
        return lock
    except OSError as error:
        # An owner could make the folder writable first.
        if error.errno == errno.EROFS or (error.errno == errno.EACCES and os.stat(folder).st_uid != os.getuid()):
            return None
        raise
    finally:
        os.close(parent)


def _make(path: str) -> None:
    if (content := _content(path)) is None:
        os.mkdir(path)
    else:
        # Whole or not at all: git may be reading.
        Path(draft := f"{path}.{os.urandom(4).hex()}").write_bytes(content)
        os.rename(draft, path)
    os.chmod(path, _FOLDER_MODE if content is None else _FILE_MODE)


def remove_if_unused(path: str) -> None:
    descriptors = []
    with suppress(OSError):
        descriptors.append(os.open(os.path.dirname(path), os.O_RDONLY))
        fcntl.flock(descriptors[0], fcntl.LOCK_EX)
        descriptors.append(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
        if try_lock(descriptors[1]) and is_placeholder(path):
            (os.rmdir if _content(path) is None else os.unlink)(path)
    for descriptor in descriptors:
        os.close(descriptor)


def set_aside(path: str) -> str:
    """Renames what an agent should not have written, and returns the new path."""
    os.rename(path, aside := f"{path}.refused-{os.urandom(4).hex()}")
    return aside


def list_in(folder: Path, paths: list[str]) -> None:
    """For `remove_listed`, should the dispatcher be killed."""
    with open(folder / _LIST, "ab") as file:
        file.writelines(os.fsencode(path) + b"\0" for path in paths)


def remove_listed(folder: str) -> None:
    with suppress(OSError):
        for path in Path(folder, _LIST).read_bytes().split(b"\0")[:-1]:
            remove_if_unused(os.fsdecode(path))
