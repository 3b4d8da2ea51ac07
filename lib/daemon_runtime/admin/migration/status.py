"""Where each agent stands, and what to do next."""

import shlex
from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from daemon_runtime.admin.migration.fleet import Fleet, read_fleet
from daemon_runtime.admin.migration.replay import Breakage, Replay, Tally
from daemon_runtime.base.progress import tracked
from daemon_runtime.policy.grant import Mode
from daemon_runtime.store.protocol import EntityStore

# The period whose calls count, unless another is given.
RECENT = "30d"

NextStep = Literal["identify", "derive", "learn", "shadow", "observe", "review", "enforce", "finish", "none"]


class AgentStatus(Struct, frozen=True, kw_only=True):
    agent_sub: str | None
    """None for the calls that had no AGENT_SUB."""
    mode: Mode
    calls: int
    denied: int
    """Of `calls`, when they were made."""
    would_deny: int
    """Calls that ran, and that the grant as it is now would deny."""
    would_ask: int
    undecided: int
    """Calls whose records show too little to say."""
    unused: list[str]
    """The granted ops that no call came to."""
    last_call: str | None
    next_step: NextStep
    advice: str
    """The next step as a sentence, with its command."""
    breakages: list[Breakage]


def fleet_status(store: EntityStore, since: str, agents: Collection[str] | None = None) -> list[AgentStatus]:
    """Of every agent with a grant or a recent call, or of those among `agents`. `since` is as `format_time` writes."""
    with read_fleet(store) as fleet:
        replay = Replay(fleet, agents).run(since)
    known = {*replay.tallies, *(name for name in fleet.modes if agents is None or name in agents)}
    in_order = sorted(known, key=lambda name: (name is None, name))
    return [_status(fleet, replay, agent) for agent in tracked(in_order, "Weighing agents")]


def _status(fleet: Fleet, replay: Replay, agent: str | None) -> AgentStatus:
    tally = replay.tallies[agent]
    held = fleet.holdings(agent or "").capabilities.entries
    granted = [(entry.grant_id, entry.capability.op) for entry in held]
    next_step, advice = _next_step(fleet, agent, tally, bool(granted))
    return AgentStatus(
        agent_sub=agent,
        mode=fleet.mode(agent) if agent else "permissive" if fleet.admits_anonymous else "enforced",
        calls=tally.calls,
        denied=tally.denied,
        would_deny=tally.would_deny,
        would_ask=tally.would_ask,
        undecided=tally.undecided,
        unused=sorted({op for grant_id, op in granted if (grant_id, op) not in replay.used}),
        last_call=tally.last_call,
        next_step=next_step,
        advice=advice,
        breakages=sorted(tally.breakages.values(), key=lambda breakage: -breakage.calls),
    )


def _next_step(fleet: Fleet, agent: str | None, tally: Tally, has_tools: bool) -> tuple[NextStep, str]:
    if agent is None:
        return "identify", "set AGENT_SUB for whatever makes these calls: they are denied once any agent is enforced"
    mode, name = fleet.mode(agent), shlex.quote(agent)
    if state := fleet.stopped(agent):
        return "none", f"its grant is {state}, so it can call nothing; see `grantgate grant show {name}`"
    if mode == "enforced":
        if fleet.default_ended:
            return "none", "it is migrated"
        return "finish", "once no agent is permissive, run `grantgate migrate finish`"
    if not has_tools and tally.would_deny:
        return "learn", f"run `grantgate migrate learn {name}`, or `grantgate migrate derive` on its definition"
    if mode == "permissive":
        if not has_tools:
            return "derive", "run `grantgate migrate derive` on its definition, or let it run and learn from its calls"
        if not fleet.has_denies(agent):
            return "shadow", f"run `grantgate migrate shadow {name}`"
    if tally.would_deny or tally.undecided:
        return "review", f"see `grantgate migrate status {name}`, then mend its grant or run `grantgate migrate learn`"
    if mode == "shadow" and not tally.in_shadow:
        return "observe", "let it do its usual work: it has made no call in shadow yet"
    return "enforce", f"run `grantgate migrate enforce {name}`"
