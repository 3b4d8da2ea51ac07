"""Reads the audit trail: the store's records, overlaid with what this home has yet to ship."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from daemon_runtime.audit.chain import Line, all_journal_ids, read_journal, time_prefix
from daemon_runtime.audit.shipper import unshipped_lines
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
    # The journals come first: a record shipped meanwhile is then seen twice, and not missed.
    amendments: dict[str, Record] = {}
    local = {it["call_id"]: it for it in _gather(unshipped_lines(store.location.home), query, amendments)}
    wider = replace(query, limit=query.limit and query.limit + len(local))
    stored = (
        {**record, **amendments.get(record["call_id"], {})}
        for record in store.records(wider)
        if record["call_id"] not in local
    )
    return islice(heapq.merge(stored, local.values(), key=position, reverse=query.newest_first), query.limit)


def read_journals(home: Home, query: RecordQuery, *, new_only: bool = False) -> Iterator[Record]:
    """This home's records alone. With `new_only`, only those of writers that began at or after `query.since`."""
    first = time_prefix(query.since or "") if new_only else ""
    lines = (line for it in all_journal_ids(home) if it >= first for line in read_journal(home, it))
    return islice(_gather(lines, query), query.limit)


def _gather(lines: Iterable[Line], query: RecordQuery, amendments: dict[str, Record] | None = None) -> list[Record]:
    """The calls that match, in the query's order. Lines that amend any other call are put in `amendments`."""
    records: dict[str, Record] = {}
    in_order = partial(sorted, key=position, reverse=query.newest_first)
    for record in filter(None, (line.record for line in lines)):
        call_id = record["call_id"]
        if "result" in record:
            if query.admits(record):
                records[call_id] = record
            if query.limit and len(records) > 2 * query.limit + _SLACK:
                records = {kept["call_id"]: kept for kept in in_order(records.values())[: query.limit]}
        elif call_id in records:
            records[call_id].update(record)
        elif amendments is not None:
            amendments.setdefault(call_id, {}).update(record)
    return in_order(records.values())


def follow_trail(
    read: Callable[[RecordQuery], Iterator[Record]], query: RecordQuery, past: Iterator[Record], remote: bool
) -> Iterator[Record]:
    """Yields `past`, then each later call once, without end."""
    shown: dict[str, str] = {}
    since, records, read_at = None, past, time.time()
    while True:
        # From when the reading began: however long that took, the next one leaves no gap.
        horizon = format_time(read_at - (_LATE_SECONDS if remote else 5))
        for record in records:
            since = since or position(record)[0]
            if record["call_id"] not in shown:
                if position(record)[0] >= horizon:
                    shown[record["call_id"]] = position(record)[0]
                yield record
        shown = {call_id: at for call_id, at in shown.items() if at >= horizon}
        since = max(horizon, since or "", query.since or "")
        time.sleep(5 * _FOLLOW_SECONDS if remote else _FOLLOW_SECONDS)
        read_at = time.time()
        records = read(replace(query, since=since))
