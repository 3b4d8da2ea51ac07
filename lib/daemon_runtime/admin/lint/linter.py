"""Goes through the grants, the roles, the ACL and the pins."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing

from daemon_runtime.admin.grants.registry import local_grants, select
from daemon_runtime.admin.lint.fit import FitChecker
from daemon_runtime.admin.lint.idle_entries import idle_entries
from daemon_runtime.admin.lint.leaks import LeakFinder
from daemon_runtime.admin.lint.problems import Problem
from daemon_runtime.admin.lint.rows import check_pins, check_rows
from daemon_runtime.admin.lint.toolset import ListedTools, Names, Toolset
from daemon_runtime.admin.pins import local_pins
from daemon_runtime.base.progress import tracked
from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.gate.agents import Agent, read_roles
from daemon_runtime.policy.acl import AclRow, listed
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.subject import Identity, SubjectPolicy
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import ACL


def lint(location: StoreLocation, offered: ListedTools, agents: Sequence[str] = ()) -> list[Problem]:
    """Of the policy as the home last saw it. `agents` narrows the check."""
    stored, now = local_grants(location), time.time()
    chosen = {it.grant.grant_id: it for name in agents for it in select(stored, name)}.values() if agents else stored
    current = [it for it in chosen if it.grant.state(now) not in ("revoked", "expired")]
    with closing(EntityTable(location)) as table:
        rows = [AclRow.from_fields(row.entity_id, row.snapshot) for row in table.of_type(ACL)]
        roles = {name: role for it in chosen for name, role in it.agent.roles.items()} if agents else read_roles(table)
    builtins = {it.name for stored in current for it in stored.capabilities if it.kind == "builtin"} - {"*"}
    tools, holders = Toolset(offered, builtins), Names(it.agent.subject for it in chosen)
    fit, closed = FitChecker(tools, now), _closed_by_rows(rows, tools, holders)
    problems = []
    for it in tracked(current, "Checking grants"):
        subject, grant = it.agent.subject, it.grant
        faults = [
            grant.problem,
            *(f"the role `{name}` is missing; apply it" for name in grant.named_roles if name not in roles),
        ]
        problems += [
            Problem("error", "malformed", fault, subject, "grant", grant.grant_id) for fault in faults if fault
        ]
        problems += fit.check(grant.permissions, subject, grant.grant_id, closed[subject])
    for name, role in roles.items():
        if role.problem:
            problems.append(Problem("error", "malformed", role.problem, f"role:{name}", "role", role.entity_id))
        problems += fit.check(role.permissions, f"role:{name}", role.entity_id, [])
    leaks = LeakFinder(tools)
    for agent in tracked({it.agent.subject: it.agent for it in current}.values(), "Checking agents"):
        problems += _check_as_a_whole(agent, leaks, now)
    return [
        *problems,
        *check_rows(rows, tools, holders, partial=bool(agents)),
        *check_pins(local_pins(location), tools),
    ]


def _closed_by_rows(rows: Sequence[AclRow], tools: Toolset, holders: Names) -> dict[str, list[set[str]]]:
    """By subject, the tools that the ACL denies it for every operator."""
    denied: dict[str, set[str]] = defaultdict(set)
    for row in (row for row in rows if row.effect == "deny" and row.operator == "*" and not row.freeze):
        for agent in listed(row.agent):
            denied[agent].update(label for pattern in row.patterns for label in tools.covered_by(pattern))
    closed = defaultdict(list)
    for pattern, labels in denied.items():
        for holder in holders.matching(pattern):
            closed[holder].append(labels)
    return closed


def _check_as_a_whole(agent: Agent, leaks: LeakFinder, now: float) -> Iterator[Problem]:
    # As if it had proved its keys, and with its suspended grants restored.
    grants = [
        AgentGrant(it.grant_id, enforcement=it.enforcement, permissions=it.permissions, roles=it.roles)
        for it in agent.grants
        if it.state(now) in ("active", "suspended")
    ]
    policy = SubjectPolicy(identity=Identity(subject=agent.subject), grants=grants, roles=agent.roles)
    decider = Decider(policy, now, resolve_path)
    for entry, note in idle_entries(decider):
        yield Problem(*note, agent.subject, entry.capability.op, entry.grant_id)
    if grants and (leak := leaks.leak(decider)):
        yield Problem(*leak, agent.subject, "grant", grants[0].grant_id)
