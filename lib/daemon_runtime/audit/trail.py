"""Reads the audit trail: the store's records, overlaid with what this home has yet to ship."""

import heapq
import time
from collections.abc import Callable, Iterator
from itertools import islice

from msgspec.structs import replace

from daemon_runtime.audit.chain import all_journal_ids, read_journal, time_prefix
from daemon_runtime.audit.shipper import ship, unshipped_lines
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.home import Home
from daemon_runtime.store.protocol import EntityStore, Record, RecordQuery, position

_FOLLOW_SECONDS = 0.2
# Records beyond a query's limit are dropped this many at a time.
_SLACK = 1000
# Other hosts ship late, so following looks this far back for records that it has not shown.
_LATE_SECONDS = 120


def read_trail(store: EntityStore, query: RecordQuery) -> Iterator[Record]:
    """A call is here as soon as it was decided."""
    if not store.location.is_remote:
        ship(store)
        return store.records(query)
    # The journals come first: a record shipped meanwhile is then seen twice, and not missed.
    local, amendments = _unshipped(store.location.home, query)
    wider = replace(query, limit=query.limit and query.limit + len(local))
    stored = (
        {**record, **amendments.get(record["call_id"], {})}
        for record in store.records(wider)
        if record["call_id"] not in local
    )
    ordered = sorted(local.values(), key=position, reverse=query.newest_first)
    return islice(heapq.merge(stored, ordered, key=position, reverse=query.newest_first), query.limit)


def read_journals(home: Home, query: RecordQuery, *, new_only: bool = False) -> Iterator[Record]:
    """This home's records alone. With `new_only`, only those of writers that began at or after `query.since`."""
    first = time_prefix(query.since or "") if new_only else ""
    records: dict[str, Record] = {}
    for chain_id in all_journal_ids(home):
        if chain_id >= first:
            for line in read_journal(home, chain_id):
                _gather(line.record, query, records)
    return islice(sorted(records.values(), key=position, reverse=query.newest_first), query.limit)


def _gather(record: Record | None, query: RecordQuery, records: dict[str, Record]) -> bool:
    """False for an amendment to a call that is not among `records`."""
    if record is None:
        return True
    if "result" in record:
        if query.admits(record):
            records[record["call_id"]] = record
        if query.limit and len(records) > 2 * query.limit + _SLACK:
            for dropped in sorted(records.values(), key=position, reverse=query.newest_first)[query.limit :]:
                del records[dropped["call_id"]]
    elif record["call_id"] in records:
        records[record["call_id"]].update(record)
    else:
        return False
    return True


def _unshipped(home: Home, query: RecordQuery) -> tuple[dict[str, Record], dict[str, Record]]:
    records: dict[str, Record] = {}
    amendments: dict[str, Record] = {}
    for line in unshipped_lines(home):
        if line.record and not _gather(line.record, query, records):
            amendments.setdefault(line.record["call_id"], {}).update(line.record)
    return records, amendments


def follow_trail(
    read: Callable[[RecordQuery], Iterator[Record]], query: RecordQuery, past: Iterator[Record], remote: bool
) -> Iterator[Record]:
    """Yields `past`, then each later call once, without end."""
    shown: dict[str, str] = {}
    since, records = None, past
    while True:
        horizon = format_time(time.time() - (_LATE_SECONDS if remote else 5))
        for record in records:
            since = since or position(record)[0]
            if record["call_id"] not in shown:
                if position(record)[0] >= horizon:
                    shown[record["call_id"]] = position(record)[0]
                yield record
        shown = {call_id: at for call_id, at in shown.items() if at >= horizon}
        since = max(horizon, since or "", query.since or "")
        time.sleep(5 * _FOLLOW_SECONDS if remote else _FOLLOW_SECONDS)
        records = read(replace(query, since=since))
