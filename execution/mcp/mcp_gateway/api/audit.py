"""The trail: its pages, its counts, one call's story, and a stream of it.

The store selects all that it can. The rest is sifted here, a bounded stretch for each request.
"""

import asyncio
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import cache, partial
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from daemon_runtime.admin.story import NoSuchCall, find_call, tell_story
from daemon_runtime.audit.counts import count_calls
from daemon_runtime.audit.follower import Follower
from daemon_runtime.audit.shipper import unshipped_lines
from daemon_runtime.audit.trail import read_trail, tool_filter
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.timestamps import parse_moment
from daemon_runtime.policy.acl import is_glob
from daemon_runtime.store.protocol import EntityStore, Record, RecordQuery, position
from daemon_runtime.store.sql_store import SqlStore
from mcp_gateway.api.routing import AGENT, ApiCall, RequestModel, bearer, reply, route

_SIFTED_FOR_A_PAGE = 4000
# The most that one query may name: a parameter each in SQL, and a request each in any other store.
_MOST_AGENTS = 30_000
_MOST_AGENTS_ASKED_FOR = 200
_SEARCHED = ("agent_sub", "operator", "decision", "reason", "outcome", "args_summary", "commands", "call_id", "run_id")

_Test = Callable[[Record], bool]


class _AuditFilter(RequestModel, frozen=True):
    operator: str | None = None
    run: str | None = None
    tool: str | None = None
    since: str | None = None
    until: str | None = None
    result: Literal["allowed", "denied"] | None = None
    q: Annotated[str, Meta(max_length=200)] = ""


class _AuditPageQuery(_AuditFilter, frozen=True):
    order: Literal["newest", "oldest"] = "newest"
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    cursor: str | None = None


def _query(call: ApiCall, wanted: _AuditFilter) -> RecordQuery:
    since, until = (text and parse_moment(text, time.time()) for text in (wanted.since, wanted.until))
    server, tool = tool_filter(wanted.tool)
    return RecordQuery(
        agent=None if is_glob(call.agent) else call.agent, operator=wanted.operator, run=wanted.run,
        server=server, tool=tool, result=wanted.result, since=since, until=until,
    )  # fmt: skip


def _test(call: ApiCall, wanted: _AuditFilter) -> _Test:
    """Whether the caller may read a record, and it has the words of the search."""
    words, reads = wanted.q.casefold().split(), cache(call.reads)

    def passes(record: Record) -> bool:
        text = _text_of(record) if words else ""
        return reads(str(record.get("agent_sub", ""))) and all(word in text for word in words)

    return passes


def _text_of(record: Record) -> str:
    tool = f"{record.get('mcp_server')}:{record.get('tool_name')}"
    return " ".join([tool, *[str(record.get(name, "")) for name in _SEARCHED]]).casefold()


def _selection(call: ApiCall, store: EntityStore, wanted: _AuditFilter) -> tuple[RecordQuery, _Test | None]:
    """What the store is asked for and, unless that says all, the test that each record must then pass."""
    query = _query(call, wanted)
    is_exact = query.agent is not None or (call.agent == "*" and "*" in call.operator.admin_of)
    # A run's records are few, and its agent may be known by nothing else.
    if not is_exact and not query.run:
        # Named one by one, so that no other team's calls use up what is read.
        team = frozenset(filter(call.reads, _known_subjects(call, store)))
        if is_exact := len(team) <= (_MOST_AGENTS if isinstance(store, SqlStore) else _MOST_AGENTS_ASKED_FOR):
            query = replace(query, agents=team)
    return query, None if is_exact and not wanted.q else _test(call, wanted)


def _known_subjects(call: ApiCall, store: EntityStore) -> set[str]:
    if isinstance(store, SqlStore):
        unshipped = (line.record for line in unshipped_lines(store.location.home) if line.record)
        return {*(str(it["agent_sub"]) for it in unshipped if "agent_sub" in it), *store.recorded_subjects()}
    # Such a store cannot list them, so an agent is known by its grant or by a recent call.
    recent = read_trail(store, RecordQuery(newest_first=True, limit=_SIFTED_FOR_A_PAGE // 4))
    return {*(str(it["agent_sub"]) for it in recent if "agent_sub" in it), *call.services.grants()}


def _position(cursor: str) -> tuple[str, str]:
    try:
        return msgspec.json.decode(urlsafe_b64decode(cursor), type=tuple[str, str])
    except (ValueError, msgspec.DecodeError):
        raise InputError("the cursor is not one of ours; send a page's `next_cursor` unchanged") from None


def page(call: ApiCall) -> Response:
    wanted = call.query(_AuditPageQuery)
    after = _position(wanted.cursor) if wanted.cursor else None
    records: list[Record] = []
    last, cursor = ("", ""), None
    with call.services.store() as store:
        query, passes = _selection(call, store, wanted)
        most = _SIFTED_FOR_A_PAGE if passes else wanted.limit
        # One more than is read shows whether anything follows.
        query = replace(query, after=after, newest_first=wanted.order == "newest", limit=most + 1)
        for count, record in enumerate(read_trail(store, query)):
            if count == most or len(records) == wanted.limit:
                cursor = urlsafe_b64encode(msgspec.json.encode(last)).decode()
                break
            last = position(record)
            if not passes or passes(record):
                records.append(record)
    return reply({"records": records, "next_cursor": cursor, "read_back_to": last[0] if cursor else None})


def summary(call: ApiCall) -> Response:
    wanted = call.query(_AuditFilter)
    with call.services.store() as store:
        query, passes = _selection(call, store, wanted)
        return reply(count_calls(store, query, time.time(), passes))


def story(call: ApiCall, *, with_policy: bool = True) -> Response:
    """The policy of the call's time takes long to read in a large fleet."""
    call_id = call.request.path_params["call_id"]
    with call.services.store() as store:
        try:
            record = find_call(partial(read_trail, store), call_id.replace("\0", "?"))
        except NoSuchCall:
            record = None
        # Another team's call is as good as none.
        if record and call.operator.administers(str(record.get("agent_sub", ""))):
            return reply(tell_story(store if with_policy else None, record))
    raise HTTPException(404, str(NoSuchCall()))


def stream(call: ApiCall) -> Response:
    wanted = call.query(_AuditFilter)
    follower = Follower(_query(call, wanted), is_remote=call.services.location.is_remote)
    events = _events(call, wanted, follower)
    return StreamingResponse(events, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


async def _events(call: ApiCall, wanted: _AuditFilter, follower: Follower) -> AsyncIterator[bytes]:
    # The feed beats once a second, and ends with the server.
    async with aclosing(call.request.app.state.feed.follow()) as beats:
        async for _ in beats:
            if (events := await asyncio.to_thread(_next_events, call, wanted, follower)) is None:
                return
            yield events or b":\n\n"


def _next_events(call: ApiCall, wanted: _AuditFilter, follower: Follower) -> bytes | None:
    # A stream outlives its request's check, and must not outlive the token.
    if (operator := call.services.operators.authenticate(bearer(call.request))) is None:
        return None
    passes, events = _test(replace(call, operator=operator), wanted), []
    try:
        with call.services.store() as store:
            for record in filter(passes, follower.poll(partial(read_trail, store))):
                events.append(b"event: call\ndata: %b\n\n" % exact_json.encode(record))
    except GrantgateError as error:
        events.append(b"event: outage\ndata: %b\n\n" % exact_json.encode({"error": str(error)}))
    return b"".join(events)


ROUTES = [
    route("GET", AGENT + "/mcp/audit", page, "admin"),
    route("GET", AGENT + "/mcp/audit/summary", summary, "admin"),
    route("GET", AGENT + "/mcp/audit/stream", stream, "admin"),
    route("GET", "/calls/{call_id}", story, "admin"),
    route("GET", "/calls/{call_id}/brief", partial(story, with_policy=False), "admin"),
]
