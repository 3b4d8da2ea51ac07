"""Reads records in order of time. A filtered query has no cursor and one bound, so each page moves that bound."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from daemon_runtime.base.errors import StoreError
from daemon_runtime.store.neotoma.client import Client
from daemon_runtime.store.neotoma.reading import PAGE, query
from daemon_runtime.store.neotoma.replies import Row
from daemon_runtime.store.protocol import RECORD, RecordQuery, position

_MOST_OFFSET = 2000
# Lets a short listing end within its first page, though that page's last instant is read again.
_SPARE_ROWS = 10


def _time(row: Row) -> str:
    return position(row.fields)[0]


def record_rows(client: Client, wanted: RecordQuery) -> Iterator[Row]:
    # Neotoma ignores a filter that it does not understand, so each is checked again. Without a `call_id`, an entity
    # is another program's.
    rows = (row for page in _pages(client, wanted) for row in page if isinstance(row.fields.get("call_id"), str))
    return islice((row for row in rows if row.entity_type == RECORD and wanted.admits(row.fields)), wanted.limit)


def _pages(client: Client, wanted: RecordQuery) -> Iterator[list[Row]]:
    """No instant is split between pages: Neotoma breaks ties by entity id, and we by call id."""
    backwards = wanted.newest_first
    equal = {"agent_sub": wanted.agent, "operator": wanted.operator}
    filters = {name: {"op": "eq", "value": value} for name, value in equal.items() if value is not None}

    def fetch(op: str, value: str, **terms: Any) -> list[Row]:
        terms |= {"sort_by": "snapshot.observed_at", "sort_order": "desc" if backwards else "asc"}
        bound = {"observed_at": {"op": op, "value": value}}
        return query(client, RECORD, snapshot_filters=filters | bound, **terms).entities

    starts = [*filter(None, [wanted.until if backwards else wanted.since, wanted.after and wanted.after[0]])]
    inclusive, exclusive = ("lte", "lt") if backwards else ("gte", "gt")
    op, start = inclusive, min(starts, default="9") if backwards else max(starts, default="0")
    size = PAGE if wanted.limit is None else min(wanted.limit + _SPARE_ROWS, PAGE)
    while rows := fetch(op, start, limit=size):
        last = _time(rows[-1])
        if len(rows) < size:
            op = ""
        elif _time(rows[0]) != last:
            rows, op = [row for row in rows if _time(row) != last], inclusive
        else:
            rows, op = [], exclusive
            while len(rows) % PAGE == 0 and (tied := fetch("eq", last, offset=len(rows))):
                rows += tied
                if len(rows) >= _MOST_OFFSET + PAGE:
                    raise StoreError(f"Neotoma cannot list all the calls made at {last}; name an agent")
        yield sorted(rows, key=lambda row: position(row.fields), reverse=backwards)
        is_past = last < (wanted.since or "") if backwards else wanted.until is not None and last >= wanted.until
        if not op or is_past:
            return
        if op == inclusive and last == start:
            raise StoreError(f"{client.url} does not filter by time; upgrade Neotoma to 0.22")
        start, size = last, PAGE
