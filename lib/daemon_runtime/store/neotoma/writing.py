"""Writes policy. Everything is checked before the first request, and read back after the last.

Only a new entity goes through `/store`, which ignores a state that it has seen before and can revive a revoked
grant. An existing one is corrected, in just the fields that differ.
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
from daemon_runtime.store.neotoma.grant_shape import without_nulls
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
        rows = {edit: self._apply(edit) for edit in edits}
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

    def _create(self, edits: list[_EntityEdit]) -> None:
        ids: list[str] = []
        for start in range(0, len(edits), _BATCH):
            entities = [{**edit.wanted, "entity_type": edit.entity_type} for edit in edits[start : start + _BATCH]]
            ids += [written.entity_id for written in self._client.store(entities, throttle=False)]
        kinds = {edit.entity_type for edit in edits if len(edits) > _FEW}
        listed = {row.entity_id: row for kind in kinds for row in self._listings.rows(kind)}
        for edit, entity_id in zip(edits, ids, strict=True):
            edit.row = listed.get(entity_id) or row_of(self._client, entity_id) or self._restore(edit, entity_id)

    def _restore(self, edit: _EntityEdit, entity_id: str) -> Row:
        """Someone deleted this identity in Neotoma, and storing it again leaves it hidden."""
        self._client.post("/restore_entity", {"entity_id": entity_id, "entity_type": edit.entity_type}, Done)
        # Its old fields come back with it, but show only after the next write.
        correct(self._client, entity_id, dict.fromkeys(self._schemas[edit.entity_type].fields) | edit.wanted)
        return self._read_back(entity_id)

    def _apply(self, edit: _EntityEdit) -> Row:
        assert edit.row is not None
        if not (changed := _changed(edit.row.fields, edit.wanted)):
            return edit.row
        entity_id = edit.row.entity_id
        fields = {name: value for name, value in changed.items() if name != REMOVED}
        steps = grant_shape.in_safe_order(fields, edit.wanted) if edit.entity_type == GRANT else [fields]
        for step in filter(None, [*steps, {REMOVED: None} if REMOVED in changed else {}]):
            correct(self._client, entity_id, step)
        row = self._read_back(entity_id)
        if lost := [name for name in _changed(row.fields, edit.wanted) if name in changed]:
            raise StoreError(f"{self._client.url} did not keep `{lost[0]}` of {entity_id}; run `grantgate doctor`")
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
