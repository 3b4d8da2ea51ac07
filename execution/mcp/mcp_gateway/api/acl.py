"""The ACL of the agent in the path. A row's `agent` is that subject or glob."""

from starlette.responses import Response

from daemon_runtime.admin.acl import NoSuchRow, StoredRow, add_row, find_rows, list_rows, remove_rows
from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.acl import is_glob, matches
from mcp_gateway.api.routing import AGENT, ApiCall, RequestModel, not_admin, reply, route


class _NewRow(RequestModel, frozen=True):
    operator: str
    tool: str
    effect: str


class _RowId(RequestModel, frozen=True):
    id: str = ""


def _overlap(one: str, other: str) -> bool:
    return one == other or matches(one, other) or matches(other, one)


def _bears_on(call: ApiCall, row: StoredRow) -> bool:
    if not is_glob(call.agent):
        return matches(call.agent, row.agent)
    # A wider row, such as one for `*`, also binds the agents of a narrower admin.
    return any(_overlap(glob, row.agent) for glob in call.operator.admin_of) and _overlap(call.agent, row.agent)


def _check_change(call: ApiCall, agent: str) -> None:
    if not call.operator.administers_all(agent):
        raise not_admin(call.operator, agent)


def rows(call: ApiCall) -> Response:
    with call.services.store() as store:
        return reply({"rows": [row for row in list_rows(store) if _bears_on(call, row)]})


def add(call: ApiCall) -> Response:
    _check_change(call, call.agent)
    wanted = call.body(_NewRow)
    with call.services.store() as store:
        row, is_new = add_row(store, wanted.operator, call.agent, wanted.tool, wanted.effect, call.operator.name)
    return reply(row, 201 if is_new else 200)


def remove(call: ApiCall) -> Response:
    row_id = call.request.path_params.get("row_id") or (call.body(_RowId) if call.content else call.query(_RowId)).id
    if not row_id:
        raise InputError("no row is named; add ?id= and the id of one row")
    with call.services.store() as store:
        [row] = find_rows(store, [row_id])
        if row.agent != call.agent and not (is_glob(call.agent) and _bears_on(call, row)):
            raise NoSuchRow(f"row {row.id} is not a row of {call.agent}; put the row's own `agent` in the path")
        _check_change(call, row.agent)
        remove_rows(store, [row])
    return reply(row)


ROUTES = [
    route("GET", AGENT + "/mcp/acl", rows, "admin"),
    route("POST", AGENT + "/mcp/acl", add, "admin"),
    route("DELETE", AGENT + "/mcp/acl", remove, "admin"),
    route("DELETE", AGENT + "/mcp/acl/{row_id}", remove, "admin"),
]
