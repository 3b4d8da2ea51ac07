"""When two stores hold the same thing, although each names and shapes it in its own way. Pure."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from daemon_runtime.base.errors import StoreError
from daemon_runtime.policy.grant import AgentGrant, subject_of, thumbprint_of
from daemon_runtime.store.protocol import GRANT, Entity, Record, Schema
from daemon_runtime.store.schemas import entity_id_for

Snapshot = dict[str, Any]

NO_IDENTITY = ""
# What a call's record gains after its decision.
_ENDING = ("outcome", "latency_ms", "consent", "consent_by", "consent_latency_ms")


def portable(entity: Entity) -> Snapshot:
    """A grant's identity goes where every store looks for it, without Neotoma's stand-ins."""
    fields = entity.snapshot
    if entity.entity_type != GRANT:
        return fields
    identity = {"match_sub": subject_of(fields), "aauth_sub": None, "match_thumbprint": thumbprint_of(fields)}
    return {name: value for name, value in (fields | identity).items() if value is not None}


def normalized(entity_type: str, fields: Snapshot) -> Snapshot:
    """Of portable fields. A store may fill in a grant's defaults, and split its capabilities in two."""
    if entity_type != GRANT or (grant := AgentGrant.from_entity(fields)).problem:
        return fields
    entries = [capability.entry for capability in sorted(grant.capabilities, key=lambda capability: capability.op)]
    return {"label": grant.holder, "status": "active"} | fields | {"capabilities": entries, "tool_capabilities": None}


def by_identity(
    schema: Schema, entities: Iterable[Entity], fields_of: Callable[[Entity], Snapshot]
) -> dict[str, list[tuple[Entity, Snapshot]]]:
    found = defaultdict(list)
    for entity in entities:
        key, fields = NO_IDENTITY, fields_of(entity)
        with suppress(StoreError):
            key = entity_id_for(schema, fields)
        found[key].append((entity, fields))
    return dict(found)


def renamed(value: Any, ids: Mapping[str, str]) -> Any:
    """With each string that is an old id replaced, at any depth."""
    if isinstance(value, dict):
        return {name: renamed(item, ids) for name, item in value.items()}
    if isinstance(value, list):
        return [renamed(item, ids) for item in value]
    return ids.get(value, value) if isinstance(value, str) else value


def is_later_state(record: Record, earlier: Record) -> bool:
    """Whether `earlier` is the same call, at a time before its end."""
    if "latency_ms" in earlier or ("consent" in earlier and "latency_ms" not in record):
        return False
    return all(record.get(name) == value for name, value in earlier.items() if name not in _ENDING)
