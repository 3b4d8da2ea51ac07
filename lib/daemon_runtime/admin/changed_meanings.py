"""For `doctor`: the stored entries that deny or ask where the first release allowed, and how to have that back."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from daemon_runtime.base.findings import Finding
from daemon_runtime.gate.agents import Agent
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.grant import FORMAT_KEY, MODES


def changed_meanings(agents: Iterable[Agent]) -> Iterator[Finding]:
    """A grant that has any of the later fields was written for today's rules."""
    now = time.time()
    for agent in agents:
        if not any(FORMAT_KEY in grant.fields for grant in agent.grants):
            for change in _changes(agent, now):
                yield Finding("upgrade", "warn", f"{agent.subject}: {change}")


def _changes(agent: Agent, now: float) -> Iterator[str]:
    live = [grant for grant in agent.grants if grant.state(now) == "active"]
    if not live:
        return
    explicit = [grant.enforcement for grant in agent.grants if grant.enforcement]
    if explicit and (earlier := max(explicit, key=MODES.index)) != agent.mode and len(agent.grants) > 1:
        yield f"it is {agent.mode}, by its strictest grant; for {earlier}, add `enforcement: {earlier}` to each grant"
    if agent.mode == "permissive":
        return
    by_op: dict[str, list[Capability]] = defaultdict(list)
    for capability in (it for grant in live for it in grant.capabilities if it.kind and not it.problem):
        by_op[capability.op].append(capability)
    for op, entries in by_op.items():
        above = [it for wildcard in _wildcards_above(entries[0]) for it in by_op.get(wildcard, ())]
        for capability in entries:
            yield from (f"`{op}` {change}" for change in _entry_changes(capability, entries, above))
    if any(it.rules for it in by_op.get("builtin:Bash", ())) and by_op.keys() & {"builtin:Monitor", "builtin:*"}:
        yield "Monitor is held to the `rules` of builtin:Bash; add its commands to those"
    for grant in (it for it in agent.grants if it not in live):
        if restricting := next((it for it in grant.capabilities if it.kind and not it.is_bare), None):
            yield (
                f"`{restricting.op}` of the {grant.state(now)} grant {grant.grant_id} still restricts;"
                f" to lift that, run `grantgate grant delete {grant.grant_id}`"
            )


def _wildcards_above(capability: Capability) -> list[str]:
    if capability.kind == "tool":
        return [
            op
            for op in dict.fromkeys([f"tool:{capability.server}:*", "tool:*"])
            if op != capability.op and capability.op != "tool:*"
        ]
    wildcard = "builtin:*" if capability.kind == "builtin" else f"{capability.kind}:{capability.server}:*"
    return [] if "*" in capability.name else [wildcard]


def _entry_changes(own: Capability, siblings: Sequence[Capability], above: Sequence[Capability]) -> Iterator[str]:
    if own.consent is None and (asking := next((it for it in above if it.asks), None)):
        yield f"inherits the consent of `{asking.op}`; to drop it, add `consent: never`"
    if not own.drops_limits and (limited := next((it for it in above if it.limits), None)):
        line = "replace its own with `limits: []`, or raise the wildcard's" if own.limits else "add `limits: []`"
        yield f"inherits the limits of `{limited.op}`; to drop them, {line}"
    inherited = [
        (it.op, check.key) for it in above for check in it.constraints.checks if check.key not in own.constraints.keys
    ]
    if inherited and not own.drops_constraints:
        op, key = inherited[0]
        line = f"give it a wider `{key}` of its own" if own.constraints.keys else "add `param_constraints: {}`"
        yield f"inherits `{key}` of `{op}`; to drop it, {line}"
    if not own.has_conditions and any(it.has_conditions and not it.asks for it in siblings):
        yield "has no conditions, and is held to those of the entry beside it; to lift them, remove that entry"
    if listed := next(
        (it for check in own.constraints.checks if check.test for it in check.fields if None in it.steps), None
    ):
        yield f"denies an empty `{listed.root}`; to allow that, add the constraint `optional: [{listed.root}]`"
