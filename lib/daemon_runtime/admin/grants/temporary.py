"""Access that ends by itself. Its entries stand beside a grant's capabilities, in a field that no file states."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from daemon_runtime.admin.grants.plan import ApplyPlan
from daemon_runtime.admin.grants.registry import commit_grants, find_grants
from daemon_runtime.admin.history.writing import changing
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.exact_json import canonical
from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.gate.agents import read_policy
from daemon_runtime.policy.acl import AclRow
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.capability import OP_FORMS, Capability, parse_capability, parse_op
from daemon_runtime.policy.comparison import compare, effect_of
from daemon_runtime.policy.comparison.calls import probe_for
from daemon_runtime.policy.comparison.conditions import rule_permits_all_of
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.entry_checks import clean_entry, time_text
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.holdings import Holdings
from daemon_runtime.policy.subject import Identity, SubjectPolicy
from daemon_runtime.policy.value_tests import OneOf
from daemon_runtime.store.protocol import ACL, GRANT, Change, EntityStore

LONGEST_SECONDS = 30 * 86400


class TemporaryAccess(Struct, frozen=True):
    agent_sub: str
    op: str
    expires_at: str
    notes: list[str]
    """What still restricts it."""


def allow(
    store: EntityStore, name: str, op: str, seconds: float, reason: str = "", terms: Mapping[str, Any] = {}
) -> TemporaryAccess:
    """Into every live grant of the agent, since a config that is wrapped already may be tied to any of them.

    `terms` are the entry's `rules` or `param_constraints`. Raises InputError where the entry would allow nothing.
    """
    if not 1 <= seconds <= LONGEST_SECONDS:
        raise InputError("temporary access lasts from 1s to 30d; for longer, add the entry to the grant")
    now = time.time()
    ends = time_text(round(now + seconds, 3 if seconds < 60 else 0))
    chosen = find_grants(store, name)
    subject = chosen[0].agent.subject
    wanted = parse_capability({"op": op, **terms, "expires_at": ends}, chosen[0].grant.recipients)
    clean_entry(wanted)
    if wanted.kind is None:
        raise InputError(f"`{wanted.op}` is Neotoma's own op, which cannot end by itself; write {OP_FORMS}")
    with changing(store):
        plan = ApplyPlan(store)
        grants = [AgentGrant.from_entity(it) for it in (plan.before.get(it.grant.grant_id) for it in chosen) if it]
        live = [grant for grant in grants if grant.state(now) == "active"]
        if not live:
            state = grants[0].state(now) if grants else "deleted"
            raise InputError(f"the grant of {subject} is {state}, so it allows nothing; restore it, or apply a new one")
        identity = Identity(subject=subject, thumbprint=live[0].match_thumbprint, issuer=live[0].match_iss)
        before = read_policy(plan.before, identity)
        wanted = _keeping_terms(wanted, before, now)
        entry = clean_entry(wanted)
        changes = [
            _with_temporary(it, [*(x.entry for x in _lasting(it, now) if not _is_alike(x.entry, entry)), entry])
            for it in live
        ]
        for change in changes:
            plan.add(change)
        rows = [AclRow.from_fields(it.entity_id, it.snapshot) for it in plan.before.of_type(ACL)]
        notes = [*dict.fromkeys(_obstacles(before, read_policy(plan.after, identity), wanted, rows, now))]
        commit_grants(store, changes, "allow", reason, table=plan.before)
    if all(grant.expires_at and grant.expires_at < wanted.expires_at for grant in live):
        notes.append("it ends sooner, with its grant")
    return TemporaryAccess(subject, wanted.op, ends, notes)


def end_temporary(store: EntityStore, name: str, op: str, reason: str = "") -> None:
    chosen, op, now = find_grants(store, name), parse_op(op)[0], time.time()
    with changing(store):
        grants = (AgentGrant.from_entity(it) for it in (store.get(it.grant.grant_id) for it in chosen) if it)
        changes = [
            _with_temporary(grant, [it.entry for it in _lasting(grant, now) if it.op != op])
            for grant in grants
            if any(it.op == op for it in _lasting(grant, now))
        ]
        if not changes:
            raise InputError(f"{name} has no temporary `{op}`; see `grantgate grant show`")
        commit_grants(store, changes, "allow --end", reason)


def _keeping_terms(wanted: Capability, policy: SubjectPolicy, now: float) -> Capability:
    """An entry with conditions permits by itself. So one that raises a cap takes over all else of the capped entry."""
    temporary = [it for grant in policy.grants for it in grant.permissions.temporary]
    held = (it.capability for it in Holdings(policy, now).capabilities.entries if not it.ended)
    alike = (it for it in held if it.op == wanted.op and it.constraints.checks and it not in temporary)
    siblings = {canonical(it.entry): it for it in alike}
    if not (siblings and wanted.has_conditions):
        return wanted
    sibling, *others = siblings.values()
    if others or any(limit.purse.role for limit in sibling.limits):
        what = "several entries with constraints" if others else "a budget that its role shares"
        raise InputError(f"{wanted.op} has {what}, which a temporary entry would get around; edit the grant instead")
    # `to_allowlist: true` may stand for a role's recipients.
    lists = {it.key: it.test.listed for it in sibling.constraints.checks if isinstance(it.test, OneOf)}
    constraints = {**sibling.entry["param_constraints"], **lists, **(wanted.entry.get("param_constraints") or {})}
    entry = {**sibling.entry, **wanted.entry, "param_constraints": constraints}
    return parse_capability(entry, [payee for grant in policy.grants for payee in grant.recipients])


def _lasting(grant: AgentGrant, now: float) -> list[Capability]:
    return [it for it in grant.permissions.temporary if it.expires_at > now]


def _with_temporary(grant: AgentGrant, entries: Sequence[Mapping[str, Any]]) -> Change:
    return Change(GRANT, {"temporary": list(entries) or None}, grant.grant_id)


def _is_alike(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return {**one, "expires_at": None} == {**other, "expires_at": None}


def _obstacles(
    before: SubjectPolicy, after: SubjectPolicy, wanted: Capability, rows: Sequence[AclRow], now: float
) -> Iterator[str]:
    """Yields what restricts the entry in part, and raises for what makes it useless."""
    subject, decider = after.identity.subject or "", Decider(after, now, resolve_path)
    _, kind, server, name = probe_for(wanted)
    route = decider.route(kind, server, name)

    def useless(why: str) -> InputError:
        return InputError(f"allowing {wanted.op} would change nothing: {why}")

    if (settled := route.settled) and (settled.code == "shadow_deny" or not settled.allowed):
        raise useless(settled.reason.removesuffix("; do not try it another way"))
    if decider.mode == "permissive":
        raise useless(f"{subject} is permissive, and may call any tool; enforce it first with `grantgate migrate`")
    entries = [it for it in route.all_entries if it.capability.expires_at != wanted.expires_at]
    bounds = [it for it in entries if it.capability.has_conditions and not it.capability.asks]
    is_renewed = any(_is_alike(it.entry, wanted.entry) for grant in before.grants for it in _lasting(grant, now))
    if not is_renewed and effect_of(compare(before, after, now)) in ("narrows", "none"):
        if bounds:
            raise useless(
                f"{bounds[0]} bounds it; state the wider bound with --constraints or --rule, or edit that entry"
            )
        raise useless(f"{subject} may call it already; see `grantgate check`")
    for denial in (it for it in route.denials if it.capability.rules and wanted.rules):
        if not (denial.capability.constraints.checks or denial.capability.after) and _forbids_all(
            denial.capability, wanted
        ):
            raise useless(f"it is denied by {denial}; a deny beats everything, so edit that entry")
    yield from (f"the deny {it} still applies" for it in route.denials)
    yield from (
        f"the consent or limits of {it} still apply to the calls that it covers"
        for it in entries
        if it.capability.asks or it.capability.limits
    )
    yield from (f"the constraints of {it} still apply" for it in bounds if it.ended or it.capability.op != wanted.op)
    call = Call(server, name, {}, kind=kind)
    for row in (it for it in rows if it.effect == "deny" and it.covers(it.operator, subject) and it.covers_call(call)):
        yield f"the ACL row {row.entity_id} still denies it in runs for {row.operator}"
    if kind == "builtin":
        yield "a run that has started keeps the built-in tools and the sandbox that it was given"


def _forbids_all(denial: Capability, wanted: Capability) -> bool:
    assert denial.rules and wanted.rules
    return all(any(rule_permits_all_of(it, rule) for it in denial.rules.rules) for rule in wanted.rules.rules)
