"""Makes private files that survive a power cut, and that root never takes from the owner of their folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def flush_to_disk(descriptor: int) -> None:
    # On macOS, `fsync` leaves the data in the drive's cache. Network file systems there have nothing better.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def flush_folder(path: Path) -> None:
    """A new file's name survives a power cut only once its folder is flushed."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush_to_disk(descriptor)
    finally:
        os.close(descriptor)


def hand_over(made: int | Path, folder: Path) -> None:
    """Gives what root has just made to the owner of `folder`, who could otherwise not open it."""
    if os.geteuid() == 0 and (owner := folder.stat()).st_uid != 0:
        os.chown(made, owner.st_uid, owner.st_gid, follow_symlinks=isinstance(made, int))


def create_private(path: Path, flags: int, owner: Path | None = None) -> int:
    """Opens a new file, which belongs to the owner of `owner` or else of its folder. Raises FileExistsError."""
    descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        hand_over(descriptor, owner or path.parent)
    except OSError:
        os.close(descriptor)
        path.unlink()
        raise
    return descriptor


def open_private(path: Path, flags: int) -> int:
    """Opens a file, and makes it first if it is missing."""
    with suppress(FileExistsError):
        return create_private(path, flags)
    return os.open(path, flags | os.O_NOFOLLOW)


@contextmanager
def replacing(path: Path, owner: Path | None = None) -> Iterator[BinaryIO]:
    """Yields a draft to fill. Readers of `path` see the old content or the new, also after a power cut."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(create_private(draft, os.O_WRONLY, owner), "wb") as file:
            yield file
            file.flush()
            flush_to_disk(file.fileno())
        draft.replace(path)
        flush_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)
