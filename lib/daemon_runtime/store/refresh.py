"""Brings the home's copy of a remote store's policy up to date."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress

from daemon_runtime.errors import StoreError
from daemon_runtime.identity.verification import absorb
from daemon_runtime.store.entity_table import EntityTable, holder_of, is_standing_mark, mark_fields
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import GRANT, MARK, POLICY_TYPES, Change, Entity, EntityStore

# The id of a mark that this host made and the store does not hold yet.
_UNSENT = "unsent:"


def refresh(store: EntityStore, most_marks: int | None = None) -> None:
    """On failure the old copy stays, and keeps the error for `doctor` and for denials.

    Of the marks that the store lacks, `most_marks` are sent now, and the rest by later refreshes.
    """
    location = store.location
    with closing(EntityTable(location)) as table, location.home.locked("refresh"):
        unsent = _replace_copy(store, table) if location.is_remote else []
        absorb(location.home, table)
        if unsent:
            # An agent's host may have no right to write policy. Its own copy is marked either way.
            with suppress(StoreError):
                store.write([Change(MARK, mark_fields(holder)) for holder in unsent[:most_marks]])


def commit(store: EntityStore, changes: Sequence[Change]) -> list[Entity]:
    """Writes policy so that it binds this host's next call."""
    written = store.write(changes)
    refresh(store)
    return written


def _replace_copy(store: EntityStore, table: EntityTable) -> list[str]:
    """Returns the agents whose marks the store lacks."""
    started = time.time()
    try:
        stamp = store.policy_stamp()
        if stamp is not None and stamp == table.state().get("stamp"):
            with table.database.transaction():
                _note_success(table, started, stamp)
            return []
        fetched = {entity.entity_id: entity for kind in POLICY_TYPES for entity in store.entities(kind)}
    except StoreError as error:
        _note_failure(table, error)
        raise
    marked = {holder_of(MARK, entity.snapshot) for entity in fetched.values() if entity.entity_type == MARK}
    with table.database.transaction():
        held = {entity.entity_id: entity for kind in POLICY_TYPES for entity in table.of_type(kind)}
        changed = [entity for entity_id, entity in fetched.items() if held.get(entity_id) != entity]
        for entity in changed:
            table.put(entity)
        # A mark that the store lost is kept, and sent again: only an explicit `false` lifts one.
        unsent = set()
        for entity in (entity for entity_id, entity in held.items() if entity_id not in fetched):
            holder = holder_of(entity.entity_type, entity.snapshot)
            if is_standing_mark(entity) and holder not in marked:
                unsent.add(holder)
            else:
                table.remove(entity.entity_id)
        touched = (
            holder_of(entity.entity_type, entity.snapshot) for entity in changed if entity.entity_type in (GRANT, MARK)
        )
        for holder in table.lacking_marks(touched):
            table.put(Entity(_UNSENT + holder, MARK, mark_fields(holder)))
            unsent.add(holder)
        _note_success(table, started, stamp)
    return sorted(unsent)


def note_failure(location: StoreLocation, error: Exception) -> None:
    """For a store that could not even be opened, so that gates stop waiting and can say why they deny."""
    with closing(EntityTable(location)) as table:
        _note_failure(table, error)


def _note_failure(table: EntityTable, error: Exception) -> None:
    with table.database.transaction():
        table.set_state("attempted_at", time.time())
        table.set_state("error", str(error))


def _note_success(table: EntityTable, started: float, stamp: str | None) -> None:
    for name, value in {"refreshed_at": started, "attempted_at": time.time(), "stamp": stamp, "error": None}.items():
        table.set_state(name, value)
