"""Finds the databases that a home has lost, and gives them up when the operator says so."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from daemon_runtime.audit.chain import time_prefix
from daemon_runtime.audit.progress import PROGRESS_FILE
from daemon_runtime.base.environment import EMBEDDED
from daemon_runtime.base.errors import StoreError
from daemon_runtime.base.findings import Finding
from daemon_runtime.base.progress import tracked
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.consent.broker import CONSENT_FILE
from daemon_runtime.database import SIDE_FILES, connect, stat_database
from daemon_runtime.home import GIVEN_UP, LOSS_REMEDY, SETUP_LOCK, Home, current_id
from daemon_runtime.store.entity_table import COPY_PREFIX, STORE_FILE, EntityTable
from daemon_runtime.store.location import StoreLocation, followed
from daemon_runtime.sync.telemetry import SPANS_FILE

DAMAGED = "damaged"


def is_rebuilt(name: str) -> bool:
    """Whether a missing one is made again by itself, since its loss allows nothing."""
    return name in (PROGRESS_FILE, SPANS_FILE, CONSENT_FILE) or name.startswith(COPY_PREFIX)


def is_sound(path: Path, *, reads_all: bool = True) -> bool:
    try:
        if stat_database(path) is None:
            return False
        with closing(connect(path)) as connection:
            has_tables = connection.execute("PRAGMA user_version").fetchone() != (0,)
            return has_tables and (not reads_all or connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",))
    except sqlite3.OperationalError as error:
        raise StoreError(f"cannot check {path} ({error}); check the folder's free space and permissions") from error
    except sqlite3.DatabaseError:
        return False


def lost_databases(home: Home, *, reads_all: bool = True) -> list[str]:
    """Those that are gone, empty or damaged."""
    manifest = home.manifest()
    names = {name for name in manifest if current_id(manifest, name) and not is_rebuilt(name)}
    names |= {path.name for path in home.path.glob("*.db")}
    if followed(home) == EMBEDDED:
        names.add(STORE_FILE)
    return [
        name
        for name in tracked(sorted(names), "Checking databases")
        if not is_sound(home.path / name, reads_all=reads_all)
    ]


def examine_files(home: Home) -> Iterator[Finding]:
    """For `doctor`."""
    for name in lost_databases(home, reads_all=False):
        yield Finding("home", "fail", f"{home.path / name} is gone or damaged; {LOSS_REMEDY}")
    for path in home.path.glob("*"):
        with suppress(FileNotFoundError):
            owner = home.path.stat().st_uid
            if owner not in (0, path.lstat().st_uid) and path.name != "lost+found":
                yield Finding("home", "fail", f"{path} belongs to another user; run `chown -R {owner} {home.path}`")
                return


def move_aside(home: Home, name: str) -> None:
    """Keeps what is left of a database, for whoever wants to salvage it."""
    moment = time_prefix(format_time(time.time()))
    for suffix in (*SIDE_FILES, ""):
        if (path := home.path / f"{name}{suffix}").exists():
            path.rename(home.folder(DAMAGED) / f"{moment}-{path.name}")


def give_up(home: Home, names: list[str]) -> None:
    with home.locked(SETUP_LOCK):
        manifest = home.manifest()
        for name in names:
            move_aside(home, name)
            manifest[name] = [*manifest.get(name, []), GIVEN_UP]
        home.write_manifest(manifest)


def reset(location: StoreLocation, names: list[str]) -> None:
    """Lets those databases, or the whole home if it is gone, start empty."""
    location.home.make_again()
    give_up(location.home, names)
    if followed(location.home) is None:
        location.remember()
    with closing(EntityTable(location)) as table:
        table.create()
