"""Whether a capability's constraints and limits fit one tool's input schema."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from daemon_runtime.admin.lint.input_schema import Missing, SchemaPlace, find, type_of
from daemon_runtime.base.exact_json import encode
from daemon_runtime.base.redaction import shorten
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.fields import Field

_NEEDS = {"max": "number", "min": "number", "sum": "number", "pattern": "string", "paths": "string"}
_SHOWN_NAMES = 12


class Term(Struct, frozen=True):
    """One constraint, or one limit on a sum."""

    key: str
    kind: str
    fields: Sequence[Field]
    stand_in: Field | None = None
    listed: Sequence[Any] = ()


class Misfit(Struct, frozen=True):
    code: Literal["unknown_argument", "wrong_type", "unknown_value", "unchecked_argument"]
    message: str


def terms_of(capability: Capability) -> Iterator[Term]:
    for check in capability.constraints.checks:
        value = capability.entry["param_constraints"][check.key]
        listed = value if check.kind == "allowed" and isinstance(value, list) else ()
        yield Term(check.key, check.kind, check.fields, check.stand_in, listed)
    for limit in capability.limits:
        if limit.fields:
            yield Term(f"sum: {limit.fields[0].name}", "sum", limit.fields)


def misfit(term: Term, tool: str, input_schema: object) -> Misfit | None:
    """`tool` is only for the message."""
    found = [(field, find(input_schema, field)) for field in (*term.fields, *filter(None, [term.stand_in]))]
    present = [(field, place) for field, place in found if isinstance(place, SchemaPlace)]
    if not present:
        field, missing = found[0]
        assert isinstance(missing, Missing)
        return _missing(term, tool, field, missing)
    tested = [(field, place) for field, place in present if field is not term.stand_in] or present
    return next(filter(None, (_wrong_type(term, tool, field, place) for field, place in tested)), None)


def _missing(term: Term, tool: str, field: Field, missing: Missing) -> Misfit:
    hint = suggestion(missing.step, missing.names) if isinstance(missing.step, str) else ""
    names = shorten(", ".join(missing.names[:_SHOWN_NAMES]), 300)
    remedy = f"name one of {names}" if names else "correct or remove it"
    effect = "forbids nothing" if term.kind == "forbidden" else "denies every call"
    problem = f"{tool} has no argument `{field.name}`{hint}, so `{term.key}` {effect}"
    return Misfit("unknown_argument", f"{problem}; {remedy}")


def _wrong_type(term: Term, tool: str, field: Field, place: SchemaPlace) -> Misfit | None:
    if not place.names and place.types is None and field.root not in SchemaPlace.of(place.root, [place.root]).names:
        return Misfit(
            "unchecked_argument", f"{tool} does not list its arguments; see that it really reads `{field.name}`"
        )
    needed = {_NEEDS[term.kind]} if term.kind in _NEEDS else set(map(type_of, term.listed))
    values = place if _NEEDS.get(term.kind) == "number" else place.elements()
    if values.types is not None and (wrong := needed - values.types):
        has = " or ".join(sorted(values.types)) or "nothing"
        remedy = f"name the elements, as in `{field.name}[*]`" if "array" in values.types else "correct the grant"
        problem = f"`{field.name}` of {tool} takes {has}, and `{term.key}` needs {min(wrong)}"
        return Misfit("wrong_type", f"{problem}; {remedy}")
    choices = values.choices
    for value in term.listed if choices else ():
        if choices and value not in choices:
            hint = suggestion(str(value), map(str, choices))
            problem = f"`{field.name}` of {tool} is never {shorten(encode(value).decode(), 70)}{hint}"
            return Misfit("unknown_value", f"{problem}; correct the list in `{term.key}`")
    return None
