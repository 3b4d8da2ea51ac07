"""The fleet as a table, and the migration's steps. The figures are those of `grantgate migrate status`."""

import time
from collections import Counter
from contextlib import closing
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import asdict
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import Response

from daemon_runtime.admin.migration import stages
from daemon_runtime.admin.migration.fleet import Fleet, read_fleet
from daemon_runtime.admin.migration.rollback import rollback
from daemon_runtime.admin.migration.status import RECENT, AgentStatus, NextStep
from daemon_runtime.admin.migration.steps import Step
from daemon_runtime.base.timestamps import format_time, parse_moment
from daemon_runtime.policy.grant import Mode
from daemon_runtime.store.entity_table import EntityTable
from mcp_gateway.api.profile import standing
from mcp_gateway.api.routing import AGENT, ApiCall, RequestModel, reply, route
from mcp_gateway.migration_report import Count, MigrationReport

_Figure = Literal["calls", "denied", "would_deny", "undecided", "last_call", "next_step"]
_DETAILS = ("agent_sub", "mode", "unused", "breakages")


class _FleetQuery(RequestModel, frozen=True):
    q: str = ""
    mode: Mode | None = None
    next_step: NextStep | None = None
    sort: Literal["agent", "mode"] | _Figure = "agent"
    descending: bool = False
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=1, le=200)] = 50


class _WantedStep(RequestModel, frozen=True):
    step: Literal["shadow", "enforce", "rollback"]
    force: bool = False


async def _latest_count(call: ApiCall) -> tuple[Count | None, dict[str, Any]]:
    """With what a reader must know of its age."""
    report: MigrationReport = call.request.app.state.migration
    version = (await run_in_threadpool(call.services.policy_state))["policy_version"]
    count = report.latest(version)
    return count, {
        "period": RECENT,
        "at": count and format_time(count.started_at),
        "is_current": count is not None and count.policy_version == version,
        "error": report.error,
    }


def _figures(status: AgentStatus | None) -> dict[str, Any] | None:
    return {name: value for name, value in asdict(status).items() if name not in _DETAILS} if status else None


def _table(call: ApiCall, wanted: _FleetQuery, statuses: dict[str | None, AgentStatus]) -> dict[str, Any]:
    agents, sought = call.services.roster.agents(), wanted.q.casefold()
    modes = {name: it.mode for name, it in statuses.items()} | {name: it.mode for name, it in agents.items()}
    own = [name for name in modes if call.operator.administers(name or "")]
    steps = {name: statuses[name].next_step for name in own if name in statuses}
    found = [
        name
        for name in own
        if sought in (name or "").casefold()
        and wanted.mode in (None, modes[name])
        and wanted.next_step in (None, steps.get(name))
    ]

    def place(name: str | None) -> tuple[bool, Any]:
        value = modes[name] if wanted.sort == "mode" else getattr(statuses.get(name), wanted.sort, None)
        return value is not None, value

    found.sort(key=lambda name: name or "", reverse=wanted.descending and wanted.sort == "agent")
    if wanted.sort != "agent":
        found.sort(key=place, reverse=wanted.descending)
    with closing(EntityTable(call.services.location)) as table:
        rows = [
            {
                "agent_sub": name,
                "mode": modes[name],
                "has_grant": name in agents and bool(agents[name].grants),
                **(standing(call, table, name) if name else {"stopped": None}),
                "status": _figures(statuses.get(name)),
            }
            for name in found[wanted.offset : wanted.offset + wanted.limit]
        ]
    counts = {"modes": Counter(modes[name] for name in own), "next_steps": Counter(steps.values())}
    return {"agents": rows, "total": len(found), **counts}


async def table(call: ApiCall) -> Response:
    wanted = call.query(_FleetQuery)
    count, age = await _latest_count(call)
    return reply(await run_in_threadpool(_table, call, wanted, count.statuses if count else {}) | {"counted": age})


async def readiness(call: ApiCall) -> Response:
    subject = call.own_agent()
    count, age = await _latest_count(call)
    return reply({"status": count and count.statuses.get(subject), "counted": age})


def _enforce(fleet: Fleet, subject: str, since: str, by: str, force: bool) -> list[Step]:
    result = stages.enforce(fleet, subject, since, by, force=force)
    if result.breaks and not result.steps:
        denied, undecided = (
            sum(getattr(it, name) for it in result.tallies.values()) for name in ("would_deny", "undecided")
        )
        nameless = ", counting the calls without AGENT_SUB" if None in result.tallies else ""
        raise HTTPException(
            409,
            f"nothing was enforced, since {denied:,} of the recent calls would be denied and {undecided:,} cannot be"
            f" decided from their records{nameless}; mend the grant, or force the step",
        )
    return result.steps


def take_step(call: ApiCall) -> Response:
    subject, wanted = call.own_agent(), call.body(_WantedStep)
    since, by = parse_moment(RECENT, time.time()), call.operator.name
    with call.services.store() as store, read_fleet(store) as fleet:
        if wanted.step == "shadow":
            steps = stages.shadow(fleet, subject, since, by)
        elif wanted.step == "enforce":
            steps = _enforce(fleet, subject, since, by, wanted.force)
        else:
            steps = rollback(fleet, subject, by, force=wanted.force)
    return reply({"steps": [{"step": it.step, "from_mode": it.from_mode, "to_mode": it.to_mode} for it in steps]})


ROUTES = [
    route("GET", "/fleet", table, "admin"),
    route("GET", AGENT + "/readiness", readiness, "admin"),
    route("POST", AGENT + "/steps", take_step, "admin"),
]
