"""What `doctor` says of a Neotoma store, and the repair of the grants that it finds."""

from collections.abc import Iterator

from daemon_runtime.base.findings import Finding
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.store.neotoma import events, grant_shape
from daemon_runtime.store.neotoma.client import Client, NeotomaError, new_key
from daemon_runtime.store.neotoma.replies import Done
from daemon_runtime.store.neotoma.schema_registry import active_schema, names_in
from daemon_runtime.store.protocol import GRANT, POLICY_TYPES, Change, Entity, EntityStore
from daemon_runtime.store.schemas import our_schemas


def _repair(entity: Entity) -> Change | None:
    grant = AgentGrant.from_entity(entity)
    if grant.problem or not grant_shape.foreign_ops(entity.snapshot):
        return None
    return Change(GRANT, {"capabilities": [capability.entry for capability in grant.capabilities]}, entity.entity_id)


def repairs(store: EntityStore) -> list[tuple[AgentGrant, Change]]:
    """For each grant that Neotoma drops for its ops, the write that moves them aside. It changes no permission."""
    return [(AgentGrant.from_entity(entity), change) for entity in store.entities(GRANT) if (change := _repair(entity))]


def diagnose(client: Client, grants: list[Entity]) -> Iterator[Finding]:
    yield _write_access(client)
    for entity in grants:
        yield from _grant_findings(entity)
    for entity_type in POLICY_TYPES:
        yield from _merge_findings(client, entity_type)
    subscriptions = events.subscriptions(client)
    if len(subscriptions) >= events.MOST_SUBSCRIPTIONS and not any(map(events.covers_policy, subscriptions)):
        detail = "Neotoma takes no more subscriptions, so changes arrive only by polling; unsubscribe one"
        yield Finding("store", "warn", detail)


def _merge_findings(client: Client, entity_type: str) -> Iterator[Finding]:
    active = active_schema(client, entity_type)
    for name, policy in (active.reducer_config.get("merge_policies") or {} if active else {}).items():
        strategy = policy.get("strategy", "last_write")
        if name in our_schemas()[entity_type].fields and strategy != "last_write":
            field, remedy = f"`{name}` of {entity_type}", "set its merge policy to last_write"
            if strategy == "merge_array":
                yield Finding("schema", "fail", f"Neotoma keeps every value that {field} ever had; {remedy}")
            else:
                yield Finding("schema", "warn", f"gates may see {field} change after the other fields; {remedy}")


def _write_access(client: Client) -> Finding:
    """A dry run meets the same checks as a write, and stores no entity."""
    types = list(our_schemas())
    entities = [{"entity_type": kind, names_in(our_schemas()[kind].identity[0])[0]: "doctor"} for kind in types]
    try:
        client.post("/store", {"idempotency_key": new_key(), "entities": entities, "commit": False}, Done, attempts=1)
    except NeotomaError as error:
        if error.status == 429:
            return Finding("writes", "warn", f"could not be tried: {error}")
        if error.code != "ERR_STORE_POLICY_DENIED":
            return Finding("writes", "fail", f"grants cannot be revoked, nor records shipped: {error}")
        refused = ", ".join(kind for at, kind in enumerate(types) if at in error.refused) or "our types"
        return Finding("writes", "fail", f"Neotoma's instance_policy forbids writing {refused}; allow them there")
    return Finding("writes", "ok", "Neotoma takes each of our types")


def _grant_findings(entity: Entity) -> Iterator[Finding]:
    fields = entity.snapshot
    name = f"{AgentGrant.from_entity(entity).holder} ({entity.entity_id})"
    has_own_ops = bool(grant_shape.neotoma_entries(fields))
    if _repair(entity):
        harm = "its Neotoma ops do not work" if has_own_ops else "Neotoma can neither list nor revoke it"
        op = grant_shape.foreign_ops(fields)[0]
        detail = f"the grant of {name} has `{op}` in `capabilities`, so {harm}; run `grantgate schema repair`"
        yield Finding("grants", "fail" if has_own_ops else "warn", detail)
    elif has_own_ops and not grant_shape.is_well_formed(fields):
        detail = f"Neotoma ignores the grant of {name}; apply it with a label, and `entity_types` on each Neotoma op"
        yield Finding("grants", "warn", detail)
