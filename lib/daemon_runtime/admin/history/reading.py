"""Reads the history, with the changes that others made directly in the store, and the policy as it once stood."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from msgspec import Struct

from daemon_runtime.admin.history.author import Author
from daemon_runtime.admin.history.changes import (
    HISTORY,
    STEP,
    STORE_COPY,
    Fields,
    HistoryEntry,
    Revision,
    from_stored,
    is_same,
    key_of,
    plain_fields,
)
from daemon_runtime.admin.history.policy_state import PolicyState
from daemon_runtime.admin.history.turns import TURN
from daemon_runtime.admin.history.writing import fields_after
from daemon_runtime.admin.operators import Operators
from daemon_runtime.base.errors import StoreError, StoreUnavailable
from daemon_runtime.base.progress import tracked
from daemon_runtime.base.timestamps import format_time, parse_time
from daemon_runtime.gate.agents import read_policy
from daemon_runtime.policy.acl import names_match
from daemon_runtime.policy.grant import AgentGrant, key_holder
from daemon_runtime.policy.subject import Identity, SubjectPolicy
from daemon_runtime.store.entity_table import holder_of
from daemon_runtime.store.protocol import (
    ACL,
    ENFORCED_FLAG,
    GRANT,
    KEY,
    PIN,
    POLICY_TYPES,
    ROLE,
    SETTING,
    Entity,
    EntityStore,
    Observation,
)
from daemon_runtime.store.sql_store import SqlStore, json_text

DIRECT = "direct"
# A store's own time for a write lies within this of ours.
_SAME_WRITE_SECONDS = 120
# The store's own log of an entity costs a request. For more entities than this, only a comparison finds direct changes.
_MOST_LOGS = 500
# Neotoma moves an agent's name between these, in several steps.
_NAMING = ("match_sub", "aauth_sub", "match_thumbprint", "bound_thumbprint")


class _Life(Struct):
    """All that is known of one entity."""

    entries: list[HistoryEntry] = []
    current: Entity | None = None

    @property
    def versions(self) -> Iterator[Revision]:
        yield from (entry.revision for entry in self.entries)
        if self.current:
            yield Revision(self.current.entity_type, None, self.current.snapshot)


def _narrowed(name: str, changes: list[Entity], current: list[Entity]) -> tuple[list[Entity], list[Entity]]:
    """Without most of what concerns only other agents, which in a large fleet would take long to parse."""
    if name.startswith(key_holder("")) or any(entity.entity_id == name for entity in current):
        return changes, current

    def mentioning(*texts: object) -> list[Entity]:
        quoted = [json_text(text) for text in texts]
        return [it for it in changes if any(text in str(it.snapshot.get("revisions")) for text in quoted)]

    versions = [entry.revision for entity in mentioning(name) for entry in from_stored(entity.snapshot)]
    versions += (Revision(KEY, None, it.snapshot) for it in current if it.entity_type == KEY)
    thumbprints = {str(it.fields.get("thumbprint")) for it in versions if it.entity_type == KEY and it.name == name}
    holders = {name, *map(key_holder, thumbprints)}
    return mentioning(name, *thumbprints, ACL, ROLE, PIN, SETTING), [
        it
        for it in current
        if it.entity_type not in (GRANT, ENFORCED_FLAG) or holder_of(it.entity_type, it.snapshot) in holders
    ]


def _read_lives(store: EntityStore, name: str | None) -> list[_Life]:
    """With a name, at least those that `_concerning` accepts, and the pins and settings."""
    changes = store.entities(HISTORY)
    current = [entity for entity_type in (*POLICY_TYPES, STEP) for entity in store.entities(entity_type)]
    if name:
        changes, current = _narrowed(name, changes, current)
    lives: dict[object, _Life] = defaultdict(_Life)
    entries = [entry for entity in changes for entry in from_stored(entity.snapshot)]
    for entry in sorted(entries, key=lambda entry: entry.changed_at or ""):
        lives[entry.revision.key].entries.append(entry)
    for entity in current:
        if entity.entity_type != SETTING or not str(entity.snapshot.get("setting")).startswith(TURN):
            key = key_of(entity.entity_type, entity.snapshot)
            # Another program may have stored two entities with one identity.
            lives[entity.entity_id if lives[key].current else key].current = entity
    return list(lives.values())


def _concerning(lives: Sequence[_Life], name: str) -> Callable[[Revision], bool]:
    """What has that name or id and, for an agent, the grants of its keys, its roles and the ACL rows that cover it."""
    keys = {next(life.versions).key for life in lives if life.current and life.current.entity_id == name}
    versions = [version for life in lives for version in life.versions]
    own_keys = (it for it in versions if it.entity_type == KEY and it.name == name)
    names = {name, *(key_holder(str(it.fields.get("thumbprint"))) for it in own_keys)}
    grants = (it for it in versions if it.entity_type == GRANT and it.name in names)
    roles = {
        role
        for it in grants
        for side in (it.before, it.after)
        for role in AgentGrant.from_entity(side or {}).named_roles
    }

    def concerns(revision: Revision) -> bool:
        if revision.entity_type == ACL and not keys and names_match(name, revision.name, generous=True):
            return True
        is_role = revision.entity_type == ROLE and revision.name in roles
        return is_role or revision.name in names or revision.key in keys

    return concerns


def read_history(store: EntityStore, name: str | None = None) -> list[HistoryEntry]:
    """Oldest first. With the name of an agent, also the changes of its roles, its keys and the rows that cover it."""
    lives = _read_lives(store, name and name.strip())
    concerns = _concerning(lives, name.strip()) if name else lambda revision: True
    # Stores raise the flags by themselves, which is nobody's change.
    lives = [it for it in lives if next(it.versions).entity_type != ENFORCED_FLAG or it.entries]
    lives = [life for life in lives if any(map(concerns, life.versions))]
    dated = [
        (at, entry)
        for life in tracked(lives, "Reading the history")
        for at, entry in _timeline(store, life, with_log=len(lives) <= _MOST_LOGS)
        if entry.author or entry.revision.entity_type != ENFORCED_FLAG
    ]
    with closing(Operators(store.location.home)) as operators:
        dated += [(it.changed_at or "", it) for it in operators.history() if concerns(it.revision)]
    return [entry for _, entry in sorted(dated, key=lambda pair: pair[0])]


def authors_of_steps(store: EntityStore) -> dict[str, Author | None]:
    """By `step_id`."""
    entries = (entry for entity in store.entities(HISTORY) for entry in from_stored(entity.snapshot))
    return {str(it.revision.fields.get("step_id")): it.author for it in entries if it.revision.entity_type == STEP}


class PastPolicy(Struct, frozen=True):
    policy: SubjectPolicy
    """As a gate would have read it. An entity that has since been deleted has the id `deleted-<number>`."""
    changes: list[HistoryEntry]
    """Those that led to it, oldest first."""
    is_certain: bool
    """False where a change that the store did not date may have come before that time."""


def policy_at(store: EntityStore, identity: Identity, moment: str) -> PastPolicy:
    """What the store held for this caller at a time such as a record's `observed_at`. A host's copy may have lagged."""
    lives = _read_lives(store, identity.subject)
    concerns = _concerning(lives, identity.subject or "")
    changes: list[tuple[str, HistoryEntry]] = []
    entities, is_certain = [], True
    for number, life in enumerate(lives):
        entity_type = next(life.versions).entity_type
        if entity_type == STEP or not (entity_type in (PIN, SETTING) or any(map(concerns, life.versions))):
            continue
        timeline = _timeline(store, life, with_log=True)
        # What was there before any history began is taken to have always been there.
        known = [n for n, (at, entry) in enumerate(timeline, 1) if at <= moment and (entry.changed_at or not at)]
        past, later = timeline[: max(known, default=0)], timeline[max(known, default=0) :]
        is_certain &= all(entry.changed_at for _, entry in (*past[-1:], *later[:1]))
        if past and (fields := past[-1][1].revision.after) is not None:
            entities.append(
                Entity(life.current.entity_id if life.current else f"deleted-{number}", entity_type, fields)
            )
        changes += (pair for pair in past if entity_type != ENFORCED_FLAG)
    changes.sort(key=lambda pair: pair[0])
    return PastPolicy(read_policy(PolicyState(entities), identity), [entry for _, entry in changes], is_certain)


def _timeline(store: EntityStore, life: _Life, *, with_log: bool) -> list[tuple[str, HistoryEntry]]:
    """Each change with its time, or with the earliest that it can have had."""
    entity_type = next(life.versions).entity_type
    if entity_type == STORE_COPY:
        return [(it.changed_at or "", it) for it in life.entries]
    log = _log_of(store, life.current) if life.current and with_log else []
    events: list[tuple[str, HistoryEntry | Observation]] = [(it.changed_at or "", it) for it in life.entries]
    events += [(format_time(parse_time(it.observed_at)), it) for it in _made_by_others(store, life.entries, log)]
    timeline: list[tuple[str, HistoryEntry]] = []
    state: Fields | None = None

    def move_to(fields: Fields | None, changed_at: str | None = None) -> None:
        if not is_same(state, fields):
            earliest = timeline[-1][0] if timeline else ""
            timeline.append((changed_at or earliest, _direct(Revision(entity_type, state, fields), changed_at)))

    for at, event in sorted(events, key=lambda pair: pair[0]):
        if isinstance(event, Observation):
            move_to(after := _observed(store, entity_type, state, event.fields), at)
            state = after
        else:
            move_to(event.revision.before)
            timeline.append((at, event))
            state = event.revision.after
    move_to(plain_fields(entity_type, life.current.snapshot) if life.current else None)
    return timeline


def _direct(revision: Revision, changed_at: str | None) -> HistoryEntry:
    if revision.entity_type == STEP and revision.before is None:
        # The first release kept steps, and no other history.
        step = revision.fields
        author = Author(claimed_name=step.get("taken_by"))
        return HistoryEntry(step.get("taken_at"), f"migrate {step.get('step')}", "", author, revision)
    before, after = ((it or {}).get("status_reason") for it in (revision.before, revision.after))
    return HistoryEntry(changed_at, DIRECT, str(after) if after and after != before else "", None, revision)


def _log_of(store: EntityStore, entity: Entity) -> list[Observation]:
    try:
        return store.history(entity.entity_id)
    except StoreUnavailable:
        raise
    except StoreError:
        return []  # An agent's host may not read it on PostgreSQL.


def _observed(store: EntityStore, entity_type: str, state: Fields | None, fields: Mapping[str, Any]) -> Fields:
    if state and entity_type == GRANT:
        fields = {name: value for name, value in fields.items() if name not in _NAMING}
        if store.location.is_neotoma and fields.get("capabilities") is not None and "tool_capabilities" not in fields:
            # Our ops are kept apart there, and such a write leaves them.
            both = plain_fields(GRANT, {"capabilities": fields["capabilities"]})["capabilities"]
            if is_same(both, plain_fields(GRANT, {**fields, "tool_capabilities": []})["capabilities"]):
                fields = {**fields, "tool_capabilities": state.get("capabilities")}
    return fields_after(store, entity_type, state or {}, fields)


def _made_by_others(
    store: EntityStore, entries: Sequence[HistoryEntry], log: Sequence[Observation]
) -> Iterator[Observation]:
    """Each of our writes left one run of observations, and both are in order."""
    first, is_begun = 0, False
    for observation in log:
        matching = (
            at
            for at in range(first, len(entries))
            if _is_part_of(store, entries[at], observation, is_begun and at == first)
        )
        found = next(matching, None)
        if found is None:
            yield observation
        first, is_begun = (first + is_begun, False) if found is None else (found, True)


def _is_part_of(store: EntityStore, entry: HistoryEntry, observation: Observation, is_begun: bool) -> bool:
    revision, delay = entry.revision, parse_time(observation.observed_at) - parse_time(entry.changed_at)
    # A SQL store is given its times by the writer, and Neotoma has a clock of its own.
    if not (0 if isinstance(store, SqlStore) else -_SAME_WRITE_SECONDS) <= delay <= _SAME_WRITE_SECONDS:
        return False
    if revision.after is None:
        # Neotoma deletes by marking an entity, and revoking a grant.
        return plain_fields("", observation.fields) in ({}, {"status": "revoked"})
    leaves_before, leaves_after = (
        is_same(_observed(store, revision.entity_type, it, observation.fields), it)
        for it in (revision.before, revision.after)
    )
    return leaves_after and (is_begun or not leaves_before)
