"""`param_constraints`: each key becomes a check on a call's arguments."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from msgspec import EncodeError, Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.exact_json import DECODE_ERRORS, decode, encode
from daemon_runtime.base.spelling import near_miss, snake_case
from daemon_runtime.policy.calls import ResolvePath
from daemon_runtime.policy.fields import Field, Number, Properties, Unmet, as_number, is_empty, refuse_twins
from daemon_runtime.policy.value_tests import Inside, Matching, OneOf, ValueTest, Within

if TYPE_CHECKING:
    from daemon_runtime.policy.json_schema import ArgumentSchema

AMOUNTS = ("amount_sats", "amount")
# The keys that cover several names of one argument.
ALIASES = {
    "tables": ("table", "table_name", "data_type"),
    "max_amount_sats": AMOUNTS,
    "to_allowlist": ("to", "to_address"),
}
PREFIXES = ("max", "min", "allowed", "pattern", "forbidden", "paths")
OPTIONAL, JSON_SCHEMA = "optional", "json_schema"
WHOLE_KEYS = (*ALIASES, OPTIONAL, JSON_SCHEMA)
_SYNONYMS = {
    "maximum": "max", "minimum": "min", "allow": "allowed", "permitted": "allowed", "regex": "pattern",
    "forbid": "forbidden", "deny": "forbidden", "denied": "forbidden",
}  # fmt: skip


class Constraint(Struct, frozen=True):
    key: str
    kind: str
    """One of PREFIXES, or JSON_SCHEMA."""
    fields: tuple[Field, ...]
    """Each that is present is tested, and one must be."""
    test: ValueTest | None = None
    stand_in: Field | None = None
    schema: "ArgumentSchema | None" = None

    @property
    def all_fields(self) -> tuple[Field, ...]:
        return (*self.fields, self.stand_in) if self.stand_in else self.fields

    def check(
        self, arguments: dict[str, Any], properties: Properties, resolve: ResolvePath, optional: Set[str]
    ) -> None:
        """Raises Unmet."""
        if (test := self.test) is not None:
            for name, value in self._values(arguments, properties, optional):
                test.require(name, value, resolve)
        elif self.schema is not None:
            self.schema.require({key: it for key, it in arguments.items() if not (key in optional and is_empty(it))})
        elif self.fields[0].may_occur(arguments):
            raise Unmet(f"`{self.fields[0].name}` is forbidden; leave it out")

    def _values(
        self, arguments: dict[str, Any], properties: Properties, optional: Set[str]
    ) -> Iterator[tuple[str, Any]]:
        present = False
        for field in self.fields:
            if optional and field.is_among(optional):
                values = field.find_optional(arguments, optional)
            else:
                values = field.find(arguments, properties)
            if values is not None:
                present = True
                for value in values:
                    yield field.name, value
        if present:
            return
        if self.stand_in and (values := self.stand_in.find(arguments, properties)):
            yield self.stand_in.name, values[0]
            return
        names = [field.name for field in self.all_fields if properties is None or field.root in properties]
        if not names:
            raise Unmet(
                f"the grant's `{self.key}` needs the argument `{self.fields[0].name}`, which this tool does not have;"
                " ask the operator to correct the grant"
            )
        raise Unmet(f"`{names[0]}` is missing; send `{names[0]}` as {self.test.wanted if self.test else ''}")

    def excludes(self, arguments: dict[str, Any], properties: Properties, resolve: ResolvePath) -> bool:
        """Whether well-formed values put the call clearly outside."""
        if self.schema is not None:
            return self.schema.excludes(arguments)
        if (test := self.test) is None:
            return all(self.fields[0].find(arguments, properties) or [None])
        # One value must be declared, but a server may read the others too, and `amount` in place of `amount_sats`.
        values = [value for _, value in self._values(arguments, properties, frozenset())]
        if len(self.fields) > 1:
            values += (value for _, value in self._values(arguments, None, frozenset()))
        elif self.fields[0].name in AMOUNTS:
            values += (arguments[name] for name in AMOUNTS if name in arguments)
        return all(test.excludes(value, resolve) for value in values)


class Constraints(Struct, frozen=True):
    checks: tuple[Constraint, ...] = ()
    keys: frozenset[str] = frozenset()
    """All that are stated, also those that check nothing, such as `forbidden_force: false`."""
    optional: frozenset[str] = frozenset()
    ignored: tuple[str, ...] = ()
    """Keys that we do not know and that resemble none that we do."""
    spellings: Mapping[str, str] = {}

    def failure(self, arguments: dict[str, Any], properties: Properties, resolve: ResolvePath) -> str | None:
        """Why the arguments do not satisfy every check, if so."""
        try:
            refuse_twins(arguments, self.spellings)
            for constraint in self.checks:
                constraint.check(arguments, properties, resolve, self.optional)
        except Unmet as unmet:
            return str(unmet)
        return None

    def excludes(self, arguments: dict[str, Any], properties: Properties, resolve: ResolvePath) -> bool:
        """Whether the call clearly falls outside some check. What is missing or malformed falls outside of none."""
        for constraint in self.checks:
            with suppress(Unmet):
                refuse_twins(arguments, self.spellings)
                if constraint.excludes(arguments, properties, resolve):
                    return True
        return False

    def keeping(self, checks: Sequence[Constraint], optional: Set[str] = frozenset()) -> "Constraints":
        """With only these checks, and more optional arguments."""
        return Constraints(tuple(checks), self.keys, self.optional | optional, self.ignored, _spellings(checks))


def is_constraint_key(key: str) -> bool:
    prefix, _, field = key.partition("_")
    return key in WHOLE_KEYS or (prefix in PREFIXES and bool(field))


def intended_key(key: str) -> str | None:
    """The constraint that an unknown key was probably meant to be."""
    if whole := near_miss(key, WHOLE_KEYS) or (JSON_SCHEMA if key.lower() == "schema" else None):
        return whole
    head, _, rest = snake_case(key).partition("_")
    if prefix := _SYNONYMS.get(head) or near_miss(head, PREFIXES):
        return f"{prefix}_{rest or '<field>'}"
    field, _, tail = snake_case(key).rpartition("_")
    if near_miss(tail, ["allowlist", "whitelist"]):
        return f"allowed_{field or '<field>'}"
    return f"{tail}_{field}" if tail in PREFIXES else None


def parse_constraints(raw: object, recipients: Sequence[str] = ()) -> Constraints:
    """Raises InputError for a malformed value or a near miss of a known key."""
    if not isinstance(raw, Mapping):
        raise InputError('`param_constraints` must be an object, as in {"max_amount_sats": 1000}')
    try:
        return _parse_encoded(encode([raw, recipients]))
    except (TypeError, EncodeError, *DECODE_ERRORS):
        raise InputError("`param_constraints` must hold only what JSON can") from None


@lru_cache(maxsize=1024)
def _parse_encoded(encoded: bytes) -> Constraints:
    """Cached, because a fleet's grants repeat a few sets of constraints thousands of times."""
    raw, recipients = decode(encoded)
    optional = _optional(raw.pop(OPTIONAL, []))
    checks, ignored = [], []
    for key, value in raw.items():
        if is_constraint_key(key):
            if constraint := _parse(key, value, raw, recipients):
                checks.append(constraint)
        elif meant := intended_key(key):
            raise InputError(f"unknown constraint `{key}`; write `{meant}`")
        elif meant := near_miss(key, ["consent", "limits", "rules", "param_constraints", "expires_at", "marks"]):
            raise InputError(f"`{key}` is not a constraint; put `{meant}` beside `op`")
        else:
            ignored.append(key)
    return Constraints(tuple(checks), frozenset(raw), optional, tuple(ignored), _spellings(checks))


def _spellings(checks: Sequence[Constraint]) -> dict[str, str]:
    return {field.name.casefold(): field.name for check in checks if check.test for field in check.all_fields}


def _optional(names: object) -> frozenset[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError('`optional` must be a list of arguments, as in ["branch"]')
    return frozenset(Field(name).name for name in names)


def _parse(key: str, value: Any, siblings: Mapping[str, Any], recipients: Sequence[str]) -> Constraint | None:
    if key == JSON_SCHEMA:
        from daemon_runtime.policy.json_schema import ArgumentSchema  # slow to load, and few grants need it

        schema = ArgumentSchema(value)
        return Constraint(key, key, tuple(Field(name, literal=True) for name in schema.names), schema=schema)
    kind, _, name = key.partition("_")
    fields = tuple(Field(name) for name in ALIASES.get(key, [name]))
    if key in ("tables", "to_allowlist"):
        listed = list(recipients) if key == "to_allowlist" and value is True else value
        return Constraint(key, "allowed", fields, OneOf(key, listed), Field("name") if key == "tables" else None)
    if kind == "max":
        # Amounts in sats are never negative, whatever `min_` says.
        floor = 0 if key in ALIASES else min(0, as_number(siblings.get(f"min_{name}")) or 0)
        return Constraint(key, kind, fields, Within(floor, _number(key, value)))
    if kind == "min":
        return Constraint(key, kind, fields, Within(_number(key, value), None))
    if kind == "allowed":
        return Constraint(key, kind, fields, OneOf(key, value))
    if kind == "pattern":
        return Constraint(key, kind, fields, Matching(key, value))
    if kind == "paths":
        return Constraint(key, kind, fields, Inside(key, value))
    if not isinstance(value, bool):
        raise InputError(f"`{key}` must be true, which forbids the argument; to limit its values use `allowed_{name}`")
    return Constraint(key, kind, fields) if value else None


def _number(key: str, value: object) -> Number:
    if (number := as_number(value)) is None:
        raise InputError(f"`{key}` must be a number; write it without quotes, units or separators")
    return number
