"""Removes old records from the store and from this home, so that `verify` still passes."""

from contextlib import closing
from typing import BinaryIO

from msgspec import Struct

from daemon_runtime.admin.history.writing import commit_policy
from daemon_runtime.audit.chain import journal_ids, journal_path, read_lines, time_prefix
from daemon_runtime.audit.progress import Progress
from daemon_runtime.audit.shipper import ship
from daemon_runtime.base.progress import report_progress, tracked
from daemon_runtime.home import SHIPPING_LOCK
from daemon_runtime.store.protocol import PRUNED_BEFORE, SETTING, Change, EntityStore, position, setting_of


class Pruned(Struct, frozen=True):
    before: str
    records: int
    journals: int


def prune(store: EntityStore, before: str, operator: str) -> Pruned:
    """A journal goes whole, once its writer is gone and all of it is shipped and old."""
    home = store.location.home
    ship(store)
    with home.locked(SHIPPING_LOCK), closing(Progress(home)) as progress:
        if (setting_of(store.entities(SETTING), PRUNED_BEFORE) or "") < before:
            # Written first: from now on no host's `verify` expects older records.
            setting = {"setting": PRUNED_BEFORE, "value": before, "changed_by": operator}
            commit_policy(store, [Change(SETTING, setting)], "audit prune")
        report_progress("Removing old records")
        records = store.prune(before)
        kept = {row.chain_id for row in progress.set_aside()}
        journals = 0
        for chain_id in tracked(journal_ids(home, shipped=True), "Removing old journals"):
            path = journal_path(home, chain_id, shipped=True)
            with path.open("rb") as file:
                if chain_id not in kept and ends_before(file, chain_id, before):
                    progress.rewind([chain_id])
                    path.unlink()
                    journals += 1
    return Pruned(before, records, journals)


def ends_before(journal: BinaryIO, chain_id: str, before: str) -> bool:
    records = (line.record for line in read_lines(journal, chain_id) if line.record)
    return chain_id < time_prefix(before) and all(position(record)[0] < before for record in records)
