"""Replays recorded calls against the grants as they are now, as if their agents were enforced."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from daemon_runtime.admin.migration.fleet import Fleet
from daemon_runtime.admin.migration.history import hides, read_arguments, read_batches
from daemon_runtime.admin.migration.verdicts import UNDECIDED, Judge
from daemon_runtime.base.settings import DEFAULT_MAX_AGE
from daemon_runtime.base.timestamps import format_time, parse_time
from daemon_runtime.budget.accounts import Spender
from daemon_runtime.budget.rehearsal import Rehearsal
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.decision import Decision
from daemon_runtime.policy.role import POLICY_FIELDS
from daemon_runtime.policy.subject import Identity
from daemon_runtime.store.protocol import Record

_TERMS = ("tool_capabilities", "roles", *POLICY_FIELDS)
_MOST_BREAKAGES = 200
_MOST_JUDGES = 100_000
_MOST_NARROWED_RUNS = 1000
_MOST_MARKED_RUNS = 100_000


class Breakage(Struct):
    """Calls that ran, and that would fail in one way. The last of them serves as the example."""

    agent_sub: str | None
    op: str
    verdict: Literal["deny", "undecided"]
    reason: str
    calls: int = 0
    call_id: str = ""
    observed_at: str = ""
    args_summary: str = ""


class Tally(Struct):
    """One agent's recent calls."""

    calls: int = 0
    denied: int = 0
    """When they were made, by the gate or by the client."""
    denied_already: int = 0
    """Calls that ran, and that are now denied without enforcement."""
    in_shadow: int = 0
    would_deny: int = 0
    would_ask: int = 0
    undecided: int = 0
    last_call: str | None = None
    breakages: dict[object, Breakage] = field(default_factory=dict)
    """Of bounded size: the counts above may be larger than theirs."""


class Replay:
    denied_already_codes: tuple[str, ...] = ("acl_deny", "tool_changed")
    """What is denied in every mode is not broken by enforcing."""

    def __init__(
        self, fleet: Fleet, agents: Collection[str | None] | None = None, skipped: Collection[str] = ()
    ) -> None:
        """None among `agents` stands for calls without AGENT_SUB. Without `agents`, it replays everyone's."""
        self.tallies: dict[str | None, Tally] = defaultdict(Tally)
        self.used: set[tuple[str | None, str]] = set()
        """The (grant id, op) of each capability that some call came to."""
        self._fleet = fleet
        self._agents = None if agents is None else set(agents)
        self._skipped = set(skipped)
        self._deciders: dict[object, Decider] = {}
        self._judges: dict[object, tuple[str | None, Tally, Judge, str] | None] = {}
        self._narrowed: dict[object, tuple[Decider, dict[str, Judge]]] = {}
        self._marks: dict[tuple[str | None, object], dict[str, str]] = {}
        self._spending = Rehearsal()
        self._unchanged_since: dict[str | None, str] = {}

    def run(self, since: str) -> "Replay":
        only = next(iter(self._agents)) if self._agents and len(self._agents) == 1 else None
        for batch in read_batches(self._fleet.store, since, only):
            if len(self._judges) > _MOST_JUDGES:
                self._judges.clear()
                self._deciders.clear()
            self._replay(batch)
        return self

    def _replay(self, batch: list[Record]) -> None:
        judges = self._judges
        for record in batch:
            get = record.get
            key = (
                get("agent_sub"), get("operator"), get("thumbprint"), get("kind"), get("mcp_server"), get("tool_name")
            )  # fmt: skip
            try:
                found = judges[key]
            except KeyError:
                found = judges[key] = self._judge_for(*key)
            if found is None:
                continue
            agent, tally, judge, op = found
            tally.calls += 1
            tally.last_call = record["observed_at"]
            if get("result") != "allowed" or get("outcome") == "refused":
                tally.denied += 1
                # The gate marks a run before the client has its say.
                if judge.follows_marks and get("result") == "allowed":
                    self._mark(agent, record, judge, self._decide_in_run(agent, record, judge).marks)
                continue
            if not judge.used:
                judge.used = True
                self.used.update((entry.grant_id, entry.capability.op) for entry in judge.entries)
            if judge.follows_marks or "only" in record:
                decision = self._decide_in_run(agent, record, judge)
            else:
                decision = judge.constant or judge.decide_record(record)
            if decision.bill and get("decision") != "continued":
                decision = self._spend(agent, record, decision)
            if (mode := get("mode")) != "permissive":
                tally.in_shadow += mode == "shadow"
                if decision.code == UNDECIDED or (decision.allowed and get("decision") == "shadow_deny"):
                    decision = self._as_witnessed(agent, record, decision)
            if decision.marks:
                self._mark(agent, record, judge, decision.marks)
            if decision.allowed:
                tally.would_ask += decision.asks
            elif decision.code in self.denied_already_codes or (
                decision.code == "denied" and self._fleet.mode(agent or "") == "permissive"
            ):
                tally.denied_already += 1
            else:
                _note_breakage(agent, tally, op, decision, record)

    def _judge_for(
        self, subject: Any, operator: Any, thumbprint: Any, *target: Any
    ) -> tuple[str | None, Tally, Judge, str] | None:
        agent = subject or None
        if agent in self._skipped or (self._agents is not None and agent not in self._agents):
            return None
        identity = Identity(subject=agent, operator=operator or "", thumbprint=thumbprint)
        if identity not in self._deciders:
            self._deciders[identity] = self._fleet.decider(identity)
        call = self._fleet.call_to(*target)
        return agent, self.tallies[agent], Judge(self._deciders[identity], call), call.op

    def _decide_in_run(self, agent: str | None, record: Record, judge: Judge) -> Decision:
        """With the marks that the run has by now, and under its `--only`."""
        marks, only = self._marks.get((agent, record.get("run_id"))), record.get("only")
        if not isinstance(only, str):
            return judge.constant or judge.decide_record(record, marks)
        if not hides(only) and read_arguments(record)[1]:
            return self._narrowed_judge(record, judge).decide_record(record, marks)
        # The record shows too little to weigh `--only` again. It binds in every mode, so the call satisfied it.
        decision = judge.decide_record(record, marks)
        return replace(decision, marks=(*decision.marks, *record.get("marks", ()))) if decision.allowed else decision

    def _narrowed_judge(self, record: Record, judge: Judge) -> Judge:
        identity = replace(judge.identity, only=record["only"], run_id=record.get("run_id") or "")
        if identity not in self._narrowed:
            if len(self._narrowed) >= _MOST_NARROWED_RUNS:
                del self._narrowed[next(iter(self._narrowed))]
            self._narrowed[identity] = self._fleet.decider(identity), {}
        decider, judges = self._narrowed[identity]
        return judges.get(judge.call.op) or judges.setdefault(judge.call.op, Judge(decider, judge.call))

    def _mark(self, agent: str | None, record: Record, judge: Judge, names: Collection[str]) -> None:
        if not names or not (judge.follows_marks or "only" in record):
            return
        # Put back last, so that the run which was marked longest ago is the one to go.
        run = agent, record.get("run_id")
        self._marks[run] = dict.fromkeys(names, judge.call.label) | self._marks.pop(run, {})
        if len(self._marks) > _MOST_MARKED_RUNS:
            del self._marks[next(iter(self._marks))]

    def _spend(self, agent: str | None, record: Record, decision: Decision) -> Decision:
        assert decision.bill is not None
        at = datetime.fromisoformat(record["observed_at"]).timestamp()
        passed = self._spending.reserve(Spender(agent or "", record.get("run_id") or ""), decision.bill, at)
        return decision.past(passed, f"the limit of {passed} would be passed") if passed else decision

    def _as_witnessed(self, agent: str | None, record: Record, replayed: Decision) -> Decision:
        """The gate saw the whole arguments and the tool's schema. If the grant is the same since, its word stands."""
        if record.get("mode") is None or record["observed_at"] < self._same_since(agent):
            return replayed
        if record.get("decision") == "shadow_deny":
            return replayed.denied("witnessed", str(record.get("reason")).removeprefix("would be denied: "))
        return replace(replayed, allowed=True)

    def _same_since(self, agent: str | None) -> str:
        if agent not in self._unchanged_since:
            store = self._fleet.store
            changes = [
                parse_time(change.observed_at)
                for stored in self._fleet.grants(agent or "")
                for entity_id in (stored.grant.grant_id, *(role.entity_id for role in stored.agent.roles.values()))
                for change in store.history(entity_id)
                if not change.fields.keys().isdisjoint(_TERMS)
            ]
            # Another host may have gone by its older copy for a while.
            lag = DEFAULT_MAX_AGE if store.location.is_remote else 0
            self._unchanged_since[agent] = format_time(max(changes, default=self._fleet.now) + lag)
        return self._unchanged_since[agent]


def _note_breakage(agent: str | None, tally: Tally, op: str, decision: Decision, record: Record) -> None:
    undecided = decision.code == UNDECIDED
    if undecided:
        tally.undecided += 1
    else:
        tally.would_deny += 1
    breakage = tally.breakages.get((op, decision.reason))
    if breakage is None:
        if len(tally.breakages) >= _MOST_BREAKAGES:
            return
        breakage = Breakage(agent, op, "undecided" if undecided else "deny", decision.reason)
        tally.breakages[op, decision.reason] = breakage
    breakage.calls += 1
    breakage.call_id, breakage.observed_at = record["call_id"], record["observed_at"]
    breakage.args_summary = record.get("args_summary", "")
