"""The ACL of the agent in the path. A row's `agent` is that subject or glob."""

import re

from msgspec.structs import asdict
from starlette.responses import Response

from daemon_runtime.admin.acl import NoSuchRow, add_row, find_rows, list_rows, remove_rows
from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.acl import is_glob, listed, matches
from mcp_gateway.api.routing import AGENT, ApiCall, RequestModel, not_admin, reply, route


class _NewRow(RequestModel, frozen=True):
    operator: str
    tool: str
    effect: str
    reason: str = ""


class _RowId(RequestModel, frozen=True):
    id: str = ""


def _may_overlap(one: str, other: str) -> bool:
    """Whether some name could match both. When in doubt, yes."""
    if not (is_glob(one) and is_glob(other)):
        return matches(one, other) or matches(other, one)
    (start, *_, end), (other_start, *_, other_end) = (re.split(r"\[.*\]|[*?\[]", it) for it in (one, other))
    starts_fit = start.startswith(other_start) or other_start.startswith(start)
    return starts_fit and (end.endswith(other_end) or other_end.endswith(end))


def may_bind_own(call: ApiCall, agents: str) -> bool:
    """Whether a row for these agents could bind one that the path names, and that the caller administers."""
    return any(
        _may_overlap(pattern, call.agent.casefold()) and _may_overlap(pattern, glob.casefold())
        for pattern in (agents.casefold(), *listed(agents.casefold()))
        for glob in call.operator.admin_of
    )


def check_change(call: ApiCall, agent: str) -> None:
    if not call.operator.administers_all(agent):
        raise not_admin(call.operator, agent)


def rows(call: ApiCall) -> Response:
    with call.services.store() as store:
        found = [row for row in list_rows(store) if may_bind_own(call, row.agent)]
    return reply({"rows": [asdict(row) | {"removable": call.operator.administers_all(row.agent)} for row in found]})


def add(call: ApiCall) -> Response:
    check_change(call, call.agent)
    wanted = call.body(_NewRow)
    with call.services.store() as store:
        row, is_new = add_row(
            store, wanted.operator, call.agent, wanted.tool, wanted.effect, call.operator.name, wanted.reason
        )
    return reply(row, 201 if is_new else 200)


def remove(call: ApiCall) -> Response:
    row_id = call.request.path_params.get("row_id") or (call.body(_RowId) if call.content else call.query(_RowId)).id
    if not row_id:
        raise InputError("no row is named; add ?id= and the id of one row")
    with call.services.store() as store:
        [row] = find_rows(store, [row_id])
        if row.agent != call.agent and not (is_glob(call.agent) and may_bind_own(call, row.agent)):
            raise NoSuchRow(f"row {row.id} is not a row of {call.agent}; put the row's own `agent` in the path")
        check_change(call, row.agent)
        remove_rows(store, [row])
    return reply(row)


ROUTES = [
    route("GET", AGENT + "/mcp/acl", rows, "admin"),
    route("POST", AGENT + "/mcp/acl", add, "admin"),
    route("DELETE", AGENT + "/mcp/acl", remove, "admin"),
    route("DELETE", AGENT + "/mcp/acl/{row_id}", remove, "admin"),
]
