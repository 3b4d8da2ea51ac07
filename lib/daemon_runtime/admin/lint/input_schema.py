"""Finds a field such as `items[*].amount` in a JSON Schema. Where the schema is silent, anything may be there."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from daemon_runtime.policy.fields import Field, as_number

InputSchema = Mapping[str, Any]
SchemaStep = str | int | None

_COMBINERS = ("anyOf", "oneOf", "allOf")


def type_of(value: object) -> str:
    """JSON Schema's name, with `number` for integers too."""
    names: dict[type, str] = {str: "string", bool: "boolean", list: "array", dict: "object"}
    return "number" if as_number(value) is not None else names.get(type(value), "null")


def _object(value: object) -> InputSchema:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _choices(schema: InputSchema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else _list(schema.get("enum")) or None


def _types(schema: InputSchema) -> set[str] | None:
    """None where the schema allows any."""
    if declared := schema.get("type"):
        return {"number" if name == "integer" else str(name) for name in _list(declared) or [declared]}
    if choices := _choices(schema):
        return set(map(type_of, choices))
    return {"object"} if "properties" in schema else {"array"} if "items" in schema else None


class SchemaPlace(Struct, frozen=True):
    """The schemas that a value may follow, with references and combinations opened. None of them: no such value."""

    root: InputSchema
    schemas: Sequence[InputSchema]

    @classmethod
    def of(cls, root: InputSchema, schemas: Sequence[object]) -> "SchemaPlace":
        found, waiting, seen = [], list(schemas), set()
        while waiting:
            schema = waiting.pop()
            if schema is False or id(schema) in seen:
                continue
            seen.add(id(schema))
            fields = _object(schema)
            parts = [part for combiner in _COMBINERS for part in _list(fields.get(combiner))]
            waiting += [*parts, *([_referenced(root, fields["$ref"])] if "$ref" in fields else [])]
            if _types(fields) or not (parts or "$ref" in fields):
                found.append(fields)
        return cls(root, found)

    def _inner(self, schema: InputSchema, step: SchemaStep) -> Iterator[object]:
        types = _types(schema)
        if types is None:
            yield True
        elif isinstance(step, str) and "object" in types:
            properties = schema.get("properties")
            if step in _object(properties):
                yield _object(properties)[step]
            elif schema.get("patternProperties"):
                yield True
            else:
                # A server that lists its arguments seldom says that there are no others.
                is_open = properties is None and not schema.keys() & {"$ref", *_COMBINERS}
                yield schema.get("additionalProperties", is_open)
        elif not isinstance(step, str) and "array" in types:
            listed = _list(schema.get("prefixItems")) or _list(schema.get("items"))
            rest = [] if isinstance(schema.get("items"), list) else [schema.get("items", not listed)]
            yield from [*listed, *rest] if step is None else listed[step : step + 1] or rest

    def step(self, step: SchemaStep) -> "SchemaPlace":
        return SchemaPlace.of(self.root, [inner for schema in self.schemas for inner in self._inner(schema, step)])

    def elements(self) -> "SchemaPlace":
        """The value itself, or each element where it is a list: what `allowed_`, `pattern_` and `paths_` test."""
        single = [schema for schema in self.schemas if _types(schema) != {"array"}]
        return SchemaPlace(self.root, [*single, *self.step(None).schemas])

    @property
    def types(self) -> set[str] | None:
        each = [_types(schema) for schema in self.schemas]
        return None if None in each else {name for types in each for name in types or ()}

    @property
    def choices(self) -> list[Any] | None:
        """The only values that it can have, if the schema lists them."""
        each = [_choices(schema) for schema in self.schemas if _types(schema) != {"null"}]
        return None if not each or None in each else [value for choices in each for value in choices or ()]

    @property
    def names(self) -> list[str]:
        return [name for schema in self.schemas for name in _object(schema.get("properties"))]


def _referenced(root: InputSchema, reference: object) -> object:
    """Only within the schema: nothing is fetched."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return True
    target: object = root
    for name in reference.split("/")[1:]:
        name = name.replace("~1", "/").replace("~0", "~")
        by_name = {str(index): item for index, item in enumerate(_list(target))} or _object(target)
        target = by_name.get(name, True)
    return target


class Missing(Struct, frozen=True):
    step: SchemaStep
    names: list[str]
    """What there is in its place."""


def find(input_schema: object, field: Field) -> SchemaPlace | Missing:
    root = _object(input_schema)
    declared = _object(root.get("properties"))
    # As the gate reads it: beside listed arguments, no others count, and an argument's own name may hold a dot.
    if declared and field.name not in declared and field.root not in declared:
        return Missing(field.root, list(declared))
    place = SchemaPlace.of(root, [root])
    for step in [field.name] if field.name in declared else field.steps:
        inner = place.step(step)
        if not inner.schemas:
            return Missing(step, place.names)
        place = inner
    return place
