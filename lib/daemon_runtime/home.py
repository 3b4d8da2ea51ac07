"""The folder that holds this host's state, and the locks and files in it."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from daemon_runtime.base import environment
from daemon_runtime.base.errors import StoreError

# Held while the copy of a remote store is brought up to date.
REFRESH_LOCK = "refresh"


class Home:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> "Home":
        if path := environ.get(environment.HOME, "").strip():
            return cls(path)
        import platformdirs  # slow to import, and seldom needed by a dispatched proxy

        return cls(platformdirs.user_data_dir("grantgate"))

    @property
    def id(self) -> str:
        """Tells this home's records from other homes' in a shared store."""
        return sha256(os.fsencode(f"{os.uname().nodename}:{self.path}")).hexdigest()[:8]

    def folder(self, *names: str) -> Path:
        """The home, or a folder in it, made private if it is new."""
        path = self.path
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name in names:
                path /= name
                path.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise StoreError(
                f"cannot create {path} ({error.strerror}); set {environment.HOME} to a folder that you can write"
            ) from error
        return path

    def open_lock(self, name: str) -> int:
        """A descriptor to `flock`. Closing it, or dying, lets the lock go."""
        return os.open(self.folder() / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        descriptor = self.open_lock(name)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def is_locked(self, name: str) -> bool:
        descriptor = self.open_lock(name)
        try:
            return not try_lock(descriptor)
        finally:
            os.close(descriptor)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, also after a power cut. The file is private."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
