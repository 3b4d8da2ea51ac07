"""Whether a capability's constraints and limits fit one tool's input schema."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from daemon_runtime.admin.lint.input_schema import Missing, SchemaPlace, find, type_of
from daemon_runtime.base.exact_json import encode
from daemon_runtime.base.redaction import shorten
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.constraints import Constraints
from daemon_runtime.policy.fields import Field

_NEEDS = {"max": "number", "min": "number", "sum": "number", "pattern": "string", "paths": "string"}
_SHOWN_NAMES = 12
_DENIES = "denies every call"


class Term(Struct, frozen=True):
    """One constraint, or one limit on a sum."""

    key: str
    kind: str
    fields: Sequence[Field]
    stand_in: Field | None = None
    listed: Sequence[Any] = ()
    is_optional: bool = False
    effect: str = _DENIES
    """Of a tool that lacks the argument."""


class Misfit(Struct, frozen=True):
    code: Literal["unknown_argument", "wrong_type", "unknown_value", "unchecked_argument", "optional_argument"]
    message: str


def terms_of(capability: Capability) -> Iterator[Term]:
    entry, consent = capability.entry, capability.consent
    yield from _terms_of(capability.constraints, entry.get("param_constraints") or {}, _DENIES)
    if consent and consent.unless:
        yield from _terms_of(consent.unless, entry["consent"]["unless"], "asks about every call")
    for limit in (limit for limit in capability.limits if limit.fields):
        is_optional = any(field.is_among(capability.constraints.optional) for field in limit.fields)
        yield Term(f"sum: {limit.fields[0].name}", "sum", limit.fields, is_optional=is_optional)


def _terms_of(constraints: Constraints, stated: Mapping[str, Any], effect: str) -> Iterator[Term]:
    for check in constraints.checks:
        if check.schema:
            yield from (
                Term(f"{check.key}: {it.name}", check.kind, [it], effect="checks nothing") for it in check.fields
            )
            continue
        listed = stated[check.key] if check.kind == "allowed" and isinstance(stated[check.key], list) else ()
        is_optional = any(field.is_among(constraints.optional) for field in check.fields)
        outcome = "forbids nothing" if check.kind == "forbidden" else "checks nothing" if is_optional else effect
        yield Term(check.key, check.kind, check.fields, check.stand_in, listed, is_optional, outcome)


def misfit(term: Term, tool: str, input_schema: object) -> Misfit | None:
    """`tool` is only for the message."""
    found = [(field, find(input_schema, field)) for field in (*term.fields, *filter(None, [term.stand_in]))]
    present = [(field, place) for field, place in found if isinstance(place, SchemaPlace)]
    if not present:
        field, missing = found[0]
        assert isinstance(missing, Missing)
        return _missing(term, tool, field, missing)
    tested = [(field, place) for field, place in present if field is not term.stand_in] or present
    wrong = next(filter(None, (_wrong_type(term, tool, field, place) for field, place in tested)), None)
    return wrong or _left_optional(term, tool, input_schema, [field for field, _ in tested])


def _left_optional(term: Term, tool: str, input_schema: Any, fields: Sequence[Field]) -> Misfit | None:
    """A call that the server would take without the argument is denied, unless there is a default to check."""
    declared = input_schema.get("properties") if isinstance(input_schema, dict) else None
    if term.effect != _DENIES or term.is_optional or not isinstance(declared, dict):
        return None
    required = input_schema.get("required")
    for name in (field.name if field.name in declared else field.root for field in fields):
        has_default = isinstance(declared.get(name), dict) and declared[name].get("default") is not None
        if has_default or (isinstance(required, list) and name in required):
            return None
    problem = f"`{fields[0].root}` of {tool} may be left out, and `{term.key}` denies a call without it"
    return Misfit("optional_argument", f"{problem}; if that is harmless, add `optional: [{fields[0].root}]`")


def _missing(term: Term, tool: str, field: Field, missing: Missing) -> Misfit:
    hint = suggestion(missing.step, missing.names) if isinstance(missing.step, str) else ""
    names = shorten(", ".join(missing.names[:_SHOWN_NAMES]), 300)
    remedy = f"name one of {names}" if names else "correct or remove it"
    problem = f"{tool} has no argument `{field.name}`{hint}, so `{term.key}` {term.effect}"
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
