"""Writes policy. Everything is checked before the first request, and read back after the last.

An existing entity is written only in the fields that differ, so that an edit cannot revive a grant that was just
revoked. Neotoma applies a correction field by field, and a `/store` at once. So policy that changes in several
fields goes through `/store`. All else is corrected, which has no rate limit to hold up a revocation.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import msgspec

from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.policy.grant import AgentGrant, identity_of
from daemon_runtime.store.neotoma import grant_shape
from daemon_runtime.store.neotoma.client import Client, new_key
from daemon_runtime.store.neotoma.grant_shape import POLICY_STEP, STEPS, without_nulls
from daemon_runtime.store.neotoma.reading import Listings, entity_path, row_of
from daemon_runtime.store.neotoma.replies import REMOVED, Done, Row
from daemon_runtime.store.neotoma.schema_registry import names_in
from daemon_runtime.store.protocol import GRANT, Change, Schema

# A batch holds up the whole server, for about 3 ms an entity.
_BATCH = 250
# Up to so many entities are fetched one by one; more, by listing their type.
_FEW = 20
_EXACT_INTEGERS = 2**53


def _javascript_number(text: str) -> float:
    """JavaScript does not tell 1.0 from 1."""
    return int(value) if (value := float(text)).is_integer() and abs(value) <= _EXACT_INTEGERS else value


def _exact_integer(text: str) -> int:
    if abs(int(text)) > _EXACT_INTEGERS:
        raise InputError(f"Neotoma would round {text}; write a number of at most {_EXACT_INTEGERS}, or text")
    return int(text)


def _changed(held: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    def text(value: Any) -> str:
        return json.dumps(json.loads(json.dumps(value), parse_float=_javascript_number), sort_keys=True)

    return {name: wanted.get(name) for name in {**held, **wanted} if text(held.get(name)) != text(wanted.get(name))}


def _name(schema: Schema, fields: Mapping[str, Any]) -> str:
    """The canonical name, in lower case, from which Neotoma derives the id."""
    for rule in schema.identity:
        values = [" ".join(str(fields.get(name, "")).split()) for name in names_in(rule)]
        if all(values):
            return f"{schema.entity_type}:{'|'.join(values)}".lower()
    raise StoreError(f"this {schema.entity_type} has no identity; give it one of {schema.identity}")


def _steps(row: Row, wanted: Mapping[str, Any]) -> list[dict[str, Any]]:
    """As many for every entity. One that was removed comes back last."""
    changed = _changed(row.fields, wanted)
    revival = {REMOVED: changed.pop(REMOVED)} if REMOVED in changed else {}
    if row.entity_type == GRANT:
        return [*grant_shape.in_safe_order(changed, row.fields, wanted), revival]
    return [*(changed if at == POLICY_STEP else {} for at in range(STEPS)), revival]


def _amendment(entity_type: str, entity_id: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    # Neotoma ignores a batch that it has seen before. It stores no `intent`, which so can make each batch new.
    return {**fields, "entity_type": entity_type, "target_id": entity_id, "intent": new_key()}


class _EntityEdit(msgspec.Struct, eq=False):
    entity_type: str
    row: Row | None
    """None until a new entity is stored."""
    wanted: dict[str, Any]


class Writer:
    """For one call of `write`. `schemas` has each type that is written, as the store now defines it."""

    def __init__(self, client: Client, listings: Listings, schemas: Mapping[str, Schema]) -> None:
        self._client, self._listings, self._schemas = client, listings, schemas
        self._index = cache(self._read_index)
        self._by_id: dict[str, _EntityEdit] = {}
        self._is_long = False

    def write(self, changes: Sequence[Change]) -> list[Row]:
        self._is_long = len(changes) > _FEW
        planned = [self._plan(change) for change in changes]
        edits = list(dict.fromkeys(planned))
        self._create([edit for edit in edits if edit.row is None])
        rows = self._update(edits)
        return [rows[edit] for edit in planned]

    def _edit_of(self, row: Row) -> _EntityEdit:
        edit = _EntityEdit(row.entity_type, row, dict(row.fields) if row.exists else {})
        return self._by_id.setdefault(row.entity_id, edit)

    def _read_index(self, entity_type: str) -> dict[object, _EntityEdit]:
        """Each entity under its id, its name and, for a grant, its identity as we tell identities apart."""
        index: dict[object, _EntityEdit] = {}
        for row in self._listings.rows(entity_type):
            index[row.entity_id] = index[(row.canonical_name or "").lower()] = edit = self._edit_of(row)
            if entity_type == GRANT and row.exists:
                index[identity_of(row.fields)] = edit
        return index

    def _plan(self, change: Change) -> _EntityEdit:
        fields = json.loads(msgspec.json.encode(change.fields), parse_int=_exact_integer)
        declared = self._schemas[change.entity_type].fields
        if unknown := [name for name in without_nulls(fields) if name not in declared]:
            raise StoreError(f"Neotoma would drop `{unknown[0]}` of this {change.entity_type}; add it to the schema")
        edit = self._with_id(change.entity_type, change.entity_id) if change.entity_id else self._named(change, fields)
        if change.entity_type == GRANT:
            edit.wanted = grant_shape.to_stored(edit.wanted, fields)
        else:
            edit.wanted = without_nulls(edit.wanted | fields)
        return edit

    def _with_id(self, entity_type: str, entity_id: str) -> _EntityEdit:
        if self._is_long:
            edit = self._index(entity_type).get(entity_id)
        else:
            edit = self._edit_of(row) if (row := row_of(self._client, entity_id)) else None
        if edit is None or edit.entity_type != entity_type or not edit.wanted:
            raise StoreError(f"there is no {entity_type} {entity_id}; list them to find its id")
        return edit

    def _named(self, change: Change, fields: dict[str, Any]) -> _EntityEdit:
        schema, index = self._schemas[change.entity_type], self._index(change.entity_type)
        present = without_nulls(fields)
        if change.entity_type != GRANT:
            return index.setdefault(_name(schema, present), _EntityEdit(change.entity_type, None, {}))
        if not any(identity := identity_of(present)):
            raise StoreError(f"this {GRANT} has no identity; give it a `match_sub`")
        if identity not in index:
            stored = grant_shape.to_stored({}, fields)
            # Another agent's grant may have this name: in other letter case, or from before it was edited.
            if (taken := index.get(_name(schema, stored))) and taken.wanted:
                fields.setdefault("match_thumbprint", grant_shape.placeholder(present))
                stored = grant_shape.to_stored({}, fields)
            edit = index.setdefault(_name(schema, stored), _EntityEdit(GRANT, None, {}))
            if edit.wanted:
                holder = AgentGrant.from_entity(edit.wanted).holder
                raise StoreError(f"Neotoma would merge this grant into that of {holder}; give it another identity")
            index[identity] = edit
        return index[identity]

    def _store(self, entities: list[dict[str, Any]]) -> list[str]:
        batches = (entities[start : start + _BATCH] for start in range(0, len(entities), _BATCH))
        return [written.entity_id for batch in batches for written in self._client.store(batch, throttle=False)]

    def _create(self, edits: list[_EntityEdit]) -> None:
        ids = self._store([{**edit.wanted, "entity_type": edit.entity_type} for edit in edits])
        kinds = {edit.entity_type for edit in edits if len(edits) > _FEW}
        listed = {row.entity_id: row for kind in kinds for row in self._listings.rows(kind)}
        for edit, entity_id in zip(edits, ids, strict=True):
            edit.row = listed.get(entity_id) or row_of(self._client, entity_id) or self._restore(edit, entity_id)

    def _restore(self, edit: _EntityEdit, entity_id: str) -> Row:
        """Someone deleted this identity in Neotoma, and storing it again leaves it hidden."""
        self._client.post("/restore_entity", {"entity_id": entity_id, "entity_type": edit.entity_type}, Done)
        # Its old fields come back with it, but show only after the next write.
        fields = dict.fromkeys(self._schemas[edit.entity_type].fields) | edit.wanted
        self._store([_amendment(edit.entity_type, entity_id, fields)])
        return self._read_back(entity_id)

    def _update(self, edits: list[_EntityEdit]) -> dict[_EntityEdit, Row]:
        """All entities take each step together, so that a role and its grants change in one request."""
        rows = {edit: edit.row for edit in edits if edit.row}
        steps = {edit: _steps(row, edit.wanted) for edit, row in rows.items()}
        for at, step in enumerate(zip(*steps.values(), strict=True)):
            writes = [(row, fields) for row, fields in zip(rows.values(), step, strict=True) if fields]
            if at == POLICY_STEP and sum(map(len, step)) > 1:
                self._store([_amendment(row.entity_type, row.entity_id, fields) for row, fields in writes])
            else:
                for row, fields in writes:
                    correct(self._client, row.entity_id, fields)
        return {edit: self._confirm(row, steps[edit]) if any(steps[edit]) else row for edit, row in rows.items()}

    def _confirm(self, before: Row, steps: list[dict[str, Any]]) -> Row:
        def lost(row: Row, written: dict[str, Any]) -> dict[str, Any]:
            return _changed({name: row.fields.get(name) for name in written}, written)

        row = self._read_back(before.entity_id)
        # Under the merge policy `highest_priority`, only a correction replaces a correction.
        if outranked := lost(row, steps[POLICY_STEP]):
            correct(self._client, row.entity_id, outranked)
            row = self._read_back(row.entity_id)
        if names := [name for step in steps for name in lost(row, step)]:
            raise StoreError(f"{self._client.url} did not keep `{names[0]}` of {row.entity_id}; run `grantgate doctor`")
        return row

    def _read_back(self, entity_id: str) -> Row:
        if (row := row_of(self._client, entity_id)) is None:
            raise StoreError(f"{self._client.url} does not show {entity_id} after it was written; see Neotoma's log")
        return row


def correct(client: Client, entity_id: str, fields: Mapping[str, Any]) -> None:
    """Not `/correct`, which makes a stray entity of a wrong id, nor the grant routes, which refuse a broken grant."""
    changes = [{"field": name, "value": value} for name, value in fields.items()]
    # Without a new prefix, Neotoma ignores a value that the field was once corrected to, as on a second suspension.
    body = {"changes": changes, "idempotency_prefix": new_key()}
    client.post(f"{entity_path(entity_id)}/batch_correct", body, Done)
