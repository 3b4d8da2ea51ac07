"""The trail, newest first. What the store cannot select is sifted here, a bounded stretch for each request."""

import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace
from starlette.responses import Response

from daemon_runtime.audit.trail import read_trail
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.timestamps import format_time, parse_moment, parse_time
from daemon_runtime.policy.acl import is_glob
from daemon_runtime.store.protocol import Record, RecordQuery, position
from mcp_gateway.api.routing import AGENT, ApiCall, RequestModel, reply, route

_SIFTED_FOR_A_PAGE = 4000
_SIFTED_FOR_A_CHART = 20_000
_BUCKETS = 48
_SEARCHED = ("agent_sub", "operator", "decision", "reason", "outcome", "args_summary", "call_id", "run_id")


class _AuditFilter(RequestModel, frozen=True):
    operator: str | None = None
    since: str | None = None
    until: str | None = None
    result: Literal["allowed", "denied"] | None = None
    q: Annotated[str, Meta(max_length=200)] = ""


class _AuditPageQuery(_AuditFilter, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    cursor: str | None = None


def _selection(call: ApiCall, wanted: _AuditFilter) -> tuple[RecordQuery, Callable[[Record], bool]]:
    """What the store is asked for, and the test that each record must then pass."""
    since, until = (text and parse_moment(text, time.time()) for text in (wanted.since, wanted.until))
    agent = None if is_glob(call.agent) else call.agent
    words = wanted.q.casefold().split()
    readable: dict[str, bool] = {}

    def passes(record: Record) -> bool:
        subject = str(record.get("agent_sub", ""))
        if subject not in readable:
            readable[subject] = call.reads(subject)
        if not readable[subject] or wanted.result not in (None, record.get("result")):
            return False
        text = _text_of(record) if words else ""
        return all(word in text for word in words)

    return RecordQuery(agent=agent, operator=wanted.operator, since=since, until=until, newest_first=True), passes


def _text_of(record: Record) -> str:
    tool = f"{record.get('mcp_server')}:{record.get('tool_name')}"
    return " ".join([tool, *[str(record.get(name, "")) for name in _SEARCHED]]).casefold()


def _position(cursor: str) -> tuple[str, str]:
    try:
        return msgspec.json.decode(urlsafe_b64decode(cursor), type=tuple[str, str])
    except (ValueError, msgspec.DecodeError):
        raise InputError("the cursor is not one of ours; send a page's `next_cursor` unchanged") from None


def page(call: ApiCall) -> Response:
    wanted = call.query(_AuditPageQuery)
    query, passes = _selection(call, wanted)
    store_selects = query.agent is not None or (call.agent == "*" and "*" in call.operator.admin_of)
    most = wanted.limit if store_selects and not (wanted.q or wanted.result) else _SIFTED_FOR_A_PAGE
    # One more than is read shows whether anything follows.
    query = replace(query, after=_position(wanted.cursor) if wanted.cursor else None, limit=most + 1)
    records: list[Record] = []
    last, cursor = ("", ""), None
    with call.services.store() as store:
        for count, record in enumerate(read_trail(store, query)):
            if count == most or len(records) == wanted.limit:
                cursor = urlsafe_b64encode(msgspec.json.encode(last)).decode()
                break
            last = position(record)
            if passes(record):
                records.append(record)
    return reply({"records": records, "next_cursor": cursor, "read_back_to": last[0] if cursor else None})


def summary(call: ApiCall) -> Response:
    query, passes = _selection(call, call.query(_AuditFilter))
    end = parse_time(query.until) if query.until else time.time()
    calls, oldest, complete = [], format_time(end), True
    with call.services.store() as store:
        for count, record in enumerate(read_trail(store, replace(query, limit=_SIFTED_FOR_A_CHART + 1))):
            if count == _SIFTED_FOR_A_CHART:
                complete = False
            # An amendment whose decision was pruned has no time.
            elif observed_at := position(record)[0]:
                oldest = observed_at
                if passes(record):
                    calls.append((parse_time(observed_at), record.get("result") == "allowed"))
    start = min(parse_time(query.since if complete and query.since else oldest), end - 1)
    width = (end - start) / _BUCKETS
    counts = [{"allowed": 0, "denied": 0} for _ in range(_BUCKETS)]
    for moment, allowed in calls:
        counts[max(0, min(int((moment - start) / width), _BUCKETS - 1))]["allowed" if allowed else "denied"] += 1
    buckets = [{"start": format_time(start + index * width), **count} for index, count in enumerate(counts)]
    return reply({"since": format_time(start), "until": format_time(end), "complete": complete, "buckets": buckets})


ROUTES = [
    route("GET", AGENT + "/mcp/audit", page, "admin"),
    route("GET", AGENT + "/mcp/audit/summary", summary, "admin"),
]
