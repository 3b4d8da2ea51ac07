"""The `json_schema` constraint: a JSON Schema that all of a call's arguments must satisfy."""

from collections.abc import Iterator, Mapping
from typing import Any

import jsonschema_rs

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.redaction import shorten
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.policy.fields import Unmet, fold
from daemon_runtime.policy.value_tests import Listed

# JSON Schema skips these keywords for a value of another type, so "[1, 2, 3]" would pass `maxItems: 2`, and many
# servers then parse it. Here each of them implies its type.
_TYPED_KEYWORDS = {
    "array": ("items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "object": ("properties", "patternProperties", "required", "minProperties", "maxProperties", "propertyNames"),
}
_CONDITIONS = ("not", "if")
_ONE_SCHEMA = (
    "items",
    "contains",
    "additionalProperties",
    "unevaluatedItems",
    "unevaluatedProperties",
    "propertyNames",
)
_SAME_VALUE = ("then", "else", *_CONDITIONS)
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_KEYWORDS = frozenset(
    [
        *(keyword for keywords in _TYPED_KEYWORDS.values() for keyword in keywords),
        *_ONE_SCHEMA, *_SAME_VALUE, *_SCHEMA_LISTS, *_SCHEMA_MAPS,
        "type", "enum", "const", "dependentRequired", "$ref", "$comment", "title", "description", "examples",
    ]
)  # fmt: skip
_BOUNDS = (
    "maximum",
    "minimum",
    "exclusiveMaximum",
    "exclusiveMinimum",
    "maxItems",
    "minItems",
    "maxLength",
    "minLength",
)


class ArgumentSchema:
    def __init__(self, raw: object) -> None:
        if not isinstance(raw, dict) or not raw:
            raise InputError('`json_schema` must be a schema, as in {"properties": {"passengers": {"maxItems": 5}}}')
        self._spellings: dict[str, set[str]] = {}
        try:
            strict = self._strict({key: value for key, value in raw.items() if key != "$schema"}, implies=True)
            self._validator = jsonschema_rs.validator_for(
                strict,
                validate_formats=True,
                ignore_unknown_formats=False,
                pattern_options=jsonschema_rs.RegexOptions(),  # the engine that takes linear time
                mask="it",
                offline=True,
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            detail = shorten(str(error).partition("\n")[0], 200)
            raise InputError(f"`json_schema` is not valid ({detail}); write it as draft 2020-12 has it") from None
        self.names = list(dict.fromkeys(_own_names(raw)))
        """The arguments that it speaks of."""

    def _strict(self, schema: Any, *, implies: bool) -> Any:
        """A copy with its implied types. A keyword that the validator would ignore is refused."""
        if not isinstance(schema, dict):
            return schema
        strict = dict(schema)
        for key, value in schema.items():
            if key not in _KEYWORDS:
                raise InputError(f"`json_schema` has no keyword `{key}`{suggestion(key, _KEYWORDS)}; correct it")
            if key in _ONE_SCHEMA or key in _SAME_VALUE:
                strict[key] = self._strict(value, implies=implies and key not in _CONDITIONS)
            elif key in (*_SCHEMA_LISTS, "prefixItems") and isinstance(value, list):
                strict[key] = [self._strict(it, implies=implies) for it in value]
            elif key in _SCHEMA_MAPS and isinstance(value, dict):
                strict[key] = {name: self._strict(it, implies=implies) for name, it in value.items()}
        for name in _listed_names(schema):
            self._spellings.setdefault(fold(name), set()).add(name)
        implied = [name for name, keywords in _TYPED_KEYWORDS.items() if not schema.keys().isdisjoint(keywords)]
        return {"type": implied, **strict} if implies and implied else strict

    def require(self, arguments: dict[str, Any]) -> None:
        self._refuse_twins(arguments)
        for error in self._validator.iter_errors(arguments):
            where = "".join(f"[{it}]" if isinstance(it, int) else f".{it}" for it in error.instance_path).lstrip(".")
            subject = f"`{shorten(where, 80)}`" if where else "the call"
            raise Unmet(f"{subject} does not fit the grant's `json_schema`: {shorten(error.message, 200)}")

    def excludes(self, arguments: dict[str, Any]) -> bool:
        try:
            self._refuse_twins(arguments)
        except Unmet:
            return False
        return any(map(_is_clear, self._validator.iter_errors(arguments)))

    def _refuse_twins(self, arguments: dict[str, Any]) -> None:
        pending: list[Any] = [arguments]
        while pending:
            holder = pending.pop()
            for key in holder if isinstance(holder, dict) else ():
                if key not in (spellings := self._spellings.get(fold(key), {key})):
                    raise Unmet(f"send `{min(spellings)}` once, in exactly that spelling")
            pending += (
                it for it in (holder.values() if isinstance(holder, dict) else holder) if isinstance(it, dict | list)
            )


def _is_clear(error: jsonschema_rs.ValidationError) -> bool:
    """Whether a well-formed value is to blame. One element of a list says nothing of the others."""
    keyword, kind = error.schema_path[-1] if error.schema_path else None, error.kind
    if any(isinstance(step, int) for step in error.instance_path):
        return False
    if isinstance(kind, jsonschema_rs.ValidationErrorKind.Constant):
        return Listed([kind.expected_value]).clearly_lacks(error.instance)
    if isinstance(kind, jsonschema_rs.ValidationErrorKind.Enum):
        return Listed(list(kind.options)).clearly_lacks(error.instance)
    return keyword in _BOUNDS or keyword == "required"


def _listed_names(schema: Mapping[str, Any]) -> Iterator[str]:
    for key in ("properties", "required"):
        if isinstance(names := schema.get(key), dict | list):
            yield from (name for name in names if isinstance(name, str))


def _own_names(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        yield from _listed_names(schema)
        for inner in (*map(schema.get, _SAME_VALUE), *(it for key in _SCHEMA_LISTS for it in schema.get(key, ()))):
            yield from _own_names(inner)
