"""The data folder: one Parquet file for each table. A reader sees a table before a write or after it, never between."""

import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from daemon_runtime.base.durable_files import flush_folder, flush_to_disk
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.base.spelling import suggestion

_SUFFIX = ".parquet"
# One step of a path, never a hidden file, and short enough for any file system.
_NAME = r"\w[\w .-]{0,59}"


class Draft:
    """The next version of a table. It replaces the table only if `changed` is set."""

    def __init__(self, writer: pq.ParquetWriter) -> None:
        self.write = writer.write
        self.changed = False


class Folder:
    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder; create it, or name the one that holds the tables")
        self._path = path.resolve()

    def names(self) -> list[str]:
        with os.scandir(self._path) as entries:
            files = [it.name for it in entries if it.name.endswith(_SUFFIX) and it.is_file(follow_symlinks=False)]
        return sorted(name for file in files if re.fullmatch(_NAME, name := file.removesuffix(_SUFFIX)))

    def _file(self, name: str, pattern: str = "{}" + _SUFFIX) -> Path:
        if not re.fullmatch(_NAME, name):
            raise InputError("that cannot name a table; send up to 60 letters, digits, `_`, `-`, `.` or spaces")
        return self._path / pattern.format(name)

    def has(self, name: str) -> bool:
        return os.path.lexists(self._file(name))

    @contextmanager
    def reading(self, name: str) -> Iterator[pq.ParquetFile]:
        path = self._file(name)
        if path.is_symlink() or not path.is_file():
            raise InputError(f"there is no table `{name}`{suggestion(name, self.names())}; see list_data_types")
        # A link could lead out of the folder.
        with _explaining(name), pa.OSFile(os.open(path, os.O_RDONLY | os.O_NOFOLLOW)) as file:
            yield pq.ParquetFile(file)

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Keeps other writers, in any process, from this table."""
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        with _explaining(name), open(os.open(self._file(name, ".{}.lock"), flags, 0o666)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextmanager
    def drafting(self, name: str, schema: pa.Schema, compression: str) -> Iterator[Draft]:
        """Only while `locked`."""
        path, draft_path = self._file(name), self._file(name, ".{}.draft")
        draft_path.unlink(missing_ok=True)  # Left by a writer that was killed.
        try:
            with draft_path.open("xb") as file:
                if path.exists():
                    os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
                with pq.ParquetWriter(file, schema, compression=compression) as writer:
                    yield (draft := Draft(writer))
                if not draft.changed:
                    return
                file.flush()
                flush_to_disk(file.fileno())
            draft_path.replace(path)
            flush_folder(self._path)
        finally:
            draft_path.unlink(missing_ok=True)


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            remedy = "have an operator check the folder's permissions and free space"
            raise StoreError(f"cannot use the table `{name}` ({os.strerror(error.errno)}); {remedy}") from error
        cause = str(error).partition("\n")[0][:200]
        raise StoreError(
            f"cannot read or write the table `{name}` ({cause}); have an operator check its file"
        ) from error
