"""Pages through a SQL table of (call_id, observed_at, agent_sub, operator, snapshot as JSON text)."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from daemon_runtime.database import Database, LocalDatabase
from daemon_runtime.store.protocol import Record, RecordQuery

_PAGE = 2000


def stream_records(
    database: Database, table: str, query: RecordQuery, decode: Callable[[str], Record] = msgspec.json.decode
) -> Iterator[Record]:
    """Each page is a query of its own, so a slow reader holds no lock and no snapshot."""
    past, order = ("<", "DESC") if query.newest_first else (">", "ASC")
    # Given both, SQLite would take the operator's index, though one operator runs many agents. `+` hides it.
    operator = "+operator" if query.agent and isinstance(database, LocalDatabase) else "operator"
    after, left = query.after, query.limit
    while left is None or left > 0:
        since, until = query.since, query.until
        # With both a bound and a position on one side, SQLite would scan from the bound on every page.
        if after and query.newest_first and until and after[0] < until:
            until = None
        if after and not query.newest_first and since and after[0] >= since:
            since = None
        conditions: dict[str, tuple[Any, ...]] = {
            "agent_sub = ?": (query.agent,),
            f"{operator} = ?": (query.operator,),
            "observed_at >= ?": (since,),
            "observed_at < ?": (until,),
            f"(observed_at, call_id) {past} (?, ?)": after or (None,),
        }
        used = {sql: values for sql, values in conditions.items() if None not in values}
        size = min(left or _PAGE, _PAGE)
        rows = database.query(
            f"SELECT observed_at, call_id, snapshot FROM {table} WHERE {' AND '.join(used) or 'TRUE'}"
            f" ORDER BY observed_at {order}, call_id {order} LIMIT {size}",
            [value for values in used.values() for value in values],
        )
        for row in rows:
            yield decode(row[2])
        if len(rows) < size:
            return
        after, left = (rows[-1][0], rows[-1][1]), None if left is None else left - size
