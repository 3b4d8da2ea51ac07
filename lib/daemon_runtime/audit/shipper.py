"""Moves records from the journals, those of dead writers too, into the store.

A cursor moves only after the store has taken a batch. A crash in between repeats the batch, which changes nothing.
"""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import BinaryIO

from daemon_runtime.audit.chain import (
    JOURNALS,
    SHIPPED,
    Line,
    all_journal_ids,
    is_finished,
    journal_ids,
    journal_path,
    read_journal,
    read_lines,
)
from daemon_runtime.audit.progress import Cursor, Progress, SetAside
from daemon_runtime.base.progress import report_progress
from daemon_runtime.home import REFRESH_LOCK, SHIPPING_LOCK, Home
from daemon_runtime.store.embedded import EmbeddedStore
from daemon_runtime.store.protocol import RECORD, EntityStore, Record
from daemon_runtime.store.schemas import register_schemas

_GIVE_WAY_SECONDS = 1.0


def ship(store: EntityStore, *, again: bool = False) -> int:
    """Delivers what the journals held when it began, and says how many records that was.

    With `again`, that includes what was shipped before, for a store that has lost it.
    """
    home, url = store.location.home, store.location.url
    if not (home.path / JOURNALS).exists():
        return 0
    with home.locked(SHIPPING_LOCK), closing(Progress(home)) as progress:
        noted, counted = progress.deliveries(url), _deliveries(store)
        if again or counted < (noted or 0):
            cursors = progress.cursors()
            progress.rewind(it for it in all_journal_ids(home) if it in cursors and cursors[it].store == url)
        if again or counted != noted:
            _reopen_unfinished(home, progress)
            _offer_again(store, progress, _name_unreadable_lines(home, progress))
            progress.note_deliveries(url, _deliveries(store))
        batch = _Batch(store, progress)
        for chain_id in journal_ids(home):
            with journal_path(home, chain_id).open("rb") as file:
                batch.read(file, chain_id)
        batch.send()
        return batch.delivered


def _deliveries(store: EntityStore) -> int:
    """Only the embedded store counts them. Fewer than were noted means that it was restored from a backup."""
    return store.deliveries() if isinstance(store, EmbeddedStore) else 0


def _reopen_unfinished(home: Home, progress: Progress) -> None:
    """Takes back each journal that was put away, and that the notes do not show as shipped to its end."""
    cursors = progress.cursors()
    for chain_id in journal_ids(home, shipped=True):
        put_away, live = journal_path(home, chain_id, shipped=True), journal_path(home, chain_id)
        if put_away.stat().st_size > cursors.get(chain_id, Cursor(chain_id)).offset and not live.exists():
            put_away.rename(live)


def _name_unreadable_lines(home: Home, progress: Progress) -> set[str]:
    """The calls of those lines that an earlier version set aside as unreadable, and this one reads."""
    unreadable = {(row.chain_id, row.line) for row in progress.set_aside() if row.call_id is None}
    call_ids = set()
    for chain_id in {chain_id for chain_id, _ in unreadable}:
        for line in read_journal(home, chain_id):
            if line.record and (chain_id, line.number) in unreadable:
                numbers = range(line.number + 1 - line.text.count(b"\n"), line.number + 1)
                progress.name_call(chain_id, numbers, line.record["call_id"])
                call_ids.add(line.record["call_id"])
    return call_ids


def retry_set_aside(store: EntityStore) -> int:
    """Offers the store the calls that it once refused, each as it now stands, and says how many it took."""
    home = store.location.home
    with home.locked(SHIPPING_LOCK), closing(Progress(home)) as progress:
        _name_unreadable_lines(home, progress)
        return _offer_again(store, progress, {row.call_id for row in progress.set_aside() if row.call_id})


def _offer_again(store: EntityStore, progress: Progress, call_ids: set[str]) -> int:
    records = _whole_records(store.location.home, call_ids)
    if records:
        register_schemas(store, RECORD)
    taken = 0
    waiting = iter(records)
    while batch := list(islice(waiting, store.batch_size)):
        refused = store.deliver(batch)
        progress.settle({record["call_id"] for record in batch}, refused)
        taken += len(batch) - len(refused)
    return taken


def _whole_records(home: Home, call_ids: set[str]) -> list[Record]:
    """A call's lines may lie in several journals, and on both sides of the one that was refused."""
    records: dict[str, Record] = {}
    for chain_id in all_journal_ids(home) if call_ids else ():
        for line in read_journal(home, chain_id):
            if line.record and line.record["call_id"] in call_ids:
                records.setdefault(line.record["call_id"], {}).update(line.record)
    return list(records.values())


def unshipped_lines(home: Home) -> Iterator[Line]:
    with closing(Progress(home)) as progress:
        cursors = [progress.cursor(chain_id) for chain_id in journal_ids(home)]
    for cursor in cursors:
        yield from read_journal(home, cursor.chain_id, cursor.offset, cursor.lines)


def backlog(home: Home) -> int:
    """The calls of which the store still lacks something."""
    return len({line.record["call_id"] for line in unshipped_lines(home) if line.record})


def _give_way_to_refresh(home: Home) -> None:
    """A batch can hold up the whole store, and each query of a refresh would wait behind another one."""
    deadline = time.monotonic() + _GIVE_WAY_SECONDS
    while home.is_locked(REFRESH_LOCK) and time.monotonic() < deadline:
        time.sleep(0.01)


class _Batch:
    """Gathers records across journals: hooks write one call each, and stores limit requests."""

    def __init__(self, store: EntityStore, progress: Progress) -> None:
        self._store, self._progress = store, progress
        self._records: dict[str, Record] = {}
        self._places: dict[str, tuple[str, int]] = {}
        self._last_lines: dict[str, Line] = {}
        self._set_aside: list[SetAside] = []
        self._finished: list[tuple[str, int]] = []
        self.delivered = 0

    def read(self, file: BinaryIO, chain_id: str) -> None:
        finished = is_finished(file)
        size = os.fstat(file.fileno()).st_size
        cursor = self._progress.cursor(chain_id)
        for line in read_lines(file, chain_id, cursor.offset, cursor.lines):
            if line.end > size:
                break
            if line.record:
                self._add(chain_id, line.number, line.record)
            elif line.number:
                self._set_aside.append(SetAside(chain_id, line.number, None, "the journal's line cannot be read"))
            self._last_lines[chain_id] = line
        if finished:
            self._finished.append((chain_id, size))

    def _add(self, chain_id: str, number: int, record: Record) -> None:
        call_id = record["call_id"]
        if known := self._records.get(call_id):
            known.update(record)
            return
        if len(self._records) >= self._store.batch_size:
            self.send()
        self._records[call_id], self._places[call_id] = record, (chain_id, number)

    def send(self) -> None:
        location = self._store.location
        if self._records:
            if not self.delivered:
                # Without an identity rule, a store may merge all of an agent's calls into one entity.
                register_schemas(self._store, RECORD)
            if location.is_remote:
                _give_way_to_refresh(location.home)
            refused = self._store.deliver(list(self._records.values()))
            self._set_aside += [SetAside(*self._places[call_id], call_id, why) for call_id, why in refused.items()]
            self.delivered += len(self._records) - len(refused)
            report_progress(f"Shipping: {self.delivered:,} records")
            if not location.is_remote:
                # Counted here and not read back, so that a restore in the middle of shipping shows too.
                self._progress.note_deliveries(location.url, (self._progress.deliveries(location.url) or 0) + 1)
        if self._last_lines:
            cursors = (
                Cursor(chain, line.end, line.number + 1, line.hash, location.url)
                for chain, line in self._last_lines.items()
            )
            self._progress.advance(cursors, self._set_aside)
        for chain_id, size in self._finished:
            location.home.folder(JOURNALS, SHIPPED)
            # A writer puts its whole journal back over an older copy from a backup.
            if (path := journal_path(location.home, chain_id)).stat().st_size == size:
                path.rename(journal_path(location.home, chain_id, shipped=True))
        self._records, self._places, self._last_lines, self._set_aside, self._finished = {}, {}, {}, [], []
