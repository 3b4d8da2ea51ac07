"""Removes old records from the store and from this home, so that `verify` still passes."""

from contextlib import closing

from msgspec import Struct

from daemon_runtime.audit.chain import journal_ids, journal_path, read_lines
from daemon_runtime.audit.progress import Progress
from daemon_runtime.audit.shipper import ship
from daemon_runtime.store.protocol import PRUNED_BEFORE, SETTING, Change, EntityStore, position
from daemon_runtime.store.refresh import commit

DEFAULT_RETENTION = "90d"


class Pruned(Struct, frozen=True):
    before: str
    records: int
    journals: int


def prune(store: EntityStore, before: str, operator: str) -> Pruned:
    """A journal goes whole, once its writer is gone and all of it is shipped and old."""
    home = store.location.home
    ship(store)
    with home.locked("shipping"), closing(Progress(home)) as progress:
        settings = (entity.snapshot for entity in store.entities(SETTING))
        if all(fields.get("value", "") < before for fields in settings if fields.get("setting") == PRUNED_BEFORE):
            # Written first: from now on no host's `verify` expects older records.
            commit(store, [Change(SETTING, {"setting": PRUNED_BEFORE, "value": before, "changed_by": operator})])
        records = store.prune(before)
        kept = {row.chain_id for row in progress.set_aside()}
        journals = 0
        for chain_id in journal_ids(home, shipped=True):
            path = journal_path(home, chain_id, shipped=True)
            with path.open("rb") as file:
                records_in = (line.record for line in read_lines(file, chain_id) if line.record)
                # An amendment has no time of its own, and its call may be in an earlier journal that stays.
                old: set[str] = set()
                for record in records_in:
                    if "result" in record and position(record)[0] < before:
                        old.add(record["call_id"])
                    elif "result" in record or (
                        record["call_id"] not in old and _started(chain_id) >= _started(before)
                    ):
                        kept.add(chain_id)
                        break
            if chain_id not in kept:
                progress.forget(chain_id)
                path.unlink()
                journals += 1
    return Pruned(before, records, journals)


def _started(text: str) -> str:
    """The digits of a time, with which a chain's id begins."""
    return "".join(filter(str.isdigit, text))[:20]
