"""The folder that holds this host's state, and the locks and files in it."""

import fcntl
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import msgspec

from daemon_runtime.base import environment
from daemon_runtime.base.durable_files import hand_over, open_private, replacing
from daemon_runtime.base.errors import StoreError

# Held while the copy of a remote store is brought up to date.
REFRESH_LOCK = "refresh"
# Held while journals are shipped, verified, pruned or backed up.
SHIPPING_LOCK = "shipping"
# Held while a database is made or replaced, or the manifest is changed.
SETUP_LOCK = "setup"

MANIFEST = "manifest.json"
# Each database that a home has made, with a random id. A restore or a reset adds an id, and the last one is current.
Manifest = dict[str, list[str]]
# In place of an id: the operator has given that database up, and a new one may be made.
GIVEN_UP = ""

LOSS_REMEDY = "restore it with `grantgate home restore FILE`, or start it afresh with `grantgate home reset`"


class Home:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.seen: Manifest = {}
        """The databases that were opened through this object, which so outlasts the loss of both manifests."""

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

    @property
    def _outer_manifest(self) -> Path:
        """A copy beside the home, by which a lost home is told from a first run."""
        return self.path.parent / f".{self.path.name}.grantgate"

    def manifest(self) -> Manifest:
        outer = read_manifest(self._outer_manifest) if self._outer_owner() else {}
        return self.seen | outer | read_manifest(self.path / MANIFEST)

    def _outer_owner(self) -> tuple[int, int] | None:
        """None if there is no outer copy, or it is another user's in a shared folder such as /tmp."""
        with suppress(OSError):
            outer, owners = self._outer_manifest.lstat(), [os.geteuid()]
            with suppress(FileNotFoundError):
                owners.append(self.path.stat().st_uid)
            if outer.st_uid in owners or not self.path.parent.stat().st_mode & stat.S_IWOTH:
                return outer.st_uid, outer.st_gid
        return None

    def _manifests_unlike(self, manifest: Manifest) -> list[Path]:
        outer = [self._outer_manifest] if os.access(self.path.parent, os.W_OK) else []
        return [path for path in [self.path / MANIFEST, *outer] if read_manifest(path) != manifest]

    def write_manifest(self, manifest: Manifest) -> None:
        """Under the setup lock."""
        for path in self._manifests_unlike(manifest):
            try:
                with replacing(path, self.path) as file:
                    file.write(msgspec.json.encode(manifest))
            except OSError:
                if path != self._outer_manifest:  # A home works without that one.
                    raise

    def register_databases(self) -> Manifest:
        """Lists every database that is here in the manifest, so that its loss will be noticed."""
        if self._manifests_unlike(manifest := self._with_unlisted()):
            with self.locked(SETUP_LOCK):
                self.write_manifest(manifest := self._with_unlisted())
        return manifest

    def _with_unlisted(self) -> Manifest:
        present = [name for name in os.listdir(self.path) if name.endswith(".db")]
        manifest = self.manifest()
        for name in present:
            if current_id(manifest, name) is None:
                manifest[name] = [*filter(None, manifest.get(name, [])), os.urandom(8).hex()]
        return manifest

    def has_had(self, name: str) -> bool:
        """Whether that database is here, or was and is lost."""
        return (self.path / name).exists() or current_id(self.manifest(), name) is not None

    def folder(self, *names: str) -> Path:
        """The home, or a folder in it, made private if it is new. A home that was lost is not made again."""
        path = self.path
        try:
            if not path.is_dir():
                # A second look, since another process may have just made both.
                if self.manifest() and not path.is_dir():
                    raise StoreError(f"the home {path} is gone; {LOSS_REMEDY}")
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name in names:
                path /= name
                if not path.is_dir():
                    path.mkdir(mode=0o700, exist_ok=True)
                    hand_over(path, path.parent)
        except OSError as error:
            raise StoreError(
                f"cannot create {path} ({error.strerror}); set {environment.HOME} to a folder that you can write"
            ) from error
        return path

    def make_again(self, owner: tuple[int, int] | None = None) -> None:
        """Makes the folder of a lost home. Root gives it to whoever had it, or else to `owner` (user and group)."""
        if self.path.is_dir():
            return
        self.path.mkdir(mode=0o700, parents=True)
        if os.geteuid() == 0 and (owner := self._outer_owner() or owner):
            os.chown(self.path, *owner, follow_symlinks=False)

    def lock_path(self, name: str) -> Path:
        return self.path / f"{name}.lock"

    def open_lock(self, name: str) -> int:
        """A descriptor to `flock`. Closing it, or dying, lets the lock go."""
        self.folder()
        return open_private(self.lock_path(name), os.O_RDWR)

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        descriptor = self.open_lock(name)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def is_locked(self, name: str) -> bool:
        try:
            with self.lock_path(name).open("rb") as file:
                return not try_lock(file.fileno())
        except FileNotFoundError:
            return False


def current_id(manifest: Manifest, name: str) -> str | None:
    return manifest.get(name, [GIVEN_UP])[-1] or None


def read_manifest(path: Path) -> Manifest:
    """Empty if it is missing or damaged: the other copy then counts."""
    try:
        return {name: ids for name, ids in msgspec.json.decode(path.read_bytes(), type=Manifest).items() if ids}
    except (OSError, ValueError):
        return {}


def is_open_as(path: Path, descriptor: int) -> bool:
    """False once the open file was removed, moved or replaced."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, also after a power cut. The file is private."""
    with replacing(path) as file:
        file.write(data)
