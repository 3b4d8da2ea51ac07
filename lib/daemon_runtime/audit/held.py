"""Leaves a record of a call whose process is killed while it waits for a person.

The gate keeps that record in a file, locked for as long as it lives, and removes it once the real one is written.
"""

import fcntl
import os
from contextlib import closing, suppress
from pathlib import Path

from daemon_runtime.audit.chain import all_journal_ids, open_journal
from daemon_runtime.audit.journal import Journal
from daemon_runtime.base.durable_files import create_private
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.home import Home, is_open_as, try_lock

# Hidden, so that no backup brings a draft back after the real record was written.
_FOLDER = ".held"
# A clock may have been set back between the two writes.
_SLACK_SECONDS = 3600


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
                    _record(home, path, journal)


def _record(home: Home, path: Path, journal: Journal) -> None:
    with path.open("rb") as file:
        # An empty one may be about to be locked.
        if not os.fstat(file.fileno()).st_size or not try_lock(file.fileno()) or not is_open_as(path, file.fileno()):
            return
        if (line := file.read()).endswith(b"\n") and not _is_recorded(home, path):
            journal.append(line[:-1], durable=True)
        path.unlink()


def _is_recorded(home: Home, draft: Path) -> bool:
    """Its gate may have died just after it wrote the real record."""
    wanted, since = b'"call_id":"%b"' % draft.name.encode(), draft.stat().st_mtime - _SLACK_SECONDS
    for chain_id in reversed(all_journal_ids(home)):
        if file := open_journal(home, chain_id):
            with file:
                is_recent = os.fstat(file.fileno()).st_mtime >= since
                if is_recent and any(wanted in line and line.endswith(b"\n") for line in file):
                    return True
    return False
