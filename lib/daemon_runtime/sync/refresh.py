"""Brings the home's copy of a remote store's policy up to date."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from daemon_runtime.base.errors import StoreError
from daemon_runtime.home import REFRESH_LOCK
from daemon_runtime.identity.verification import check_statements
from daemon_runtime.store.entity_table import EntityTable, flag_fields, holder_of, is_raised_flag, lacking_flags
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import ENFORCED_FLAG, GRANT, POLICY_TYPES, ROLE, Change, Entity, EntityStore

# Starts the id of an enforced-once flag that this host made and the store does not hold yet.
_UNSENT = "unsent:"
# Roles that keep changing must not hold up a revocation.
_MOST_REREADS = 3


def refresh(store: EntityStore) -> None:
    """On failure the old copy stays, and keeps the error for `doctor` and for denials."""
    follow_up(store, PolicyRefresher(store).update())


def follow_up(store: EntityStore, unsent_flags: Sequence[str]) -> None:
    """What comes after an update of the copy, and may be too slow to keep the next one waiting."""
    if unsent_flags:
        # An agent's host may have no right to write policy. Its own copy holds the flags either way.
        with suppress(StoreError):
            store.write([Change(ENFORCED_FLAG, flag_fields(holder)) for holder in unsent_flags])
    with closing(EntityTable(store.location)) as table:
        check_statements(store.location.home, table)


def note_failure(location: StoreLocation, error: Exception) -> None:
    """Lets gates stop waiting for the refresh, and say why they deny."""
    with closing(EntityTable(location)) as table, table.transaction():
        table.set_state(attempted_at=time.time(), error=str(error))


class PolicyRefresher:
    """Makes the copy equal to the store's policy. Keep one, and it need not read a large copy at each refresh."""

    def __init__(self, store: EntityStore) -> None:
        self._store = store
        # What the copy held when its `refreshed_at` was `_cached_at`. Any other writer changes that time.
        self._cache: dict[str, Entity] = {}
        self._cached_at: float | None = None

    def update(self) -> list[str]:
        """Returns the agents whose enforced-once flags the store lacks."""
        location = self._store.location
        if not location.is_remote:
            return []
        with closing(EntityTable(location)) as table, location.home.locked(REFRESH_LOCK):
            started = time.time()
            try:
                stamp = self._store.policy_stamp()
                is_unchanged = stamp is not None and stamp == table.state().get("stamp")
                fetched = None if is_unchanged else _fetch_policy(self._store, table)
            except StoreError as error:
                note_failure(location, error)
                raise

            unsent_flags: list[str] = []
            with table.transaction():
                cache_is_valid = self._cached_at is not None and self._cached_at == table.state().get("refreshed_at")
                self._cached_at = None  # In case the transaction fails.
                if fetched is not None:
                    held = self._cache if cache_is_valid else _policy_by_id(table.of_type)
                    self._cache, unsent_flags = _replace_policy(table, held, fetched)
                    cache_is_valid = True
                table.set_state(refreshed_at=started, attempted_at=time.time(), stamp=stamp, error=None)
            if cache_is_valid:
                self._cached_at = started
        return unsent_flags


def _fetch_policy(store: EntityStore, table: EntityTable) -> dict[str, Entity]:
    """Types are read one by one, and old grants with new roles can be looser than either policy.

    So roles are read after grants, and both are read again for as long as the roles are seen to change.
    """
    fetched = {kind: store.entities(kind) for kind in sorted(POLICY_TYPES, key=lambda kind: kind == ROLE)}
    roles = table.of_type(ROLE)
    for _ in range(_MOST_REREADS):
        if {it.entity_id: it for it in roles} == {it.entity_id: it for it in fetched[ROLE]}:
            break
        roles = fetched[ROLE]
        fetched |= {kind: store.entities(kind) for kind in (GRANT, ROLE)}
    return _policy_by_id(fetched.__getitem__)


def _policy_by_id(entities_of_type: Callable[[str], list[Entity]]) -> dict[str, Entity]:
    return {entity.entity_id: entity for kind in POLICY_TYPES for entity in entities_of_type(kind)}


def _replace_policy(
    table: EntityTable, held: dict[str, Entity], fetched: dict[str, Entity]
) -> tuple[dict[str, Entity], list[str]]:
    """Writes what differs. Returns what the copy now holds, and the agents whose flags only the copy has."""
    # Only an explicit `false` lifts an enforced-once flag, so one that the store has lost is kept, and sent again.
    flags = {}
    flagged = {holder_of(ENFORCED_FLAG, it.snapshot) for it in fetched.values() if it.entity_type == ENFORCED_FLAG}
    for entity_id in held.keys() - fetched.keys():
        entity = held[entity_id]
        if is_raised_flag(entity) and holder_of(ENFORCED_FLAG, entity.snapshot) not in flagged:
            flags[entity_id] = entity
        else:
            table.remove(entity_id)

    changed = [entity for entity_id, entity in fetched.items() if held.get(entity_id) != entity]
    for entity in changed:
        table.put(entity)

    # Another program may have written an enforcing grant without its flag.
    for holder in lacking_flags(changed, table.of_type, table.grants_and_flags):
        flag = Entity(_UNSENT + holder, ENFORCED_FLAG, flag_fields(holder))
        table.put(flag)
        flags[flag.entity_id] = flag
    return fetched | flags, sorted({holder_of(ENFORCED_FLAG, flag.snapshot) for flag in flags.values()})
