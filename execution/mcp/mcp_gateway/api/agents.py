"""Agents, with their grants, limits and migration status."""

import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any

from msgspec import Meta
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import Response

from daemon_runtime.admin.grants.registry import StoredGrant, set_status
from daemon_runtime.admin.usage import Usage, usages_of
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import StoreError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.grant import Status
from mcp_gateway.api.routing import AGENT, ApiCall, RequestModel, not_admin, reply, route
from mcp_gateway.migration_report import MigrationReport


class _AgentPageQuery(RequestModel, frozen=True):
    q: str = ""
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50


class _NewStatus(RequestModel, frozen=True):
    status: Status
    reason: Annotated[str, Meta(max_length=1000)] = ""
    grant_id: str | None = None


def _capability(capability: Capability) -> dict[str, Any]:
    """The terms are text, because a browser would round a large number."""
    fields = {key: value for key, value in capability.entry.items() if key not in ("op", "limits")}
    if isinstance(fields.get("param_constraints"), dict):
        fields = fields.pop("param_constraints") | fields
    terms = [f"{key}: {exact_json.encode(value).decode()}" for key, value in fields.items()]
    if capability.problem:
        terms.append(f"denies every call: {capability.problem}")
    return {"op": capability.op, "terms": terms, "entry": capability.entry}


def _usages(call: ApiCall, grants: Iterable[StoredGrant]) -> dict[str, list[Usage]]:
    """By grant id. With the ledger out of reach, an agent can still be found and suspended, after one wait."""
    with suppress(StoreError):
        return usages_of(call.services.location, grants)
    return {}


def _grant(stored: StoredGrant, usage: list[Usage] | None) -> dict[str, Any]:
    grant = stored.grant
    roles = [stored.agent.roles[name].permissions for name in grant.roles if name in stored.agent.roles]
    return {
        "grant_id": grant.grant_id,
        "label": grant.label,
        "state": grant.state(time.time()),
        "status_reason": grant.problem or stored.entity.snapshot.get("status_reason"),
        "expires_at": grant.expires_at and format_time(grant.expires_at),
        "roles": grant.roles,
        "capabilities": [_capability(capability) for capability in stored.capabilities],
        "temporary": [_capability(it) for it in grant.permissions.temporary if it.expires_at > time.time()],
        "deny": [_capability(denial) for it in (grant.permissions, *roles) for denial in it.deny],
        "problems": stored.problems,
        "usage": usage,
    }


def _agents(call: ApiCall, agents: list[list[StoredGrant]]) -> list[dict[str, Any]]:
    usages = _usages(call, chain.from_iterable(agents))
    return [
        {
            "agent_sub": grants[0].agent.subject,
            "mode": grants[0].mode,
            "grants": [_grant(stored, usages.get(stored.grant.grant_id)) for stored in grants],
        }
        for grants in agents
    ]


def page(call: ApiCall) -> Response:
    wanted = call.query(_AgentPageQuery)
    sought = wanted.q.casefold()
    found = [
        grants
        for agent, grants in call.services.grants().items()
        if sought in agent.casefold() and call.operator.administers(agent)
    ]
    shown = found[wanted.offset : wanted.offset + wanted.limit]
    return reply({"agents": _agents(call, shown), "total": len(found)})


def own_grants(call: ApiCall) -> list[StoredGrant]:
    """Of the one agent in the path, for its admin."""
    if not call.operator.administers(call.agent):
        raise not_admin(call.operator, call.agent)
    if not (grants := call.services.grants_of(call.agent)):
        raise HTTPException(404, f"{call.agent} has no grant; write one with `grantgate grant apply`")
    return grants


def change_status(call: ApiCall) -> Response:
    grants, wanted = own_grants(call), call.body(_NewStatus)
    if wanted.grant_id is not None and all(it.grant.grant_id != wanted.grant_id for it in grants):
        raise HTTPException(404, f"{call.agent} has no grant with that id; read its grants again")
    with call.services.store() as store:
        set_status(store, wanted.grant_id or call.agent, wanted.status, wanted.reason, call.operator.name)
    return reply(_agents(call, [call.services.grants_of(call.agent)])[0])


def _own_statuses(call: ApiCall, report: bytes) -> Response:
    granted = call.services.grants()
    statuses = (status for status in exact_json.decode(report) if call.reads(status["agent_sub"] or ""))
    return reply({"agents": [status | {"has_grant": status["agent_sub"] in granted} for status in statuses]})


async def migration(call: ApiCall) -> Response:
    """Holds no thread while it waits, so that open pages never keep an answer to a prompt waiting."""
    report: MigrationReport = call.request.app.state.migration
    state = await run_in_threadpool(call.services.policy_state)
    return await run_in_threadpool(_own_statuses, call, await report.read(state["policy_version"]))


ROUTES = [
    route("GET", AGENT + "/migration", migration, "admin"),
    route("GET", "/agents", page, "admin"),
    route("POST", AGENT + "/status", change_status, "admin"),
]
