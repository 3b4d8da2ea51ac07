"""Appends records to this process's journal. When `append` returns, the record survives the process."""

import fcntl
import os
import threading
import time
from contextlib import suppress

from daemon_runtime.audit.chain import FORMAT_VERSION, JOURNALS, LINE, journal_path, link, time_prefix
from daemon_runtime.base import exact_json
from daemon_runtime.base.durable_files import create_private, flush_folder, flush_to_disk, replacing
from daemon_runtime.base.errors import RecordError, StoreError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.home import Home, is_open_as

# A journal is pruned whole, so none may grow large or span long.
_MOST_BYTES = 64 << 20
_MOST_SECONDS = 86400


class Journal:
    """The file is made at the first record, and stays locked to show that its writer lives. Thread-safe."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._lock = threading.Lock()
        self._descriptor = -1
        self._pid = 0
        self._path = home.path
        self._recent: list[bytes] = []
        """The records since the file was last seen to be whole."""
        self._hash = b""
        self._size = self._synced_size = 0
        self._opened_at = 0.0
        self.has_records = self._is_new = False

    def append(self, record: bytes, durable: bool = False) -> None:
        """With `durable`, it also survives a power cut."""
        with self._lock:
            try:
                # A forked child must not continue its parent's chain.
                if self._pid != os.getpid() or self._size > _MOST_BYTES:
                    self._start_chain()
                self._write(record)
                self._recent.append(record)
                if durable:
                    self._flush(self._descriptor)
            except (OSError, StoreError) as error:
                self._abandon()
                if isinstance(error, StoreError):
                    raise RecordError(f"the call cannot be recorded: {error}") from error
                raise RecordError(
                    f"the call cannot be recorded in {self._home.path / JOURNALS} ({error.strerror});"
                    " free some space there, or make it writable"
                ) from error

    def _write(self, record: bytes) -> None:
        digest = link(self._hash, record)
        line = LINE % (digest, record)
        written = os.write(self._descriptor, line)
        while written < len(line):
            # Only a full disk writes short, and the next write names the cause.
            written += os.write(self._descriptor, line[written:])
        self._hash = digest
        self._size += written

    def _start_chain(self) -> None:
        self._abandon()
        self._home.folder(JOURNALS)
        self._opened_at = time.time()
        started = format_time(self._opened_at)
        # Sorts by time, so an amendment in a later journal is shipped after its decision.
        chain_id = f"{time_prefix(started)}-{self._home.id}-{os.urandom(4).hex()}"
        self._path = journal_path(self._home, chain_id)
        self._descriptor = create_private(self._path, os.O_RDWR | os.O_APPEND)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self._hash, self._size, self._synced_size, self._is_new = b"", 0, 0, True
        header = {"format": FORMAT_VERSION, "chain_id": chain_id, "host": os.uname().nodename, "pid": os.getpid()}
        try:
            self._write(exact_json.encode(header))
        except OSError:
            self._path.unlink()
            raise
        self._pid, self.has_records = os.getpid(), True

    def _flush(self, descriptor: int) -> None:
        flush_to_disk(descriptor)
        if self._is_new:
            flush_folder(self._path.parent)
            self._is_new = False

    def _abandon(self) -> None:
        """After a failure the file may end in a torn line, so the next record starts a new one."""
        if self._descriptor >= 0:
            with suppress(OSError):
                self._flush(self._descriptor)
            os.close(self._descriptor)
        self._descriptor, self._pid, self._recent = -1, 0, []

    def _mend(self) -> None:
        """Saves the records of a file that was removed, replaced or cut short under us."""
        if self._pid != os.getpid():
            return
        recent, self._recent = self._recent, []
        try:
            if os.fstat(self._descriptor).st_size < self._size:
                self._start_chain()
                for record in recent:
                    self._write(record)
            elif not is_open_as(self._path, self._descriptor):
                self._home.folder(JOURNALS)
                with replacing(self._path) as file:
                    file.write(os.pread(self._descriptor, self._size, 0))
                self._abandon()
        except (OSError, StoreError):
            # While the home is gone calls are denied, and the open file keeps the records until it is back.
            if self._home.path.is_dir():
                self._abandon()

    def sync(self) -> None:
        """Flushes to disk without keeping `append` waiting. Mends a journal that was harmed, and leaves an old one."""
        with self._lock:
            self._mend()
            if self._descriptor < 0:
                return
            if time.time() - self._opened_at > _MOST_SECONDS:
                self._abandon()
                return
            if self._size == self._synced_size:
                return
            descriptor, self._synced_size = os.dup(self._descriptor), self._size
        try:
            self._flush(descriptor)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        with self._lock:
            self._mend()
            self._abandon()
