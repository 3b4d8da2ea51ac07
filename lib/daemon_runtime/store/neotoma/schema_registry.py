"""Neotoma's schemas. It answers 200 to changes that it ignores, so each one is read back."""

from typing import Any
from urllib.parse import quote

from daemon_runtime.base.errors import StoreError
from daemon_runtime.store.neotoma.client import Client
from daemon_runtime.store.neotoma.replies import ActiveSchema, Done
from daemon_runtime.store.protocol import Schema
from daemon_runtime.store.schemas import merged

# The next version may exist already, inactive, and then keeps its first definition.
_MOST_STEPS = 8


def active_schema(client: Client, entity_type: str) -> ActiveSchema | None:
    return client.find(f"/schemas/{quote(entity_type, safe='')}", ActiveSchema)


def as_schema(entity_type: str, active: ActiveSchema) -> Schema:
    rules = active.schema_definition.get("canonical_name_fields") or []
    # To Neotoma a list of bare names is one rule that needs them all.
    if rules and all(isinstance(rule, str) for rule in rules):
        rules = [{"composite": rules}]
    identity = [names[0] if len(names := names_in(rule)) == 1 else rule for rule in rules]
    return Schema(entity_type, active.schema_version, active.schema_definition.get("fields") or {}, identity)


def names_in(rule: Any) -> list[str]:
    return [rule] if isinstance(rule, str) else list(rule["composite"])


def extend(client: Client, wanted: Schema) -> Schema:
    """Returns the schema as it then is."""
    for _ in range(_MOST_STEPS):
        active = active_schema(client, wanted.entity_type)
        current = as_schema(wanted.entity_type, active) if active else None
        if (goal := merged(current, wanted)) is current:
            return goal
        # A user's own schema outranks the global one, so that is the one to change.
        body = {"entity_type": goal.entity_type, "user_specific": bool(active and active.scope == "user")}
        # None is `required`: an amendment holds only some fields, and Neotoma guesses types from required ones.
        present = current.fields if current else {}
        added = {name: {**spec, "required": False} for name, spec in goal.fields.items() if name not in present}
        if current and goal.identity == current.identity:
            fields = [{"field_name": name, "field_type": spec["type"]} for name, spec in added.items()]
            client.post("/update_schema_incremental", body | {"fields_to_add": fields}, Done)
        else:
            client.post("/register_schema", body | _registration(active, goal, added), Done)
    raise StoreError(f"{client.url} does not keep the schema of {wanted.entity_type}; see Neotoma's log")


def _registration(active: ActiveSchema | None, goal: Schema, added: dict[str, Any]) -> dict[str, Any]:
    """Only after a 404, or under a higher version: an older one would roll the type back."""
    definition = dict(active.schema_definition) if active else {}
    definition.pop("identity_opt_out", None)
    definition["fields"] = {**goal.fields, **added}
    rules = goal.identity
    definition["canonical_name_fields"] = rules if len(rules) == 1 else [{"composite": names_in(it)} for it in rules]
    return {
        "schema_version": goal.version,
        "schema_definition": definition,
        "reducer_config": active.reducer_config if active else {"merge_policies": {}},
        "activate": True,
    }
