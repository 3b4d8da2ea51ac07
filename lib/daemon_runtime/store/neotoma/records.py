"""Reads records in order of time. A filtered query has no cursor and one bound, so each page moves that bound."""

from collections.abc import Iterator
from itertools import islice

from daemon_runtime.base.errors import StoreError
from daemon_runtime.store.neotoma.client import Client
from daemon_runtime.store.neotoma.reading import MOST_OFFSET, PAGE, query
from daemon_runtime.store.neotoma.replies import Row
from daemon_runtime.store.protocol import RECORD, RecordQuery, position

# Lets a short listing end within its first page, though that page's last instant is read again.
_SPARE_ROWS = 10


def _time(row: Row) -> str:
    return position(row.fields)[0]


def record_rows(client: Client, wanted: RecordQuery) -> Iterator[Row]:
    def is_wanted(row: Row) -> bool:
        # Without a `call_id`, an entity is another program's. And Neotoma ignores a filter that it does not understand.
        return row.entity_type == RECORD and isinstance(row.fields.get("call_id"), str) and wanted.admits(row.fields)

    def in_order(page: list[Row]) -> list[Row]:
        return sorted(page, key=lambda row: position(row.fields), reverse=wanted.newest_first)

    rows = (row for page in _pages(client, wanted) for row in in_order(page))
    return islice(filter(is_wanted, rows), wanted.limit)


def _pages(client: Client, wanted: RecordQuery) -> Iterator[list[Row]]:
    """No instant is split between pages: Neotoma breaks ties by entity id, and we by call id."""
    from_time, beyond_time = ("lte", "lt") if wanted.newest_first else ("gte", "gt")
    comparison, start = from_time, _first_time(wanted)
    size = PAGE if wanted.limit is None else min(wanted.limit + _SPARE_ROWS, PAGE)
    while len(rows := _fetch(client, wanted, comparison, start, limit=size)) >= size:
        last = _time(rows[-1])
        if _time(rows[0]) == last:  # One instant fills the page.
            yield _rows_at(client, wanted, last)
            comparison = beyond_time
        elif last == start:
            raise StoreError(f"{client.url} does not filter by time; upgrade Neotoma to 0.22")
        else:  # The last instant may go on, so the next page begins with it.
            yield [row for row in rows if _time(row) != last]
            comparison = from_time
        if _is_past_end(wanted, last):
            return
        start, size = last, PAGE
    yield rows


def _first_time(wanted: RecordQuery) -> str:
    """Times compare as text, so all lie between "0" and "9"."""
    resumed = wanted.after[0] if wanted.after else None
    if wanted.newest_first:
        return min(wanted.until or "9", resumed or "9")
    return max(wanted.since or "0", resumed or "0")


def _is_past_end(wanted: RecordQuery, time: str) -> bool:
    return time < (wanted.since or "0") if wanted.newest_first else time >= (wanted.until or "9")


def _rows_at(client: Client, wanted: RecordQuery, time: str) -> list[Row]:
    rows: list[Row] = []
    for offset in range(0, MOST_OFFSET + 1, PAGE):
        rows += (page := _fetch(client, wanted, "eq", time, offset=offset))
        if len(page) < PAGE:
            return rows
    raise StoreError(f"Neotoma cannot list all the calls made at {time}; name an agent")


def _fetch(client: Client, wanted: RecordQuery, comparison: str, time: str, **paging: int) -> list[Row]:
    equal = {
        "agent_sub": wanted.agent, "operator": wanted.operator, "call_id": wanted.call_id, "run_id": wanted.run,
        "mcp_server": wanted.server, "tool_name": wanted.tool, "result": wanted.result,
    }  # fmt: skip
    filters = {name: {"op": "eq", "value": value} for name, value in equal.items() if value is not None}
    filters["observed_at"] = {"op": comparison, "value": time}
    order = {"sort_by": "snapshot.observed_at", "sort_order": "desc" if wanted.newest_first else "asc"}
    return query(client, RECORD, snapshot_filters=filters, **order, **paging).entities
