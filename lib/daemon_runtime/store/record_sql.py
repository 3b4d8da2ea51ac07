"""Selects from the SQL table `records`: (call_id, observed_at, agent_sub, operator, snapshot as JSON)."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from daemon_runtime.database import Database, LocalDatabase
from daemon_runtime.store.protocol import Record, RecordQuery

_PAGE = 2000

# For a SQLite file that lacks them. Queries give the same answers without. postgres/rules.sql has the same two.
LATER_INDEXES = (
    "CREATE INDEX IF NOT EXISTS records_by_run ON records (json_extract(snapshot, '$.run_id'), observed_at, call_id)",
    # Without the first column, which never varies, SQLite would prefer the index of all records.
    "CREATE INDEX IF NOT EXISTS denied_records"
    " ON records (json_extract(snapshot, '$.result'), observed_at, call_id, agent_sub, operator)"
    " WHERE json_extract(snapshot, '$.result') = 'denied'",
)


def _where(database: Database, query: RecordQuery) -> tuple[str, list[Any]]:
    is_local, after, since, until = isinstance(database, LocalDatabase), query.after, query.since, query.until
    field = "json_extract(snapshot, '$.{}')".format if is_local else "snapshot->>'{}'".format
    # SQLite has no figures by which to choose between indexes, so `+` hides each that would select more.
    is_narrow = bool(query.call_id or query.run or query.result == "denied")
    agent = "+agent_sub" if is_local and is_narrow else "agent_sub"
    operator = "+operator" if is_local and (is_narrow or query.agent or query.agents) else "operator"
    # With both a bound and a position on one side, SQLite would scan from the bound on every page.
    if after and query.newest_first and until and after[0] < until:
        until = None
    if after and not query.newest_first and since and after[0] >= since:
        since = None
    agents = sorted(query.agents or ())
    conditions: dict[str, tuple[Any, ...]] = {
        "call_id = ?": (query.call_id,),
        f"{agent} = ?": (query.agent,),
        f"{agent} IN ({', '.join('?' * len(agents)) or 'NULL'})": (None,) if query.agents is None else (*agents,),
        f"{operator} = ?": (query.operator,),
        f"{field('run_id')} = ?": (query.run,),
        f"{field('mcp_server')} = ?": (query.server,),
        f"{field('tool_name')} = ?": (query.tool,),
        "observed_at >= ?": (since,),
        "observed_at < ?": (until,),
        f"(observed_at, call_id) {'<' if query.newest_first else '>'} (?, ?)": after or (None,),
    }
    if query.result:
        # Spelt out, since a partial index serves no parameter.
        conditions[f"{field('result')} = '{'denied' if query.result == 'denied' else 'allowed'}'"] = ()
    used = {sql: values for sql, values in conditions.items() if None not in values}
    return " AND ".join(used) or "TRUE", [value for values in used.values() for value in values]


def stream_records(
    database: Database, table: str, query: RecordQuery, decode: Callable[[str], Record] = msgspec.json.decode
) -> Iterator[Record]:
    """Each page is a query of its own, so a slow reader holds no lock and no snapshot."""
    order, left = "DESC" if query.newest_first else "ASC", query.limit
    while left is None or left > 0:
        (where, parameters), size = _where(database, query), min(left or _PAGE, _PAGE)
        rows = database.query(
            f"SELECT observed_at, call_id, snapshot FROM {table} WHERE {where}"
            f" ORDER BY observed_at {order}, call_id {order} LIMIT {size}",
            parameters,
        )
        for row in rows:
            yield decode(row[2])
        if len(rows) < size:
            return
        query = msgspec.structs.replace(query, after=(rows[-1][0], rows[-1][1]))
        left = None if left is None else left - size


def count_records(database: Database, query: RecordQuery) -> int:
    where, parameters = _where(database, query)
    return int(database.query(f"SELECT count(*) FROM records WHERE {where}", parameters)[0][0])


def recorded_subjects(database: Database) -> list[str]:
    """Steps from each to the next in the index, where DISTINCT would read all of it."""
    rows = database.query(
        "WITH RECURSIVE found (subject) AS (SELECT min(agent_sub) FROM records UNION ALL"
        " SELECT (SELECT min(agent_sub) FROM records WHERE agent_sub > subject) FROM found WHERE subject IS NOT NULL)"
        " SELECT subject FROM found WHERE subject IS NOT NULL"
    )
    return [row[0] for row in rows]
