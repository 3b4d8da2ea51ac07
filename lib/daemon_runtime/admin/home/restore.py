"""Restores a home from a backup, under running gates.

The policy goes back to the backup's. Nothing else does: what was spent, ended, frozen or recorded since stays so,
and a file is taken from the backup only where the home has lost its own.
"""

import filecmp
import os
import pwd
import shutil
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import BadZipFile, ZipFile

import msgspec

from daemon_runtime.admin.acl import is_freeze
from daemon_runtime.admin.history.author import system_author
from daemon_runtime.admin.history.changes import HISTORY, STEP, revisions_between, to_stored
from daemon_runtime.admin.home.backup import BACKUP_FORMAT, HEADER, BackupHeader, is_backed_up
from daemon_runtime.admin.home.damage import give_up, is_rebuilt, is_sound, lost_databases, move_aside
from daemon_runtime.admin.retention import ends_before
from daemon_runtime.audit.chain import JOURNALS, journal_path
from daemon_runtime.audit.shipper import ship
from daemon_runtime.base.durable_files import create_private, flush_folder, flush_to_disk
from daemon_runtime.base.environment import EMBEDDED
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.progress import report_progress, tracked
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.database import connect
from daemon_runtime.gate.live_policy import RECHECK_SECONDS
from daemon_runtime.home import REFRESH_LOCK, SETUP_LOCK, SHIPPING_LOCK, Home, current_id, try_lock
from daemon_runtime.identity.key_files import FOLDER as KEYS
from daemon_runtime.identity.verification import check_statements
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.store.embedded import EmbeddedStore
from daemon_runtime.store.entity_table import COPY_PREFIX, FORMAT_VERSION, STORE_FILE, EntityTable, is_raised_flag
from daemon_runtime.store.location import FOLLOWS, followed, locate, location_of
from daemon_runtime.store.protocol import (
    ACL,
    ENFORCED_FLAG,
    GRANT,
    POLICY_TYPES,
    PRUNED_BEFORE,
    REVOCATION,
    SETTING,
    Entity,
    setting_of,
)
from daemon_runtime.store.schemas import entity_id_for, our_schemas

_RECORDS_AT_ONCE = 10_000


class Restored(msgspec.Struct):
    made_at: str
    files: list[str] = []
    """Those that the home had lost."""
    policy: bool = False
    """Whether the backup held an embedded store."""
    still_ended: list[str] = []
    """The agents with a grant that was suspended, revoked or deleted since the backup, and stays ended."""
    still_lost: list[str] = []
    """Databases that are newer than the backup."""


def restore(home: Home, source: Path) -> Restored:
    with _opened(source) as (archive, header):
        home.make_again(_ids_of(header.owner))
        with (
            TemporaryDirectory(prefix=".restore-", dir=home.path) as scratch,
            home.locked(SHIPPING_LOCK),
            home.locked(REFRESH_LOCK),
        ):
            job = _Restore(home, header, Path(scratch))
            job.unpack(archive)
            job.run()
    if job.result.policy:
        with closing(EmbeddedStore(location_of(EMBEDDED, {}, home))) as store:
            if followed(home) == EMBEDDED:
                ship(store)
    with closing(EntityTable(locate({}, home))) as table:
        with table.transaction():
            table.touch()
        check_statements(home, table)
    if job.result.files:
        time.sleep(RECHECK_SECONDS)  # A gate takes that long to see that a file is another.
    return job.result


@contextmanager
def _opened(source: Path) -> Iterator[tuple[ZipFile, BackupHeader]]:
    """Reads all of it first, so that a bad file changes nothing."""
    try:
        archive = ZipFile(source)
        header = msgspec.json.decode(archive.read(HEADER), type=BackupHeader)
        paths = [Path(name) for name in archive.namelist()]
        report_progress("Checking the backup")
        is_whole = not archive.testzip() and all(it.parts and not it.is_absolute() and is_backed_up(it) for it in paths)
    except (FileNotFoundError, IsADirectoryError):
        raise InputError(f"there is no file {source}; name one that `grantgate home backup` wrote") from None
    except (BadZipFile, KeyError, ValueError, EOFError, RuntimeError, zlib.error):
        is_whole = False
    if not is_whole:
        raise InputError(f"{source} is damaged or is no backup; name a file that `grantgate home backup` wrote")
    with archive:
        if header.format != BACKUP_FORMAT:
            raise InputError(f"{source} has format {header.format} and this reads {BACKUP_FORMAT}; upgrade grantgate")
        yield archive, header


def _ids_of(user: str | None) -> tuple[int, int] | None:
    with suppress(KeyError):
        return pwd.getpwnam(user or "")[2:4]
    return None


class _Restore:
    def __init__(self, home: Home, header: BackupHeader, scratch: Path) -> None:
        self._home, self._header, self._scratch = home, header, scratch
        # Without a token, which a damaged home could not check.
        self._author = system_author(os.environ)
        self._unpacked: dict[Path, Path] = {}
        self._manifest = home.manifest()
        self.result = Restored(header.made_at)

    def unpack(self, archive: ZipFile) -> None:
        for number, member in enumerate(tracked(archive.infolist(), "Unpacking files")):
            if member.filename == HEADER or member.is_dir():
                continue
            name, path = Path(member.filename), self._scratch / str(number)
            with open(create_private(path, os.O_WRONLY, self._home.path), "wb") as file, archive.open(member) as packed:
                shutil.copyfileobj(packed, file)
            if name.suffix == ".db":
                self._prepare_database(name.name, path)
            # Of an agent's keys, the newest is preferred.
            os.utime(path, (time.time(), time.mktime((*member.date_time, 0, 0, -1))))
            self._unpacked[name] = path

    def _prepare_database(self, name: str, path: Path) -> None:
        if not is_sound(path):
            raise InputError(f"the backup's {name} is damaged; restore another backup")
        with closing(connect(path)) as connection:
            if name == STORE_FILE and connection.execute("PRAGMA user_version").fetchone() != (FORMAT_VERSION,):
                raise InputError(f"the backup's {name} has a newer format; upgrade grantgate")
            if name.startswith(COPY_PREFIX):
                # The store may have revoked anything since, so this allows nothing until it is refreshed.
                connection.execute("DELETE FROM state WHERE name IN ('refreshed_at', 'stamp')")

    def run(self) -> None:
        home, backed_up = self._home, self._header.manifest
        lost = lost_databases(home)
        is_same_home = any(map(self._is_same_database, backed_up))
        with home.locked(SETUP_LOCK):
            # Listed first, so that no gate makes an empty database meanwhile. Running gates know the earlier ids.
            manifest = home.manifest()
            databases = [name.name for name in self._unpacked if name.suffix == ".db"]
            for name in databases:
                ids = backed_up.get(name, [])
                manifest[name] = [*(it for it in manifest.get(name, []) if it and it not in ids), *ids]
            home.write_manifest({name: ids for name, ids in manifest.items() if ids})
            # The store comes last, since calls are denied until it is there.
            for name in sorted(databases, key=lambda name: name == STORE_FILE):
                is_there = name not in lost and (home.path / name).exists()
                if not is_there:
                    move_aside(home, name)
                    self._place(Path(name))
                elif name != STORE_FILE and not (self._is_same_database(name) or is_rebuilt(name)):
                    self._overwrite_database(name)
        give_up(home, [name for name in lost if name not in databases and is_rebuilt(name)])
        self.result.still_lost = [it for it in lost if it not in databases and not is_rebuilt(it)]

        for path in self._unpacked:
            if path.suffix != ".db" and path.parts[0] != JOURNALS and self._is_lost_file(path, is_same_home):
                self._place(path)
        self.result.policy = STORE_FILE in databases
        if self.result.policy and STORE_FILE not in self.result.files:
            self._restore_into_store(self._unpacked[Path(STORE_FILE)])
        self._restore_journals()
        for folder in {(home.path / name).parent for name in self.result.files}:
            flush_folder(folder)

    def _is_same_database(self, name: str) -> bool:
        """Whether the home's is a later state of the backup's, and not one that was begun after a loss."""
        ours = current_id(self._manifest, name)
        return ours is not None and ours == current_id(self._header.manifest, name)

    def _overwrite_database(self, name: str) -> None:
        """Through SQLite, since others may have it open."""
        with closing(connect(self._unpacked[Path(name)])) as source, closing(connect(self._home.path / name)) as target:
            source.backup(target)
        self.result.files.append(name)

    def _is_lost_file(self, name: Path, is_same_home: bool) -> bool:
        live = self._home.path / name
        if not (live.exists() and live.stat().st_size):
            return True
        # A key file is named after its content, so one that differs is damaged.
        is_replaced = name.parts[0] == KEYS or (name.name == FOLLOWS and not is_same_home)
        return is_replaced and not filecmp.cmp(live, self._unpacked[name], shallow=False)

    def _place(self, name: Path, at: Path | None = None, *, replaces: bool = True) -> None:
        at = at or name
        with self._unpacked[name].open("rb") as file:
            flush_to_disk(file.fileno())
        (os.replace if replaces else os.link)(self._unpacked[name], self._home.folder(*at.parts[:-1]) / at.name)
        self.result.files.append(str(at))

    def _restore_into_store(self, backup: Path) -> None:
        """In place, so that the policy changes at one instant and the records that the store holds stay."""
        with closing(EntityTable(location_of(EMBEDDED, {}, self._home))) as table:
            table.query("ATTACH ? AS backup", (str(backup),))
            with table.transaction() as execute:
                # A store that was begun afresh has deleted nothing.
                grants = table.of_type(GRANT) if self._is_same_database(STORE_FILE) else None
                # Without these, an agent that was enforced since would be permissive again, or a revoked key good.
                kept = [*filter(is_raised_flag, table.of_type(ENFORCED_FLAG)), *table.of_type(REVOCATION)]
                kept += [setting for setting in table.of_type(SETTING) if setting.snapshot.get("value")]
                kept += [*filter(is_freeze, table.of_type(ACL)), *table.of_type(HISTORY)]
                before = _policy_of(table)
                execute(
                    "INSERT INTO main.observations SELECT * FROM backup.observations"
                    " WHERE (entity_id, observed_at) NOT IN (SELECT entity_id, observed_at FROM main.observations)"
                    " ORDER BY rowid",
                    (),
                )
                for name in ("entities", "schemas"):
                    execute(f"DELETE FROM main.{name}", ())
                    execute(f"INSERT INTO main.{name} SELECT * FROM backup.{name} ORDER BY rowid", ())
                for entity in kept:
                    table.put(entity)
                if grants is not None:
                    self._keep_ended(table, {grant.entity_id: grant.snapshot for grant in grants})
                self._record(table, before)
                table.touch()

            # In steps, so that a revocation need not wait for millions of records.
            since = _pruned_before(table)
            [(last,)] = table.query("SELECT coalesce(max(rowid), 0) FROM backup.records")
            for start in tracked(range(0, last, _RECORDS_AT_ONCE), "Restoring records"):
                table.query(
                    "INSERT OR IGNORE INTO main.records SELECT * FROM backup.records"
                    " WHERE rowid > ? AND rowid <= ? AND observed_at >= ?",
                    (start, start + _RECORDS_AT_ONCE, since),
                )

    def _keep_ended(self, table: EntityTable, latest: Mapping[str, Mapping[str, Any]]) -> None:
        """`latest` has each grant's fields before the restore. Only an ended grant can have been deleted."""
        ended = set()
        for entity in table.of_type(GRANT):
            fields = latest.get(entity.entity_id, {"status": "revoked", "status_reason": "deleted since the backup"})
            status = {name: fields.get(name) for name in ("status", "status_reason")}
            if status["status"] in ("suspended", "revoked") and entity.snapshot.get("status") not in (
                status["status"],
                "revoked",
            ):
                table.put(Entity(entity.entity_id, GRANT, {**entity.snapshot, **status}))
                ended.add(AgentGrant.from_entity(entity).holder)
        self.result.still_ended = sorted(ended)

    def _record(self, table: EntityTable, before: list[Entity]) -> None:
        reason, revisions = f"from the backup of {self._header.made_at}", revisions_between(before, _policy_of(table))
        for fields in to_stored(revisions, format_time(time.time()), "home restore", reason, self._author):
            table.put(Entity(entity_id_for(our_schemas()[HISTORY], fields), HISTORY, fields))

    def _restore_journals(self) -> None:
        """Each goes among those that wait to be shipped, and the shipper's notes say how much of it does."""
        with closing(EntityTable(locate({}, self._home))) as table:
            pruned_before = _pruned_before(table)
        for name, unpacked in self._unpacked.items():
            if name.parts[0] != JOURNALS:
                continue
            paths = [journal_path(self._home, name.stem, shipped=shipped) for shipped in (False, True)]
            live = next((path for path in paths if path.exists()), None)
            if live is None:
                with unpacked.open("rb") as file:
                    if pruned_before and ends_before(file, name.stem, pruned_before):
                        continue
            elif live.stat().st_size >= unpacked.stat().st_size or _has_writer(live):
                continue
            # A running gate may have just put back its own, which is longer.
            with suppress(FileExistsError):
                self._place(name, Path(JOURNALS, name.name), replaces=live is not None)
            journal_path(self._home, name.stem, shipped=True).unlink(missing_ok=True)


def _policy_of(table: EntityTable) -> list[Entity]:
    return [entity for entity_type in (*POLICY_TYPES, STEP) for entity in table.of_type(entity_type)]


def _pruned_before(table: EntityTable) -> str:
    return setting_of(table.of_type(SETTING), PRUNED_BEFORE) or ""


def _has_writer(journal: Path) -> bool:
    with journal.open("rb") as file:
        return not try_lock(file.fileno())
