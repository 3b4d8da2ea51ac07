"""Moves agents into shadow and into enforcement, and ends the permissive fallback."""

from collections.abc import Sequence

from msgspec import Struct

from daemon_runtime.admin.migration.fleet import Fleet
from daemon_runtime.admin.migration.history import last_allowed_calls
from daemon_runtime.admin.migration.replay import Replay, Tally
from daemon_runtime.admin.migration.steps import Move, Step, move_agent, take
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.builtins import COMMAND_TOOLS
from daemon_runtime.policy.grant import Mode
from daemon_runtime.store.protocol import DEFAULT_ENDED, SETTING, Change


class Enforcement(Struct, frozen=True):
    tallies: dict[str | None, Tally]
    """Of each agent that was to be enforced, and of the calls without AGENT_SUB that this would end."""
    breaks: bool
    steps: list[Step]
    """Empty if it was refused, or had nothing to do."""
    idle: list[str] = []
    """Left as they are, since no recent call of theirs ran, and so nothing shows that their grants fit."""


class Dependant(Struct, frozen=True):
    agent_sub: str | None
    last_call: str | None


def _movable(fleet: Fleet, agent: str) -> bool:
    return bool(fleet.editable(agent)) or not fleet.grants(agent)


def _named(fleet: Fleet, name: str, mode: Mode) -> list[str]:
    agent = fleet.find(name)
    if not _movable(fleet, agent):
        raise InputError(f"the grant of {agent} is {fleet.stopped(agent)}, so no mode applies; write a new grant")
    return [] if fleet.mode(agent) == mode else [agent]


def shadow(fleet: Fleet, name: str | None, since: str, by: str) -> list[Step]:
    """One agent, or with None every permissive one without denies: only naming an agent loosens it."""
    if name is None:
        known = {*fleet.modes, *filter(None, last_allowed_calls(fleet.store, since))}
        agents = [it for it in sorted(known) if fleet.mode(it) == "permissive" and _movable(fleet, it)]
        agents = [it for it in agents if not fleet.has_denies(it)]
    else:
        agents = _named(fleet, name, "shadow")
    return take(fleet, [move_agent(fleet, "shadow", agent, "shadow") for agent in agents], by, for_all=name is None)


def enforce(fleet: Fleet, name: str | None, since: str, by: str, *, force: bool = False) -> Enforcement:
    """One agent, or with None all that have run of late and are not enforced yet. All or none."""
    idle: list[str] = []
    anonymous: Sequence[str | None] = [None] if fleet.admits_anonymous else []
    if name is None:
        replay = Replay(fleet, skipped=[it for it, mode in fleet.modes.items() if mode == "enforced"])
        known = {*fleet.modes, *filter(None, replay.run(since).tallies)}
        agents = [it for it in sorted(known) if fleet.mode(it) != "enforced" and _movable(fleet, it)]
        idle = [it for it in agents if replay.tallies[it].calls == replay.tallies[it].denied]
        agents = sorted({*agents} - {*idle})
    elif agents := _named(fleet, name, "enforced"):
        replay = Replay(fleet, [*agents, *anonymous]).run(since)
    if not agents:
        return Enforcement({}, False, [], idle)
    tallies = {it: replay.tallies[it] for it in [*agents, *anonymous] if it or it in replay.tallies}
    del replay  # It holds a decider for each agent, and writing needs as much memory again.
    breaks = any(tally.would_deny or tally.undecided for tally in tallies.values())
    moves = [move_agent(fleet, "enforce", agent, "enforced") for agent in agents] if force or not breaks else []
    return Enforcement(tallies, breaks, take(fleet, moves, by, for_all=name is None, forced=breaks), idle)


def has_offline_shell(fleet: Fleet, agent: str) -> bool:
    """Shadow cannot see the hosts that its commands reach, and once it is enforced they reach none."""
    held = fleet.holdings(agent)
    return not held.builtins.keys().isdisjoint(("*", *COMMAND_TOOLS)) and not any(it.hosts for it in held.reach)


def dependants(fleet: Fleet, since: str) -> list[Dependant]:
    """Who still runs on the fallback: permissive agents with a live grant or a recent call, and nameless callers."""
    last_calls = last_allowed_calls(fleet.store, since)
    known = sorted({*fleet.modes, *filter(None, last_calls)})
    agents: list[str | None] = [it for it in known if fleet.mode(it) == "permissive" and not fleet.stopped(it)]
    if fleet.admits_anonymous and None in last_calls:
        agents.append(None)
    return [Dependant(agent, last_calls.get(agent)) for agent in agents]


def fallback_change(ended_at: str | None, by: str) -> Change:
    return Change(SETTING, {"setting": DEFAULT_ENDED, "value": ended_at, "changed_by": by})


def finish(fleet: Fleet, since: str, by: str, *, force: bool = False) -> tuple[list[Dependant], list[Step]]:
    """Takes no step if the fallback has ended already, or if anyone depends on it and `force` is not given."""
    if fleet.default_ended:
        return [], []
    waiting = dependants(fleet, since)
    moves = [Move(Step(step="finish"), [fallback_change(format_time(fleet.now), by)])] if force or not waiting else []
    return waiting, take(fleet, moves, by, for_all=True, forced=bool(waiting))
