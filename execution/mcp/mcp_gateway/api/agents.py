"""Agents, with their grants, limits and migration status."""

import time
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import asdict
from starlette.exceptions import HTTPException
from starlette.responses import Response

from daemon_runtime import exact_json
from daemon_runtime.budget.usage import usage_of
from daemon_runtime.errors import StoreError
from daemon_runtime.grants.registry import StoredGrant, set_status
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.grant import Status
from daemon_runtime.timestamps import format_time
from mcp_gateway.api.routing import AGENT, ApiCall, Strict, not_admin, reply, route


class _Page(Strict, frozen=True):
    q: str = ""
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50


class _NewStatus(Strict, frozen=True):
    status: Status
    reason: Annotated[str, Meta(max_length=1000)] = ""


def _capability(capability: Capability) -> dict[str, Any]:
    """The terms are text, because a browser would round a large number."""
    fields = {key: value for key, value in capability.entry.items() if key not in ("op", "limits")}
    if isinstance(fields.get("param_constraints"), dict):
        fields = fields.pop("param_constraints") | fields
    terms = [f"{key}: {exact_json.encode(value).decode()}" for key, value in fields.items()]
    if capability.problem:
        terms.append(f"denies every call: {capability.problem}")
    return {"op": capability.op, "terms": terms, "entry": capability.entry}


def _grant(call: ApiCall, stored: StoredGrant) -> dict[str, Any]:
    grant = stored.grant
    try:
        usage = usage_of(call.services.location, grant, stored.mode)
    except StoreError:
        usage = None  # An agent can still be found, and suspended.
    return {
        "grant_id": grant.grant_id,
        "label": grant.label,
        "state": grant.state(time.time()),
        "status_reason": grant.problem or stored.entity.snapshot.get("status_reason"),
        "expires_at": grant.expires_at and format_time(grant.expires_at),
        "capabilities": [_capability(capability) for capability in grant.capabilities],
        "usage": usage,
    }


def _agent(call: ApiCall, grants: list[StoredGrant]) -> dict[str, Any]:
    return {"agent_sub": grants[0].grant.holder, "mode": grants[0].mode, "grants": [_grant(call, it) for it in grants]}


def page(call: ApiCall) -> Response:
    wanted = call.query(_Page)
    sought = wanted.q.casefold()
    found = [
        grants
        for agent, grants in call.services.grants().items()
        if sought in agent.casefold() and call.operator.administers(agent)
    ]
    shown = found[wanted.offset : wanted.offset + wanted.limit]
    return reply({"agents": [_agent(call, grants) for grants in shown], "total": len(found)})


def change_status(call: ApiCall) -> Response:
    if not call.operator.administers(call.agent):
        raise not_admin(call.operator, call.agent)
    wanted = call.body(_NewStatus)
    grants = call.services.grants().get(call.agent)
    if not grants:
        raise HTTPException(404, f"{call.agent} has no grant; write one with `grantgate grant apply`")
    grant, reason = grants[0].grant, wanted.reason or f"set to {wanted.status} by {call.operator.name}"
    with call.services.store() as store:
        set_status(store, grant.match_sub or grant.match_thumbprint or grant.grant_id, wanted.status, reason)
    return reply(_agent(call, call.services.grants()[call.agent]))


def migration(call: ApiCall) -> Response:
    statuses = [status for status in call.services.migration() if call.reads(status.agent_sub or "")]
    granted = call.services.grants()
    return reply({"agents": [asdict(status) | {"has_grant": status.agent_sub in granted} for status in statuses]})


ROUTES = [
    route("GET", AGENT + "/migration", migration, "admin"),
    route("GET", "/agents", page, "admin"),
    route("POST", AGENT + "/status", change_status, "admin"),
]
