"""Grants from the calls that agents were seen to make."""

from collections import Counter, defaultdict
from typing import Any

from msgspec import Struct

from daemon_runtime.errors import InputError
from daemon_runtime.migration.evidence import Evidence
from daemon_runtime.migration.fleet import Fleet
from daemon_runtime.migration.history import OnProgress, Target, call_to, hides, read_arguments, read_batches
from daemon_runtime.migration.plans import Plan, plan_for
from daemon_runtime.migration.tool_lists import Entry, checked
from daemon_runtime.store.protocol import Record

_MOST_OPS = 2000


class Observed(Struct, frozen=True):
    op: str
    calls: int
    doubts: list[str]


class Learned(Struct, frozen=True):
    capabilities: list[Entry]
    """The smallest grant that covers the calls, by itself."""
    evidence: list[Observed]
    plan: Plan


class Traffic:
    """What one agent did."""

    def __init__(self) -> None:
        self.by_op: dict[str, Evidence] = {}
        self.untaught: Counter[str] = Counter()
        """Calls that teach nothing, by cause."""


def read_traffic(
    fleet: Fleet, agent: str | None, since: str, on_progress: OnProgress | None = None
) -> dict[str, Traffic]:
    """Of one agent, or of every agent that made a call."""
    traffic: dict[str, Traffic] = defaultdict(Traffic, {agent: Traffic()} if agent else {})
    for batch in read_batches(fleet.store, since, agent, on_progress):
        groups: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
        for record in batch:
            get = record.get
            groups[get("agent_sub"), get("result"), get("kind"), get("mcp_server"), get("tool_name")].append(record)
        for (subject, result, *target), records in groups.items():
            if subject and result != "allowed":
                traffic[subject].untaught["were denied"] += len(records)
            elif subject:
                _add(fleet, subject, traffic[subject], tuple(target), records)
    return dict(sorted(traffic.items()))


def _add(fleet: Fleet, agent: str, traffic: Traffic, target: Target, records: list[Record]) -> None:
    call = call_to(target)
    if (evidence := traffic.by_op.get(call.op)) is None:
        if len(traffic.by_op) >= _MOST_OPS:
            traffic.untaught[f"went beyond {_MOST_OPS:,} tools and resources, which need a glob"] += len(records)
            return
        if not _names_one_thing(call.op):
            traffic.untaught["had a name that is hidden, or that no capability can hold"] += len(records)
            return
        held = (it for stored in fleet.editable(agent) for it in stored.grant.capabilities if it.op == call.op)
        rules = [rule for capability in held for rule in capability.rules or ()] if call.kind == "builtin" else []
        evidence = traffic.by_op[call.op] = Evidence(call, rules)
    evidence.add(list(map(read_arguments, records)))
    evidence.failed += [record.get("outcome") for record in records].count("error")
    evidence.ungranted += [record.get("decision") for record in records].count("shadow_deny")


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
    plan.notes.extend(f"calls that {cause} teach nothing: {count:,}" for cause, count in traffic.untaught.items())
    return Learned(wanted, [Observed(it.call.op, it.calls, it.doubts()) for it in seen], plan)
