"""The one place where commands and the API write policy, so that no change lacks its history."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from daemon_runtime.admin.history.author import current_author
from daemon_runtime.admin.history.changes import HISTORY, Fields, Revision, is_same, key_of, plain_fields, to_stored
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.base.progress import report_progress, tracked
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.capability import NEOTOMA_OPS
from daemon_runtime.store.protocol import GRANT, Change, Entity, EntityStore
from daemon_runtime.store.schemas import register_schemas
from daemon_runtime.store.sql_store import SqlStore
from daemon_runtime.sync.refresh import refresh

LONGEST_REASON = 1000
# Up to so many entities are fetched one by one; more, by listing their type.
_FEW = 20

_held: ContextVar[EntityStore | None] = ContextVar("held", default=None)


@contextmanager
def changing(store: EntityStore, *, alone: bool = False) -> Iterator[None]:
    """Around reading the store and writing what follows from it. What was written binds this host once it is left.

    In a SQL store it is one transaction, which no other writer's overlaps. Any other store keeps writers apart only
    if they ask to be `alone`, which takes time, and which a stop must never wait for.
    """
    if _held.get() is store:
        yield
        return
    token = _held.set(store)
    try:
        if isinstance(store, SqlStore):
            with store.exclusive():
                yield
        elif alone:
            from daemon_runtime.admin.history.turns import taking_turns

            with taking_turns(store):
                yield
        else:
            yield
    finally:
        _held.reset(token)
    refresh(store)


def commit_policy(
    store: EntityStore, changes: Sequence[Change], action: str, reason: str = "", *,
    removed: Sequence[Entity] = (), urgent: bool = False,
) -> list[Entity]:  # fmt: skip
    """Writes `changes`, deletes `removed`, and stores who did so. Returns an entity for each of `changes`.

    A store without transactions gets the history first, unless the change is an `urgent` stop.
    """
    if len(reason := reason.strip()) > LONGEST_REASON:
        raise InputError(f"the reason has over {LONGEST_REASON} characters; shorten it")
    author = current_author(store.location.home, store.location.environ)
    with changing(store):
        revisions = _revisions(store, changes, removed)
        history = [Change(HISTORY, it) for it in to_stored(revisions, format_time(time.time()), action, reason, author)]
        first = [] if urgent and not isinstance(store, SqlStore) else history
        register_schemas(store, *{change.entity_type for change in (*first, *changes)} or {HISTORY})
        report_progress("Writing to the store")
        written = store.write([*first, *changes])[len(first) :] if first or changes else []
        if isinstance(store, SqlStore):
            store.remove([entity.entity_id for entity in removed])
        else:
            for entity in removed:
                store.delete(entity.entity_id)
        if history and not first:
            _write_afterwards(store, history)
    return written


def _write_afterwards(store: EntityStore, history: list[Change]) -> None:
    refresh(store)
    try:
        register_schemas(store, HISTORY)
        store.write(history)
    except StoreError as error:
        raise StoreError(f"the change holds, but the history will show it without its author: {error}") from error


def fields_after(store: EntityStore, entity_type: str, stored: Mapping[str, Any], change: Mapping[str, Any]) -> Fields:
    """As `plain_fields`, for what this store will hold after a change."""
    after = plain_fields(entity_type, {**stored, **change})
    if entity_type == GRANT and stored and store.location.is_neotoma and isinstance(after["capabilities"], list):
        # There, a list that says nothing of Neotoma leaves the agent's rights in Neotoma as they are.
        held = plain_fields(GRANT, stored)["capabilities"]
        if isinstance(held, list) and not _neotoma_entries(after["capabilities"]):
            after["capabilities"] = [*_neotoma_entries(held), *after["capabilities"]]
    return after


def _neotoma_entries(entries: list[Any]) -> list[Any]:
    return [it for it in entries if isinstance(it, Mapping) and it.get("op") in NEOTOMA_OPS]


def _revisions(store: EntityStore, changes: Sequence[Change], removed: Sequence[Entity]) -> list[Revision]:
    listed = {change.entity_type for change in changes if len(changes) > _FEW or not change.entity_id}
    held = [entity for entity_type in listed for entity in store.entities(entity_type)]
    by_id = {entity.entity_id: entity for entity in held}
    by_key = {key_of(entity.entity_type, entity.snapshot): entity for entity in held}
    revisions = []
    for change in tracked(changes, "Noting the history"):
        kind, entity_id = change.entity_type, change.entity_id
        entity = (
            (by_id.get(entity_id) or store.get(entity_id)) if entity_id else by_key.get(key_of(kind, change.fields))
        )
        before = plain_fields(kind, entity.snapshot) if entity else None
        after = fields_after(store, kind, entity.snapshot if entity else {}, change.fields)
        if not is_same(before, after):
            revisions.append(Revision(kind, before, after))
    return [*revisions, *(Revision(it.entity_type, plain_fields(it.entity_type, it.snapshot), None) for it in removed)]
