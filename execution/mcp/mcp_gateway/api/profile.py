"""What one agent may really do, by the gate's own decider. Terms and sums are text, which no browser rounds."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import msgspec
from starlette.responses import Response

from daemon_runtime.admin.explain import Caller, Explainer, parse_call
from daemon_runtime.admin.grants.registry import StoredGrant
from daemon_runtime.admin.keys.registry import local_keys
from daemon_runtime.admin.usage import usages_of
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.gate.agents import read_agent, read_policy
from daemon_runtime.identity.claim import Claim
from daemon_runtime.identity.verification import identify
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.role import POLICY_FIELDS
from daemon_runtime.store.entity_table import EntityTable
from mcp_gateway.api.routing import AGENT, ApiCall, RequestModel, reply, route

_SETTINGS = [name for name in POLICY_FIELDS if name not in ("capabilities", "deny")]


class _TriedCall(RequestModel, frozen=True):
    call: str
    arguments: str = ""
    operator: str = ""


def standing(call: ApiCall, table: EntityTable, subject: str) -> dict[str, Any]:
    """Its mode, and what denies all of its calls. As for `check`, a keyed agent is taken to prove its key."""
    claim = Claim(subject=subject, operator=call.operator.name, assumed=True)
    identity = identify(claim, call.services.location.home, table)
    decider = Decider(read_policy(table, identity), time.time(), resolve_path)
    blocked = decider.blocked
    return {
        "mode": decider.mode,
        "stopped": blocked and {"decision": blocked.code, "reason": blocked.reason},
        "has_acl_deny": any(row.effect == "deny" and not row.freeze for row in decider.policy.acl),
    }


def _as_text(fields: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(name, msgspec.json.format(exact_json.encode(value), indent=0).decode()) for name, value in fields.items()]


def _entries(effect: str, role: str | None, capabilities: Iterable[Capability]) -> Iterator[dict[str, Any]]:
    for it in capabilities:
        terms = {name: value for name, value in it.entry.items() if name != "op"}
        if terms.get("param_constraints") and isinstance(terms["param_constraints"], dict):
            terms = terms.pop("param_constraints") | terms
        yield {
            "effect": effect,
            "op": it.op,
            "role": role,
            "terms": _as_text(terms),
            "has_ended": it.expires_at <= time.time(),
        }


def _grant(stored: StoredGrant) -> dict[str, Any]:
    grant = stored.grant
    roles = [stored.agent.roles[name] for name in grant.roles if name in stored.agent.roles]
    entries, settings = [], []
    sources = [(None, grant.permissions, grant.fields), *((it.name, it.permissions, it.fields) for it in roles)]
    for role, held, fields in sources:
        entries += [
            *_entries("deny", role, held.deny),
            *_entries("temporary", role, held.temporary),
            *_entries("allow", role, held.capabilities),
        ]
        stated = {name: fields[name] for name in _SETTINGS if name in fields}
        settings += [(f"{name} (role {role})" if role else name, text) for name, text in _as_text(stated)]
    return {
        "grant_id": grant.grant_id,
        "label": grant.label,
        "status": grant.status,
        "state": grant.state(time.time()),
        "status_reason": grant.fields.get("status_reason"),
        "expires_at": grant.expires_at and format_time(grant.expires_at),
        "key": grant.match_thumbprint,
        "roles": grant.roles,
        "entries": entries,
        "settings": settings,
        "problems": stored.problems,
    }


def profile(call: ApiCall) -> Response:
    subject, location = call.own_agent(), call.services.location
    with closing(EntityTable(location)) as table:
        agent, stands = read_agent(table, subject), standing(call, table, subject)
    keys = local_keys(location, subject).keys if agent.keys else []
    return reply(
        {
            "agent_sub": subject,
            **stands,
            "grants": [_grant(StoredGrant(grant, agent)) for grant in agent.grants],
            "keys": [{"thumbprint": key.thumbprint, "state": key.state, "problem": key.problem} for key in keys],
        }
    )


def budgets(call: ApiCall) -> Response:
    """Apart from the profile, so that an agent can be found and suspended while the ledger is out of reach."""
    with closing(EntityTable(call.services.location)) as table:
        agent = read_agent(table, call.own_agent())
    usages = usages_of(call.services.location, [StoredGrant(grant, agent) for grant in agent.grants])
    rows = [
        {"op": it.op, "limit": it.limit, "most": f"{it.most:f}", "used": None if it.used is None else f"{it.used:f}"}
        for usage in usages.values()
        for it in usage
    ]
    return reply({"budgets": rows})


def check(call: ApiCall) -> Response:
    """As `grantgate check`: nothing is run, spent or recorded."""
    subject, tried = call.own_agent(), call.body(_TriedCall)
    try:
        arguments = exact_json.decode(tried.arguments.strip() or "{}")
    except exact_json.DECODE_ERRORS:
        arguments = None
    if not isinstance(arguments, dict):
        raise InputError('the arguments are not a JSON object; write them as {"amount": 5}')
    caller = Caller(subject, tried.operator.strip() or call.operator.name)
    [found] = Explainer(call.services.location.environ).explain(caller, [parse_call(tried.call.strip(), arguments)])
    decision = found.decision
    why = "; ".join(decision.approval.why) if decision.asks and decision.approval else ""
    return reply(
        {
            "verdict": found.verdict,
            "decision": decision.code,
            "reason": why or decision.reason,
            "terms": found.terms,
            "notes": found.notes,
        }
    )


ROUTES = [
    route("GET", AGENT + "/profile", profile, "admin"),
    route("GET", AGENT + "/budgets", budgets, "admin"),
    route("POST", AGENT + "/check", check, "admin"),
]
