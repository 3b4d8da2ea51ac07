"""Reads the audit trail: the store's records, overlaid with what this home has yet to ship."""

import heapq
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from daemon_runtime.audit.chain import Line, all_journal_ids, read_journal, time_prefix
from daemon_runtime.audit.shipper import unshipped_lines
from daemon_runtime.audit.tail import lines_since, times_since
from daemon_runtime.base.progress import tracked
from daemon_runtime.home import Home
from daemon_runtime.policy.calls import split_label
from daemon_runtime.store.protocol import EntityStore, Record, RecordQuery, position
from daemon_runtime.store.sql_store import SqlStore

# Records beyond a query's limit are dropped this many at a time.
_SLACK = 1000
# Where the newest calls hold too few that match, this many times more are read.
_WIDENING = 16


def tool_filter(text: str | None) -> tuple[str | None, str | None]:
    """The server and the tool that `bank:send`, `bank:*`, `tool:bank:send` or `send` selects. None is any."""
    text = (text or "").strip()
    if text.startswith(("tool:", "prompt:", "resource:")) and text.count(":") > 1:
        text = text.partition(":")[2]
    server, name = split_label(text) if ":" in text else ("", text)
    return None if server in ("", "*") else server, None if name in ("", "*") else name


def read_trail(store: EntityStore, query: RecordQuery) -> Iterator[Record]:
    """A call is here as soon as it was decided."""
    # The journals come first: a record shipped meanwhile is then seen twice, and not missed.
    amendments: dict[str, Record] = {}
    local = {it["call_id"]: it for it in _gather(unshipped_lines(store.location.home), query, amendments)}
    wider = replace(query, limit=query.limit and query.limit + len(local))
    stored = (
        {**record, **amendments.get(record["call_id"], {})}
        for record in _stored(store, wider)
        if record["call_id"] not in local
    )
    return islice(heapq.merge(stored, local.values(), key=position, reverse=query.newest_first), query.limit)


def _stored(store: EntityStore, query: RecordQuery) -> Iterator[Record]:
    """A back end need not know every filter."""
    if isinstance(store, SqlStore):
        return store.records(query)
    if query.agents is not None:
        agents = [it for it in query.agents if query.agent in (None, it)]
        each = (_stored(store, replace(query, agent=agent, agents=None)) for agent in agents)
        return heapq.merge(*each, key=position, reverse=query.newest_first)
    may_be_ignored = query.call_id or query.run or query.server or query.tool or query.result
    return filter(query.admits, store.records(replace(query, limit=None) if may_be_ignored else query))


def read_journals(home: Home, query: RecordQuery, *, new_only: bool = False) -> Iterator[Record]:
    """This home's records alone. With `new_only`, only those of writers that began at or after `query.since`."""
    first = time_prefix(query.since or "") if new_only else ""
    chain_ids = [it for it in all_journal_ids(home) if it >= first]
    wanted = query.limit if query.newest_first else None
    while True:
        recent = wanted and _time_of_newest(home, chain_ids, wanted)
        since = max(recent or "", query.since or "")
        read = partial(lines_since, home, since=since) if since else partial(read_journal, home)
        found = _gather(
            (line for it in tracked(chain_ids, "Reading journals") for line in read(it, mentions=_mention_of(query))),
            replace(query, since=since or None),
        )
        if not wanted or since == (query.since or "") or len(found) >= (query.limit or 0):
            return islice(found, query.limit)
        wanted *= _WIDENING


def _mention_of(query: RecordQuery) -> bytes:
    """Text that the line of every matching decision holds, and that few others do."""
    values = (query.call_id, query.run, query.tool, query.agent, query.operator, query.server, query.result)
    # Any other character has several spellings in JSON.
    plain = (it for it in values if it and re.fullmatch(r"[\w.@:/ -]+", it, re.ASCII))
    return next((f'"{it}"'.encode() for it in plain), b"")


def _time_of_newest(home: Home, chain_ids: list[str], count: int) -> str | None:
    """A time since which that many calls were decided. None if there are fewer."""
    times: list[str] = []
    for chain_id in reversed(chain_ids):
        for time in times_since(home, chain_id, times[0] if len(times) == count else "", count):
            (heapq.heappushpop if len(times) == count else heapq.heappush)(times, time)
    return times[0] if len(times) == count else None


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
