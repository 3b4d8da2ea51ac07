"""Grants from the calls that agents were seen to make."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from msgspec import Struct, field

from daemon_runtime.admin.migration.evidence import Evidence, Summary
from daemon_runtime.admin.migration.fleet import Fleet
from daemon_runtime.admin.migration.history import OnProgress, hides, read_arguments, read_batches
from daemon_runtime.admin.migration.plans import Plan, plan_for
from daemon_runtime.admin.migration.tool_lists import GrantEntry, checked
from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.calls import Call
from daemon_runtime.store.protocol import Record

_MOST_OPS = 2000
_GROUPED = 20_000
_GROUP_FIELDS = ("agent_sub", "result", "outcome", "decision", "kind", "mcp_server", "tool_name")


class ObservedOp(Struct, frozen=True):
    op: str
    calls: int
    doubts: list[str]


class Learned(Struct, frozen=True):
    capabilities: list[GrantEntry]
    """The smallest grant that covers the calls, by itself."""
    evidence: list[ObservedOp]
    plan: Plan


class Traffic(Struct):
    """What one agent did."""

    by_op: dict[str, Evidence] = {}
    skipped: Counter[str] = field(default_factory=Counter)
    """Calls that teach nothing, by cause."""


def read_traffic(
    fleet: Fleet, agent: str | None, since: str, on_progress: OnProgress | None = None
) -> dict[str, Traffic]:
    """Of one agent, or of every agent that made a call."""
    traffic: dict[str, Traffic] = defaultdict(Traffic, {agent: Traffic()} if agent else {})
    records = chain.from_iterable(read_batches(fleet.store, since, agent, on_progress))
    while groups := _grouped(islice(records, _GROUPED)):
        for (subject, result, outcome, decision, *target), summaries in groups.items():
            if not subject:
                continue
            if result != "allowed":
                traffic[subject].skipped["were denied"] += len(summaries)
            elif evidence := _evidence_for(fleet, subject, traffic[subject], fleet.call_to(*target), len(summaries)):
                evidence.add(summaries, failed=outcome == "error", ungranted=decision == "shadow_deny")
    return dict(sorted(traffic.items()))


def _grouped(records: Iterable[Record]) -> dict[tuple[Any, ...], list[Summary]]:
    """Calls of one tool are weighed a column at a time, which is several times as quick."""
    groups = defaultdict(list)
    for record in records:
        groups[tuple(map(record.get, _GROUP_FIELDS))].append(read_arguments(record))
    return groups


def _evidence_for(fleet: Fleet, agent: str, traffic: Traffic, call: Call, calls: int) -> Evidence | None:
    """None, with the calls counted as skipped, where no capability can come of them."""
    if (evidence := traffic.by_op.get(call.op)) is None:
        if len(traffic.by_op) >= _MOST_OPS:
            traffic.skipped[f"went beyond {_MOST_OPS:,} tools and resources, which need a glob"] += calls
            return None
        if not _names_one_thing(call.op):
            traffic.skipped["had a name that is hidden, or that no capability can hold"] += calls
            return None
        held = (it for stored in fleet.editable(agent) for it in stored.grant.capabilities if it.op == call.op)
        rules = [rule for capability in held if capability.rules for rule in capability.rules.texts]
        evidence = traffic.by_op[call.op] = Evidence(call, rules)
    return evidence


def _names_one_thing(op: str) -> bool:
    """An agent chooses what it calls, and a call of `*` must not earn it the wildcard."""
    try:
        return "*" not in op and not hides(op) and checked({"op": op})["op"] == op
    except InputError:
        return False


def learn(fleet: Fleet, agent: str, traffic: Traffic, *, tighten: bool, with_terms: bool = True) -> Learned:
    seen = [evidence for _, evidence in sorted(traffic.by_op.items())]
    wanted = [evidence.entry(with_terms=with_terms) for evidence in seen]
    mode = fleet.mode(agent)
    if wanted:
        # New limits on an enforced agent would bind with no rehearsal, so those take --tighten.
        plan = plan_for(fleet, "learn", agent, wanted, tighten=tighten, narrow=mode != "enforced")
    else:
        plan = Plan(agent, mode, mode, notes=["it has no call to learn from; let it run, or give an earlier --since"])
    plan.notes.extend(f"calls that {cause} teach nothing: {count:,}" for cause, count in traffic.skipped.items())
    return Learned(wanted, [ObservedOp(it.call.op, it.calls, it.doubts()) for it in seen], plan)
