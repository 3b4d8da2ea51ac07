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
        if active and current and goal.identity == current.identity:
            _add_fields(client, active, goal)
        else:
            _register(client, active, goal)
    raise StoreError(f"{client.url} does not keep the schema of {wanted.entity_type}; see Neotoma's log")


def _added(active: ActiveSchema | None, goal: Schema) -> dict[str, dict[str, Any]]:
    """None is `required`: an amendment holds only some fields, and Neotoma guesses types from required ones."""
    present = active.schema_definition.get("fields") or {} if active else {}
    return {name: {**spec, "required": False} for name, spec in goal.fields.items() if name not in present}


def _add_fields(client: Client, active: ActiveSchema, goal: Schema) -> None:
    fields = [{"field_name": name, "field_type": spec["type"]} for name, spec in _added(active, goal).items()]
    body = {"entity_type": goal.entity_type, "fields_to_add": fields, **_scope(active)}
    client.post("/update_schema_incremental", body, Done)


def _register(client: Client, active: ActiveSchema | None, goal: Schema) -> None:
    """Only after a 404, or under a higher version: an older one would roll the type back."""
    definition = dict(active.schema_definition) if active else {}
    definition.pop("identity_opt_out", None)
    definition["fields"] = {**goal.fields, **_added(active, goal)}
    rules = goal.identity
    definition["canonical_name_fields"] = rules if len(rules) == 1 else [{"composite": names_in(it)} for it in rules]
    body = {
        "entity_type": goal.entity_type,
        "schema_version": goal.version,
        "schema_definition": definition,
        "reducer_config": active.reducer_config if active else {"merge_policies": {}},
        "activate": True,
        **_scope(active),
    }
    client.post("/register_schema", body, Done)


def _scope(active: ActiveSchema | None) -> dict[str, bool]:
    """A user's own schema outranks the global one, so that is the one to change."""
    return {"user_specific": True} if active and active.scope == "user" else {}
