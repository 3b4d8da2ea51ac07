"""Brings the home's copy of a remote store's policy up to date."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress

from daemon_runtime.base.errors import StoreError
from daemon_runtime.home import REFRESH_LOCK
from daemon_runtime.identity.verification import absorb
from daemon_runtime.store.entity_table import EntityTable, flag_fields, holder_of, is_raised_flag
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import ENFORCED_FLAG, GRANT, POLICY_TYPES, Change, Entity, EntityStore

# The id of a mark that this host made and the store does not hold yet.
_UNSENT = "unsent:"


def refresh(store: EntityStore) -> None:
    """On failure the old copy stays, and keeps the error for `doctor` and for denials."""
    follow_up(store, PolicyRefresher(store).update())


def commit(store: EntityStore, changes: Sequence[Change]) -> list[Entity]:
    """Writes policy so that it binds this host's next call."""
    written = store.write(changes)
    refresh(store)
    return written


def follow_up(store: EntityStore, unmarked: Sequence[str]) -> None:
    """What comes after an update of the copy, and may be too slow to keep the next one waiting."""
    if unmarked:
        # An agent's host may have no right to write policy. Its own copy is marked either way.
        with suppress(StoreError):
            store.write([Change(ENFORCED_FLAG, flag_fields(holder)) for holder in unmarked])
    with closing(EntityTable(store.location)) as table:
        absorb(store.location.home, table)


def note_failure(location: StoreLocation, error: Exception) -> None:
    """Lets gates stop waiting for the refresh, and say why they deny."""
    with closing(EntityTable(location)) as table, table.database.transaction():
        table.set_state("attempted_at", time.time())
        table.set_state("error", str(error))


class PolicyRefresher:
    """One that is kept remembers what it wrote, and so need not read a large copy again to see what has changed."""

    def __init__(self, store: EntityStore) -> None:
        self._store = store
        self._held: dict[str, Entity] = {}
        self._written: object = None

    def update(self) -> list[str]:
        """Returns the enforced agents whose marks the store lacks."""
        store, location = self._store, self._store.location
        if not location.is_remote:
            return []
        with closing(EntityTable(location)) as table, location.home.locked(REFRESH_LOCK):
            started, fetched = time.time(), None
            try:
                stamp = store.policy_stamp()
                if stamp is None or stamp != table.state().get("stamp"):
                    fetched = {entity.entity_id: entity for kind in POLICY_TYPES for entity in store.entities(kind)}
            except StoreError as error:
                note_failure(location, error)
                raise
            with table.database.transaction():
                # Forgotten until the transaction has held. Another writer changes `refreshed_at`.
                is_current, self._written = self._written == table.state().get("refreshed_at", ""), None
                if fetched is not None and not is_current:
                    self._held = {entity.entity_id: entity for kind in POLICY_TYPES for entity in table.of_type(kind)}
                unmarked = [] if fetched is None else self._replace(table, fetched)
                state = {"refreshed_at": started, "attempted_at": time.time(), "stamp": stamp, "error": None}
                for name, value in state.items():
                    table.set_state(name, value)
            self._written = started if is_current or fetched is not None else None
        return unmarked

    def _replace(self, table: EntityTable, fetched: dict[str, Entity]) -> list[str]:
        changed = [entity for entity_id, entity in fetched.items() if self._held.get(entity_id) != entity]
        gone = [entity for entity_id, entity in self._held.items() if entity_id not in fetched]
        for entity in changed:
            table.put(entity)
        marked = (
            {holder_of(ENFORCED_FLAG, it.snapshot) for it in fetched.values() if it.entity_type == ENFORCED_FLAG}
            if gone
            else set()
        )
        unmarked = set()
        for entity in gone:
            # A mark that the store lost is kept, and sent again: only an explicit `false` lifts one.
            if is_raised_flag(entity) and (holder := holder_of(ENFORCED_FLAG, entity.snapshot)) not in marked:
                unmarked.add(holder)
                fetched[entity.entity_id] = entity
            else:
                table.remove(entity.entity_id)
        touched = (holder_of(it.entity_type, it.snapshot) for it in changed if it.entity_type in (GRANT, ENFORCED_FLAG))
        for holder in table.lacking_flags(touched):
            fetched[_UNSENT + holder] = Entity(_UNSENT + holder, ENFORCED_FLAG, flag_fields(holder))
            table.put(fetched[_UNSENT + holder])
            unmarked.add(holder)
        self._held = fetched
        return sorted(unmarked)
