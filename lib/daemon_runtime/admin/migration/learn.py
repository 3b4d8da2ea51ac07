"""Grants from the calls that agents were seen to make."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import chain, islice
from typing import Any

from msgspec import Struct, field

from daemon_runtime.admin.migration.arguments import Run
from daemon_runtime.admin.migration.evidence import LISTED, Evidence
from daemon_runtime.admin.migration.fleet import Fleet
from daemon_runtime.admin.migration.history import hides, read_arguments, read_batches
from daemon_runtime.admin.migration.plans import Plan, plan_for
from daemon_runtime.admin.migration.reach import Need, ReachProbe, suggest_reach
from daemon_runtime.admin.migration.tool_lists import GrantEntry, checked
from daemon_runtime.admin.migration.verdicts import Judge
from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.builtins import COMMAND_TOOLS
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.reach import line_to_add, named_line
from daemon_runtime.policy.subject import Identity
from daemon_runtime.store.protocol import Record

_MOST_OPS = 2000
_MOST_RUNS_KEPT = 300_000
_MOST_REFUSALS = 1000
_SHOWN_REFUSALS = 20
_GROUPED = 4000
_GROUP_FIELDS = ("agent_sub", "result", "outcome", "decision", "kind", "mcp_server", "tool_name")


class ObservedOp(Struct, frozen=True):
    op: str
    calls: int
    doubts: list[str]


class Forecast(Struct, frozen=True):
    """Leave-one-out cross-validation: each run is judged by the grant that all the other runs would have taught."""

    runs: int
    denied: int
    causes: dict[str, int]
    """The runs that each would deny, most first."""


class Learned(Struct, frozen=True):
    capabilities: list[GrantEntry]
    """The smallest grant that covers the calls, by itself."""
    evidence: list[ObservedOp]
    forecast: Forecast | None
    """None with fewer than two runs."""
    plan: Plan


class Traffic(Struct):
    """What one agent did."""

    by_op: dict[str, Evidence] = {}
    runs: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """Calls that teach nothing, by cause."""
    needs: Counter[Need] = field(default_factory=Counter)
    """The folders and hosts that enforcement would have kept it from."""
    refused: set[str] = set()
    """What would lift each refusal of a folder or a host, while it was enforced."""


def read_traffic(fleet: Fleet, agent: str | None, since: str) -> dict[str, Traffic]:
    """Of one agent, or of every agent that made a call."""
    traffic: dict[str, Traffic] = defaultdict(Traffic, {agent: Traffic()} if agent else {})
    records = chain.from_iterable(read_batches(fleet.store, since, agent))

    @cache
    def denier(subject: str) -> Decider | None:
        """Only its denies stop a permissive agent."""
        return fleet.decider(Identity(subject=subject), "permissive") if fleet.has_denies(subject) else None

    @lru_cache(maxsize=64)
    def probe(subject: str) -> ReachProbe:
        return ReachProbe(fleet.holdings(subject).reach)

    call_to = lru_cache(maxsize=_MOST_OPS)(fleet.call_to)
    counted: set[Run] = set()
    while groups := _grouped(islice(records, _GROUPED)):
        for (subject, _, outcome, decision, *target, _), group in groups.items():
            if not subject:
                continue
            own, call = traffic[subject], call_to(*target)
            if cause := _cause_to_skip(call, group[0]):
                own.skipped[cause] += len(group)
                if decision == "out_of_reach":
                    own.refused.update(
                        islice(filter(None, map(_remedy, group)), max(0, _MOST_REFUSALS - len(own.refused)))
                    )
                continue
            if decider := denier(subject):
                judge = Judge(decider, call)
                kept = [it for it in group if judge.decide_record(it).code != "denied"]
                own.skipped["a deny now catches"] += len(group) - len(kept)
                group = kept
            if call.kind in ("builtin", "network"):
                own.needs.update(probe(subject).needs(call, group))
            if group and call.kind != "network" and (evidence := _evidence_for(fleet, subject, own, call, len(group))):
                summaries, times = list(map(read_arguments, group)), [it["observed_at"] for it in group]
                for (arguments, _), record in zip(summaries, group, strict=True) if call.name in COMMAND_TOOLS else ():
                    if call.kind == "builtin" and record.get("commands"):
                        arguments[LISTED] = tuple(map(str, record["commands"]))
                # A run that goes on for days, such as a service's, counts once for each day.
                runs = [hash((subject, it.get("run_id"), it["observed_at"][:10])) for it in group]
                evidence.add(summaries, runs, times, failed=outcome == "error", ungranted=decision == "shadow_deny")
                own.runs += len(new := set(runs).difference(counted))
                counted |= new
        if len(counted) > _MOST_RUNS_KEPT:
            counted.clear()
    return dict(sorted(traffic.items()))


def _cause_to_skip(call: Call, record: Record) -> str:
    outcome = record.get("outcome")
    if record.get("result") != "allowed":
        return "were denied"
    if outcome == "refused":
        return "the client refused"
    if call.kind != "builtin" or outcome == "ok":
        return ""
    # Records without a `folder` are from a release that wrote a refusal down as an error.
    may_be_refused = "folder" not in record if outcome == "error" else call.name in COMMAND_TOOLS
    return "may never have run" if may_be_refused else ""


def _remedy(record: Record) -> str | None:
    line = named_line(record.get("reason") or "")
    return line and line_to_add(*line)


def _grouped(records: Iterable[Record]) -> dict[tuple[Any, ...], list[Record]]:
    """Calls of one tool are weighed a column at a time, which is several times as quick."""
    groups = defaultdict(list)
    for record in records:
        groups[(*map(record.get, _GROUP_FIELDS), "folder" in record)].append(record)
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
        held = fleet.holdings(agent).capabilities.entries if call.kind == "builtin" else ()
        sets = (it.capability.rules for it in held if it.capability.op == call.op)
        rules = [rule for it in sets if it is not None for rule in it.rules]
        schema = fleet.pinned_definition(call).get("inputSchema")
        evidence = traffic.by_op[call.op] = Evidence(call, rules, schema if isinstance(schema, dict) else {})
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
    reach = suggest_reach(traffic.needs, fleet.holdings(agent).reach)
    if wanted or reach.additions:
        # New limits on an enforced agent would bind with no rehearsal, so those take --tighten.
        plan = plan_for(
            fleet, "learn", agent, wanted, appended=reach.additions, tighten=tighten, narrow=mode != "enforced"
        )
    else:
        plan = Plan(agent, mode, mode, notes=["it has no call to learn from; let it run, or give an earlier --since"])
    plan.notes.extend(reach.notes)
    plan.notes.extend(f"a call was refused; {it}" for it in sorted(traffic.refused)[:_SHOWN_REFUSALS])
    plan.notes.extend(f"calls that {cause} teach nothing: {count:,}" for cause, count in (+traffic.skipped).items())
    observed = [ObservedOp(it.call.op, it.usage.calls, it.doubts()) for it in seen]
    return Learned(wanted, observed, _forecast(traffic, with_terms), plan)


def _forecast(traffic: Traffic, with_terms: bool) -> Forecast | None:
    if traffic.runs < 2:
        return None
    found = [it for evidence in traffic.by_op.values() for it in evidence.surprises(with_terms=with_terms).items()]
    causes = {cause: len(runs) for cause, runs in sorted(found, key=lambda it: (-len(it[1]), it[0]))}
    return Forecast(traffic.runs, len(set[Run]().union(*(runs for _, runs in found))), causes)
