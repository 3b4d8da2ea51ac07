"""Leaves a record of a call whose process is killed while it waits for a person.

The gate keeps that record in a file, locked for as long as it lives, and removes it before it writes the real one.
"""

import fcntl
import os
from contextlib import closing, suppress
from pathlib import Path

from daemon_runtime.audit.journal import Journal
from daemon_runtime.base.durable_files import create_private
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.home import Home, is_open_as, try_lock

# Hidden, so that no backup brings a draft back after the real record was written.
_FOLDER = ".held"


class HeldRecords:
    """Never raises: a held call runs only once its real record is written."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._kept: dict[str, int] = {}

    def keep(self, call_id: str, record: bytes) -> None:
        if call_id not in self._kept:
            with suppress(GrantgateError, OSError):
                descriptor = self._kept[call_id] = create_private(self._home.folder(_FOLDER) / call_id, os.O_WRONLY)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                os.write(descriptor, record + b"\n")

    def drop(self, call_id: str) -> None:
        if (descriptor := self._kept.pop(call_id, None)) is not None:
            with suppress(OSError):
                os.ftruncate(descriptor, 0)
                (self._home.path / _FOLDER / call_id).unlink()
            os.close(descriptor)

    def close(self) -> None:
        """Calls that are still held count as abandoned."""
        while self._kept:
            os.close(self._kept.popitem()[1])


def record_abandoned(home: Home) -> None:
    """Puts the records that dead gates kept in a journal. What fails now is tried again the next time."""
    if paths := sorted((home.path / _FOLDER).glob("*")):
        with closing(Journal(home)) as journal:
            for path in paths:
                with suppress(GrantgateError, OSError):
                    _record(path, journal)


def _record(path: Path, journal: Journal) -> None:
    with path.open("rb") as file:
        # An empty one may be about to be locked.
        if not os.fstat(file.fileno()).st_size or not try_lock(file.fileno()) or not is_open_as(path, file.fileno()):
            return
        if (line := file.read()).endswith(b"\n"):
            journal.append(line[:-1], durable=True)
        path.unlink()
