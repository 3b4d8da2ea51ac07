"""Appends records to this process's journal. When `append` returns, the record survives the process."""

import fcntl
import os
import threading
import time
from contextlib import suppress

from daemon_runtime.audit.chain import FORMAT_VERSION, JOURNALS, LINE, journal_path, link, time_prefix
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import RecordError, StoreError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.home import Home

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
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        self._descriptor = os.open(journal_path(self._home, chain_id), flags, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self._hash, self._size, self._synced_size, self._is_new = b"", 0, 0, True
        header = {"format": FORMAT_VERSION, "chain_id": chain_id, "host": os.uname().nodename, "pid": os.getpid()}
        try:
            self._write(exact_json.encode(header))
        except OSError:
            journal_path(self._home, chain_id).unlink()
            raise
        self._pid, self.has_records = os.getpid(), True

    def _flush(self, descriptor: int) -> None:
        os.fsync(descriptor)
        if self._is_new:
            # A new file's name survives a power cut only once its folder is synced.
            folder = os.open(self._home.path / JOURNALS, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
            self._is_new = False

    def _abandon(self) -> None:
        """After a failure the file may end in a torn line, so the next record starts a new one."""
        if self._descriptor >= 0:
            with suppress(OSError):
                self._flush(self._descriptor)
            os.close(self._descriptor)
        self._descriptor, self._pid = -1, 0

    def sync(self) -> None:
        """Flushes to disk without keeping `append` waiting, and leaves a journal that is old or was removed."""
        with self._lock:
            if self._descriptor < 0:
                return
            if not os.fstat(self._descriptor).st_nlink or time.time() - self._opened_at > _MOST_SECONDS:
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
            self._abandon()
