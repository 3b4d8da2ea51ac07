"""Reviews and changes of policy, its history, temporary access and freezes. The path bounds whom they reach."""

import time
from contextlib import closing
from typing import Annotated, Any

from msgspec import Meta, field
from msgspec.structs import asdict
from starlette.exceptions import HTTPException
from starlette.responses import Response

from daemon_runtime.admin.freeze import NotFrozen, freeze, local_freezes, unfreeze
from daemon_runtime.admin.grants.declared import declared_in, type_of
from daemon_runtime.admin.grants.diff import diff_lines
from daemon_runtime.admin.grants.export import as_yaml, export_policy, exported
from daemon_runtime.admin.grants.plan import ApplyPlan, plan_apply
from daemon_runtime.admin.grants.registry import apply_declared, delete_grants
from daemon_runtime.admin.grants.replaying import RECENT, newly_denied
from daemon_runtime.admin.grants.review import Review
from daemon_runtime.admin.grants.temporary import allow, end_temporary
from daemon_runtime.admin.history.changes import STEP, Fields, Revision
from daemon_runtime.admin.history.reading import read_history
from daemon_runtime.base import exact_json
from daemon_runtime.base.documents import Document
from daemon_runtime.base.timestamps import parse_duration, parse_moment
from daemon_runtime.gate.agents import read_agents, read_roles
from daemon_runtime.policy.acl import is_glob
from daemon_runtime.policy.grant import AgentGrant, key_holder
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import ACL, ENFORCED_FLAG, GRANT, KEY, REVOCATION, ROLE, Entity
from daemon_runtime.sync.refresh import refresh
from mcp_gateway.api.acl import check_change, may_bind_own
from mcp_gateway.api.agents import own_grants
from mcp_gateway.api.routing import AGENT, ApiCall, RequestModel, not_admin, reply, route

_MOST_TEXT_BYTES = 16 << 20


class _Reasoned(RequestModel, frozen=True):
    reason: str = ""


class _Proposal(_Reasoned, frozen=True, kw_only=True):
    text: str
    prune: bool = False
    digest: str | None = None
    """Of the policy that was reviewed."""


class _Op(_Reasoned, frozen=True, kw_only=True):
    op: str


class _WantedAccess(_Op, frozen=True, kw_only=True):
    duration: str = field(name="for")
    rules: list[str] | None = None
    param_constraints: dict[str, Any] | None = None


class _HistoryQuery(RequestModel, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 100
    offset: Annotated[int, Meta(ge=0)] = 0


def _is_whole_fleet(call: ApiCall) -> bool:
    return call.agent == "*" and call.operator.administers_all("*")


def _reached(call: ApiCall, table: EntityTable) -> list[Fields]:
    """As `grant export` has them."""
    if _is_whole_fleet(call):
        return export_policy(table)
    agents = read_agents(table, None if is_glob(call.agent) else [call.agent])
    grants = (grant for subject, agent in sorted(agents.items()) if call.reads(subject) for grant in agent.grants)
    return [exported(Entity(grant.grant_id, GRANT, dict(grant.fields))) for grant in grants]


def _digest(call: ApiCall, table: EntityTable) -> str:
    items = [*_reached(call, table), *map(exported, table.of_type(ROLE))]
    return exact_json.digest(sorted(map(exact_json.digest, items)))


def text(call: ApiCall) -> Response:
    with call.services.store() as store:
        refresh(store)
    with closing(EntityTable(call.services.location)) as table, table.database.snapshot():
        items = _reached(call, table)
        return reply({"text": as_yaml(items) if items else "", "digest": _digest(call, table)})


def _declared(call: ApiCall, proposal: _Proposal) -> list[Fields]:
    """Refuses what is out of reach before the store is read, so that no error tells of another team's grant."""
    declared = declared_in([Document(proposal.text.removeprefix("\ufeff"), "the text")])
    if not _is_whole_fleet(call):
        if proposal.prune or any(type_of(fields) != GRANT for fields in declared):
            raise HTTPException(
                403, "roles, ACL rows and `prune` reach other agents; an admin of all sends them to /agents/*"
            )
        for subject in filter(None, (fields.get("match_sub") for fields in declared)):
            _check_subject(call, subject)
    return declared


def _check_subject(call: ApiCall, subject: str) -> None:
    if not call.operator.administers(subject):
        raise not_admin(call.operator, subject)
    if not call.reads(subject):
        raise HTTPException(403, f"the text holds a grant of {subject}; send that to its own path")


def _check_plan(call: ApiCall, proposal: _Proposal, plan: ApplyPlan) -> None:
    for item in () if _is_whole_fleet(call) else plan.items:
        sides = item.revision.before, item.revision.after
        old, new = (AgentGrant.from_entity(it or {}) for it in sides)
        names = [grant.holder for grant, fields in zip((old, new), sides, strict=True) if fields]
        # A grant for a key binds whoever has that key.
        if new.match_thumbprint and item.action == "created" and not call.operator.administers_all("*"):
            names.append(key_holder(new.match_thumbprint))
        if not all(map(call.reads, read_agents(plan.before, names))):
            raise HTTPException(403, "this grant's key is not that of an agent in the path; see `grantgate key list`")
        if item.action != "unchanged" and not call.operator.administers_all("*"):
            _check_within_team(call, plan, old, new)
    if proposal.digest not in (None, _digest(call, plan.before)):
        raise HTTPException(409, "the policy has changed since it was read; load it, and review the change again")


def _check_within_team(call: ApiCall, plan: ApplyPlan, old: AgentGrant, new: AgentGrant) -> None:
    had = [it.entry for it in old.capabilities]
    roles = [
        role
        for name, role in read_roles(plan.before).items()
        if name in new.named_roles and name not in old.named_roles
    ]
    for capability in (*new.capabilities, *(it for role in roles for it in role.permissions.capabilities)):
        if capability.kind is None and capability.entry not in had:
            raise HTTPException(
                403, f"Neotoma's `{capability.op}` reaches every team's data; ask an admin of all agents"
            )
    for role in (
        it for it in roles if any(limit.purse.role for each in it.permissions.capabilities for limit in each.limits)
    ):
        sharing = (it for it in read_agents(plan.before).values() if role.name in it.roles)
        if not all(call.operator.administers(it.subject) for it in sharing):
            raise HTTPException(
                403, f"the role {role.name} has a budget that other teams share; ask an admin of all agents"
            )


def _reviewed(call: ApiCall, review: Review, table: EntityTable) -> dict[str, Any]:
    return {
        "effect": review.effect, "digest": _digest(call, table), "changes": list(review.changes.values()),
        "findings": review.findings(), "notes": review.plan.notes,
    }  # fmt: skip


def review(call: ApiCall) -> Response:
    declared = _declared(call, proposal := call.body(_Proposal))
    with call.services.store() as store:
        _check_plan(call, proposal, plan := plan_apply(store, declared, prune=proposal.prune, reason=proposal.reason))
        found = Review(plan)
        denied = newly_denied(found, parse_moment(RECENT, time.time()))
    return reply(_reviewed(call, found, plan.before) | {"denied": denied})


def apply(call: ApiCall) -> Response:
    declared = _declared(call, proposal := call.body(_Proposal))
    with call.services.store() as store:
        plan, _ = apply_declared(
            store,
            declared,
            prune=proposal.prune,
            reason=proposal.reason,
            check=lambda it: _check_plan(call, proposal, it),
        )
    return reply(_reviewed(call, Review(plan), plan.after))


def _reason(call: ApiCall) -> str:
    return (call.body(_Reasoned) if call.content else call.query(_Reasoned)).reason


def delete(call: ApiCall) -> Response:
    own_grants(call)
    with call.services.store() as store:
        return reply({"deleted": [it.grant.grant_id for it in delete_grants(store, call.agent, _reason(call))]})


def allow_for_a_time(call: ApiCall) -> Response:
    own_grants(call)
    wanted = call.body(_WantedAccess)
    terms = {key: value for key in ("rules", "param_constraints") if (value := getattr(wanted, key)) is not None}
    with call.services.store() as store:
        return reply(allow(store, call.agent, wanted.op, parse_duration(wanted.duration), wanted.reason, terms), 201)


def end_allowance(call: ApiCall) -> Response:
    own_grants(call)
    wanted = call.body(_Op) if call.content else call.query(_Op)
    with call.services.store() as store:
        end_temporary(store, call.agent, wanted.op, wanted.reason)
    return reply({"op": wanted.op})


def history(call: ApiCall) -> Response:
    wanted, is_one = call.query(_HistoryQuery), not is_glob(call.agent)
    with call.services.store() as store:
        entries = read_history(store, call.agent if is_one else None)
    own = [entry.revision for entry in entries if call.reads(entry.revision.name)]
    versions = (fields for it in own if it.entity_type == GRANT for fields in (it.before, it.after) if fields)
    roles = {name for fields in versions for name in AgentGrant.from_entity(fields).named_roles}
    keys = {key_holder(str(it.fields.get("thumbprint"))) for it in own if it.entity_type == KEY}

    def is_shown(revision: Revision) -> bool:
        if revision.entity_type == ACL:
            return may_bind_own(call, revision.name)
        if revision.entity_type == ROLE:
            return revision.name in roles
        is_an_agents = revision.entity_type in (GRANT, KEY, REVOCATION, ENFORCED_FLAG, STEP)
        return is_an_agents and (call.reads(revision.name) or revision.name in keys)

    shown = [it for it in reversed(entries) if _is_whole_fleet(call) or is_shown(it.revision)]
    page = shown[wanted.offset : wanted.offset + wanted.limit]
    return reply({"changes": [it.as_json() | {"lines": diff_lines(it.revision)} for it in page], "total": len(shown)})


def freezes(call: ApiCall) -> Response:
    found = (it for it in local_freezes(call.services.location) if may_bind_own(call, it.agents))
    return reply({"freezes": [asdict(it) | {"removable": call.operator.administers_all(it.agents)} for it in found]})


def freeze_agents(call: ApiCall) -> Response:
    check_change(call, call.agent)
    with call.services.store() as store:
        return reply(freeze(store, call.agent, _reason(call), call.operator.name))


def unfreeze_agents(call: ApiCall) -> Response:
    check_change(call, call.agent)
    try:
        with call.services.store() as store:
            return reply(unfreeze(store, call.agent, _reason(call)))
    except NotFrozen as error:
        raise HTTPException(404, str(error)) from None


ROUTES = [
    route("GET", AGENT + "/grant", text, "admin"),
    route("DELETE", AGENT + "/grant", delete, "admin"),
    route("POST", AGENT + "/grant/review", review, "admin", _MOST_TEXT_BYTES),
    route("POST", AGENT + "/grant/apply", apply, "admin", _MOST_TEXT_BYTES),
    route("POST", AGENT + "/allow", allow_for_a_time, "admin"),
    route("DELETE", AGENT + "/allow", end_allowance, "admin"),
    route("GET", AGENT + "/history", history, "admin"),
    route("GET", "/freezes", freezes, "admin"),
    route("POST", AGENT + "/freeze", freeze_agents, "admin"),
    route("DELETE", AGENT + "/freeze", unfreeze_agents, "admin"),
]
