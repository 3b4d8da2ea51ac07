"""Writes a home that is in use to one ZIP file: its databases, journals and keys."""

import os
import pwd
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZipFile

import msgspec

from daemon_runtime.admin.home.damage import DAMAGED, lost_databases
from daemon_runtime.base.durable_files import replacing
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.base.progress import tracked
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.consent.broker import CONSENT_FILE
from daemon_runtime.database import SIDE_FILES, connect
from daemon_runtime.home import LOSS_REMEDY, MANIFEST, SHIPPING_LOCK, Home, Manifest
from daemon_runtime.store.location import followed
from daemon_runtime.sync.keep_alive import STANDBY, WORKER_LOG

HEADER = "grantgate-backup.json"
BACKUP_FORMAT = 1
# Prompts hold calls' raw arguments, and an old answer must not come back.
# A refresh token may work only once, so a restored one would be stale, and using it would end the sign-in.
_LEFT_OUT = (MANIFEST, CONSENT_FILE, DAMAGED, STANDBY, WORKER_LOG, "runs", "oauth", "lost+found")


class BackupHeader(msgspec.Struct, frozen=True):
    format: int
    made_at: str
    owner: str | None
    """The name of the user who owns the home."""
    manifest: Manifest


def is_backed_up(name: Path) -> bool:
    """Of a path within a home. Locks, drafts and the files of running processes are not."""
    is_hidden = any(part.startswith(".") for part in name.parts)
    return not (is_hidden or name.parts[0] in _LEFT_OUT or name.name.endswith((".lock", *SIDE_FILES)))


def back_up(home: Home, target: Path) -> list[str]:
    """Returns the names of the files. Calls go on meanwhile; shipping waits, so that its notes fit the store."""
    target = target.resolve()
    if target.is_relative_to(home.path.resolve()):
        raise InputError("a backup inside the home would be lost with it; name a file somewhere else")
    if target.is_dir() or not target.parent.is_dir():
        raise InputError(f"cannot write {target}; name a file in a folder that exists")
    if lost := lost_databases(home):
        raise StoreError(f"{home.path / lost[0]} is lost or damaged, so no backup was made; {LOSS_REMEDY}")
    if followed(home) is None:
        raise InputError(f"{home.path} holds no store and follows none; set GRANTGATE_HOME to the home that is in use")
    header = BackupHeader(BACKUP_FORMAT, format_time(time.time()), _owner(home), home.register_databases())
    with (
        replacing(target, owner=Path("/")) as file,
        ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive,
        TemporaryDirectory(prefix=".grantgate-", dir=target.parent) as scratch,
        home.locked(SHIPPING_LOCK),
    ):
        for name in tracked([*_files(home.path, Path())], "Backing up files"):
            source = home.path / name
            if name.suffix == ".db":
                source = _snapshot(source, Path(scratch, name.name))
            with suppress(FileNotFoundError):
                archive.write(source, name)
        names = archive.namelist()
        archive.writestr(HEADER, msgspec.json.encode(header))
    return names


def _owner(home: Home) -> str | None:
    with suppress(KeyError):
        return pwd.getpwuid(home.path.stat().st_uid).pw_name
    return None


def _files(root: Path, folder: Path) -> Iterator[Path]:
    with os.scandir(root / folder) as entries:
        listed = sorted((entry for entry in entries if is_backed_up(folder / entry.name)), key=lambda it: it.name)
    for entry in listed:
        if entry.is_symlink():
            raise InputError(f"{entry.path} is a link, and would be missing from the backup; move it into the home")
        if entry.is_dir():
            yield from _files(root, folder / entry.name)
        elif entry.is_file():
            yield folder / entry.name


def _snapshot(database: Path, copy: Path) -> Path:
    try:
        with closing(connect(database)) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)
    except sqlite3.Error as error:
        raise StoreError(f"cannot copy {database} ({error}); check the free space beside the backup") from error
    copy.chmod(0o600)
    return copy
