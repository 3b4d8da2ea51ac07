"""The record of a migration. A step is written together with its change, and holds what that replaced."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.admin.grants.registry import commit_grants
from daemon_runtime.admin.history.author import Author
from daemon_runtime.admin.history.changes import STEP, is_same, plain_fields
from daemon_runtime.admin.history.policy_state import PolicyState
from daemon_runtime.admin.history.reading import authors_of_steps
from daemon_runtime.admin.history.writing import changing
from daemon_runtime.admin.migration.fleet import Fleet
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.capability import entries_of
from daemon_runtime.policy.grant import Mode
from daemon_runtime.store.protocol import GRANT, Change, EntityStore
from daemon_runtime.store.schemas import register_schemas

_LISTS = ("deny", "files", "hosts")

Entries = Sequence[Mapping[str, Any]]


class Edit(Struct, frozen=True):
    grant_id: str | None = None
    """None for a grant that the step created."""
    before: dict[str, Any] = {}
    """The fields that changed, as they were stored; None where one was absent."""
    capabilities_digest: str | None = None
    """Of what the step left, where it wrote capabilities."""
    lists_digest: str | None = None
    """The same for `deny`, `files` and `hosts`."""


class Step(Struct, frozen=True, kw_only=True):
    step: str
    agent_sub: str | None = None
    from_mode: Mode | None = None
    to_mode: Mode | None = None
    taken_by: str = ""
    taken_at: str = ""
    forced: bool = False
    for_all: bool = False
    undoes: str | None = None
    step_id: str = ""
    sequence: int = 0
    was_marked: bool = False
    edits: list[Edit] = []


class Move(Struct, frozen=True):
    """A step that is yet to be taken."""

    step: Step
    changes: list[Change]


def capabilities_digest(entries: Entries) -> str:
    """Ignores their order, which a store may change by keeping our ops apart from its own."""
    return exact_json.digest(sorted(map(exact_json.digest, entries)))


def lists_digest(fields: Mapping[str, Any]) -> str:
    return exact_json.digest([fields.get(name) for name in _LISTS])


def move_agent(
    fleet: Fleet,
    action: str,
    agent: str,
    mode: Mode,
    entries: Mapping[str, Entries] = {},
    lists: Mapping[str, Any] = {},
) -> Move:
    """Puts the agent into `mode`, and gives its grants new `entries` by id. A grant that it lacks has the id "".

    Its main grant also gets `lists`, the new values of its `deny`, `files` or `hosts`.
    """
    step = Step(
        step=action, agent_sub=agent, from_mode=fleet.mode(agent), to_mode=mode,
        was_marked=agent in fleet.flags,
    )  # fmt: skip
    if not fleet.grants(agent):
        first = list(entries.get("", []))
        # An agent without a grant can be enforced already, and its new grant must not change that.
        fields = {"match_sub": agent, "label": agent, "status": "active", "enforcement": mode, "capabilities": first}
        edit = Edit(capabilities_digest=capabilities_digest(first), lists_digest=lists_digest(lists))
        return Move(replace(step, edits=[edit]), [Change(GRANT, {**fields, **lists})])
    edits, changes = [], []
    main = fleet.editable(agent)[0]
    for stored in fleet.grants(agent):
        grant_id, snapshot = stored.entity.entity_id, stored.entity.snapshot
        fields = dict(lists) if stored.grant is main.grant else {}
        touched, digest, other_digest = [*fields], None, lists_digest({**snapshot, **fields}) if fields else None
        # The strictest of all its grants sets the mode, revoked ones included.
        own_mode = stored.grant.mode(stored.agent.roles)
        must_move = mode != step.from_mode and (stored.grant is main.grant or own_mode not in (None, mode))
        # A grant that states no mode is enforced by its first capability.
        if must_move or (own_mode is None and mode != "enforced" and grant_id in entries):
            fields["enforcement"] = mode
            touched.append("enforcement")
        if (wanted := entries.get(grant_id)) is not None:
            if "tool_capabilities" in snapshot:
                elsewhere = len(stored.grant.capabilities) - len(entries_of(snapshot["tool_capabilities"]))
                fields["tool_capabilities"] = list(wanted[elsewhere:])
            else:
                fields["capabilities"] = list(wanted)
            touched += ["capabilities", "tool_capabilities"]
            digest = capabilities_digest(wanted)
        if fields:
            edits.append(Edit(grant_id, {name: snapshot.get(name) for name in touched}, digest, other_digest))
            changes.append(Change(GRANT, fields, grant_id))
    return Move(replace(step, edits=edits), changes)


def take(
    fleet: Fleet, moves: Sequence[Move], by: str, *, for_all: bool = False, forced: bool = False,
    deleted: Sequence[str] = (),
) -> list[Step]:  # fmt: skip
    """Writes the changes and their record, and removes the grants with the `deleted` ids, all or none."""
    if not moves:
        return []
    store = fleet.store
    changes = [change for move in moves for change in move.changes]
    register_schemas(store, STEP)
    shared = {
        "sequence": max((step.sequence for step in read_steps(store)), default=0) + 1,
        "taken_by": by,
        "taken_at": format_time(fleet.now),
        "for_all": for_all,
        "forced": forced,
    }
    steps = [replace(move.step, step_id=os.urandom(12).hex(), **shared) for move in moves]
    records = (
        {name: value for name, value in msgspec.to_builtins(step).items() if value is not None} for step in steps
    )
    removed = [*filter(None, map(fleet.table.get, deleted))]
    changes = [*(Change(STEP, record) for record in records), *changes]
    with changing(store):
        _refuse_if_changed(fleet, {step.agent_sub for step in steps if step.agent_sub})
        commit_grants(store, changes, f"migrate {steps[0].step}", "forced" if forced else "", removed=removed)
    return steps


def _refuse_if_changed(fleet: Fleet, agents: Collection[str]) -> None:
    """A step is worked out long before it is written, and must not undo an edit that was made in between."""
    latest = PolicyState(fleet.store.entities(GRANT))
    for agent in agents:
        holders = dict.fromkeys([agent, *(it.grant.holder for it in fleet.grants(agent))])
        read, held = (
            {it.entity_id: plain_fields(GRANT, it.snapshot) for it in state.held_by(GRANT, *holders)}
            for state in (fleet.table, latest)
        )
        if not is_same(read, held):
            raise InputError(f"the grant of {agent} was changed meanwhile, so nothing was done; run this again")


def read_steps(store: EntityStore) -> list[Step]:
    """Oldest first."""
    steps = []
    for entity in store.entities(STEP):
        try:
            steps.append(msgspec.convert(entity.snapshot, Step))
        except msgspec.ValidationError as error:
            raise StoreError(f"the {STEP} {entity.entity_id} is damaged ({error}); correct or delete it") from None
    return sorted(steps, key=lambda step: (step.sequence, step.taken_at, step.agent_sub or ""))


def read_log(store: EntityStore) -> list[tuple[Step, Author]]:
    """The steps, each with the author that the history has for it."""
    authors = authors_of_steps(store)
    return [(step, authors.get(step.step_id) or Author(claimed_name=step.taken_by)) for step in read_steps(store)]


def in_force(steps: Iterable[Step]) -> list[Step]:
    """Neither undone nor a rollback."""
    steps = list(steps)
    undone = {step.undoes for step in steps}
    return [step for step in steps if step.undoes is None and step.step_id not in undone]
