"""Our entity types, as the files in schemas/ define them, and how they are registered with a store."""

import re
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from daemon_runtime.base.errors import StoreError
from daemon_runtime.store.protocol import EntityStore, Schema

_FOLDER = Path(__file__).parent.parent / "schemas"


@cache
def our_schemas() -> dict[str, Schema]:
    files = [msgspec.json.decode(path.read_bytes()) for path in sorted(_FOLDER.glob("*.json"))]
    return {
        file["entity_type"]: Schema(
            file["entity_type"],
            file["schema_version"],
            file["schema_definition"]["fields"],
            file["schema_definition"]["canonical_name_fields"],
        )
        for file in files
    }


def name_digest(*parts: str) -> str:
    """An identity made of text whose case matters, in a form that survives stores that ignore case."""
    return sha256(msgspec.json.encode(parts)).hexdigest()[:32]


def entity_id_for(schema: Schema, fields: Mapping[str, Any]) -> str:
    """The id that the schema's identity rule gives to these fields."""
    for rule in schema.identity:
        values = [fields.get(name) for name in ([rule] if isinstance(rule, str) else rule["composite"])]
        if all(values):
            return "ent_" + sha256(msgspec.json.encode([schema.entity_type, rule, values])).hexdigest()[:24]
    raise StoreError(f"this {schema.entity_type} has no identity; give it one of {schema.identity}")


def merged(current: Schema | None, wanted: Schema) -> Schema:
    """`current` with what it lacks of `wanted`, under the next minor version if that is anything."""
    if current is None:
        return wanted
    fields = {**wanted.fields, **current.fields}
    # Our rules come first, or another might merge our entities. The store's own still name what ours do not.
    identity = [*wanted.identity, *(rule for rule in current.identity if rule not in wanted.identity)]
    if fields.keys() == current.fields.keys() and identity == current.identity:
        return current
    major, minor = [*re.findall(r"\d+", current.version), "1", "0"][:2]
    return Schema(current.entity_type, f"{major}.{int(minor) + 1}.0", fields, identity)


class SchemaGap(msgspec.Struct, frozen=True):
    """What a store lacks of one of our types."""

    entity_type: str
    registered: bool
    missing_fields: list[str]
    lacks_identity: bool

    def __str__(self) -> str:
        if not self.registered:
            return "not registered"
        lacks = [*(["its identity rule"] if self.lacks_identity else []), *self.missing_fields]
        return f"lacks {', '.join(lacks)}"


def check_schemas(store: EntityStore, *entity_types: str) -> list[SchemaGap]:
    """The gaps in the named types, or in all of ours."""
    gaps = []
    for entity_type in entity_types or our_schemas():
        wanted, current = our_schemas()[entity_type], store.schema(entity_type)
        missing = [name for name in wanted.fields if current is None or name not in current.fields]
        lacks_identity = current is None or merged(current, wanted).identity != current.identity
        if missing or lacks_identity:
            gaps.append(SchemaGap(entity_type, current is not None, missing, lacks_identity))
    return gaps


def register_schemas(store: EntityStore, *entity_types: str) -> list[SchemaGap]:
    """Closes the gaps and returns them. It only adds, so it is safe to repeat."""
    gaps = check_schemas(store, *entity_types)
    for gap in gaps:
        store.extend_schema(our_schemas()[gap.entity_type])
    return gaps
