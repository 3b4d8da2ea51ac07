"""`param_constraints`: each key becomes a check on a call's arguments.

A reason never repeats an argument's value, which may be a secret.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import EncodeError, Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.exact_json import DECODE_ERRORS, decode, encode
from daemon_runtime.base.redaction import is_sensitive, shorten
from daemon_runtime.base.spelling import near_miss, snake_case
from daemon_runtime.policy.calls import ResolvePath
from daemon_runtime.policy.fields import Field, Number, Properties, Unmet, as_number, refuse_twins

# The keys that cover several names of one argument.
ALIASES = {
    "tables": ("table", "table_name", "data_type"),
    "max_amount_sats": ("amount_sats", "amount"),
    "to_allowlist": ("to", "to_address"),
}
PREFIXES = ("max", "min", "allowed", "pattern", "forbidden", "paths")
_SYNONYMS = {
    "maximum": "max", "minimum": "min", "allow": "allowed", "permitted": "allowed", "regex": "pattern",
    "forbid": "forbidden", "deny": "forbidden", "denied": "forbidden",
}  # fmt: skip
_SHOWN_VALUES = 5
_LONGEST_PATH = 4096

# Raises Unmet for a value, given the name of the field that held it.
Test = Callable[[str, Any, ResolvePath], None]


class Constraint(Struct, frozen=True):
    key: str
    kind: str
    """One of PREFIXES."""
    fields: tuple[Field, ...]
    """Each that is present is tested, and one must be."""
    wanted: str = ""
    """What to send, as in "a number"."""
    test: Test | None = None
    stand_in: Field | None = None

    def check(self, arguments: dict[str, Any], properties: Properties, resolve: ResolvePath) -> None:
        test = self.test
        if test is None:
            if self.fields[0].may_occur(arguments):
                raise Unmet(f"`{self.fields[0].name}` is forbidden; leave it out")
            return
        present = False
        for field in self.fields:
            if (values := field.find(arguments, properties)) is not None:
                present = True
                for value in values:
                    test(field.name, value, resolve)
        if present:
            return
        if self.stand_in and (values := self.stand_in.find(arguments, properties)):
            test(self.stand_in.name, values[0], resolve)
            return
        candidates = [*self.fields, *filter(None, [self.stand_in])]
        names = [field.name for field in candidates if properties is None or field.root in properties]
        if not names:
            raise Unmet(
                f"the grant's `{self.key}` needs the argument `{self.fields[0].name}`, which this tool does not have;"
                " ask the operator to correct the grant"
            )
        raise Unmet(f"`{names[0]}` is missing; send `{names[0]}` as {self.wanted}")


class Constraints(Struct, frozen=True):
    checks: tuple[Constraint, ...] = ()
    ignored: tuple[str, ...] = ()
    """Keys that we do not know and that resemble none that we do."""
    spellings: Mapping[str, str] = {}

    def failure(self, arguments: dict[str, Any], properties: Properties, resolve: ResolvePath) -> str | None:
        try:
            refuse_twins(arguments, self.spellings)
            for constraint in self.checks:
                constraint.check(arguments, properties, resolve)
        except Unmet as unmet:
            return str(unmet)
        return None


def is_constraint_key(key: str) -> bool:
    prefix, _, field = key.partition("_")
    return key in ALIASES or (prefix in PREFIXES and bool(field))


def intended_key(key: str) -> str | None:
    """The constraint that an unknown key was probably meant to be."""
    if whole := near_miss(key, ALIASES):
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
    checks, ignored = [], []
    for key, value in raw.items():
        if is_constraint_key(key):
            if constraint := _parse(key, value, raw, recipients):
                checks.append(constraint)
        elif meant := intended_key(key):
            raise InputError(f"unknown constraint `{key}`; write `{meant}`")
        elif meant := near_miss(key, ["consent", "limits", "rules", "param_constraints"]):
            raise InputError(f"`{key}` is not a constraint; put `{meant}` beside `op`")
        else:
            ignored.append(key)
    fields = (field for check in checks if check.test for field in (*check.fields, check.stand_in) if field)
    return Constraints(tuple(checks), tuple(ignored), {field.name.casefold(): field.name for field in fields})


def _parse(key: str, value: Any, siblings: Mapping[str, Any], recipients: Sequence[str]) -> Constraint | None:
    kind, _, name = key.partition("_")
    fields = tuple(Field(name) for name in ALIASES.get(key, [name]))
    if key in ("tables", "to_allowlist"):
        listed = list(recipients) if key == "to_allowlist" and value is True else value
        stand_in = Field("name") if key == "tables" else None
        return Constraint(key, "allowed", fields, *_one_of(key, listed), stand_in=stand_in)
    if kind == "max":
        # Amounts in sats are never negative, whatever `min_` says.
        floor = 0 if key in ALIASES else min(0, as_number(siblings.get(f"min_{name}")) or 0)
        return Constraint(key, kind, fields, "a number", _within(floor, _number(key, value)))
    if kind == "min":
        return Constraint(key, kind, fields, "a number", _within(_number(key, value), None))
    if kind == "allowed":
        return Constraint(key, kind, fields, *_one_of(key, value))
    if kind == "pattern":
        return Constraint(key, kind, fields, "a string", _matching(key, value))
    if kind == "paths":
        return Constraint(key, kind, fields, "an absolute path", _inside(key, value))
    if not isinstance(value, bool):
        raise InputError(f"`{key}` must be true, which forbids the argument; to limit its values use `allowed_{name}`")
    return Constraint(key, kind, fields) if value else None


def _number(key: str, value: object) -> Number:
    if (number := as_number(value)) is None:
        raise InputError(f"`{key}` must be a number; write it without quotes, units or separators")
    return number


def _within(low: Number, high: Number | None) -> Test:
    def test(name: str, value: Any, resolve: ResolvePath) -> None:
        number = value if type(value) is int else as_number(value)
        if number is None:
            raise Unmet(f"send `{name}` as a number")
        if high is not None and number > high:
            raise Unmet(f"`{name}` exceeds the maximum of {high}; send at most {high}")
        if number < low:
            raise Unmet(f"`{name}` is below the minimum of {low}; send at least {low}")

    return test


def _elements(name: str, value: Any) -> Iterator[Any]:
    if not isinstance(value, list):
        yield value
    elif value:
        yield from value
    else:
        # Many tools read an empty list as "all of them".
        raise Unmet(f"`{name}` is an empty list; send at least one value")


def _typed(value: object) -> object:
    """A key under which `1`, `"1"` and `true` differ, and `1` and `1.0` do not. None for what cannot be listed."""
    if isinstance(value, str):
        return value
    return ("boolean", value) if isinstance(value, bool) else as_number(value)


def _one_of(key: str, listed: object) -> tuple[str, Test]:
    if not isinstance(listed, list) or any(_typed(item) is None for item in listed):
        raise InputError(f'`{key}` must be a list of strings, numbers or booleans, as in ["a", "b"]')
    allowed = frozenset(map(_typed, listed))
    shown = ", ".join(shorten(encode(item).decode(), 70) for item in listed[:_SHOWN_VALUES])
    if not listed:
        wanted = "a listed value, once the operator has listed one"
    elif is_sensitive(key):
        wanted = "a listed value"
    else:
        more = len(listed) - _SHOWN_VALUES
        wanted = f"one of {shown}" + (f" and {more} more" if more > 0 else "")

    def test(name: str, value: Any, resolve: ResolvePath) -> None:
        if type(value) is str and value in allowed:
            return
        if any(_typed(element) not in allowed for element in _elements(name, value)):
            raise Unmet(f"`{name}` is not in the grant's `{key}`; send {wanted}")

    return wanted, test


def _matching(key: str, source: object) -> Test:
    import re2  # linear in the input, unlike `re`; few grants need it

    options = re2.Options()
    options.log_errors = False
    if not isinstance(source, str):
        raise InputError(f"`{key}` must be a regular expression in a string")
    try:
        pattern = re2.compile(source, options)
    except re2.error:
        raise InputError(
            f"`{key}` is not a valid pattern; use RE2 syntax, without backreferences or lookaround"
        ) from None

    def test(name: str, value: Any, resolve: ResolvePath) -> None:
        for element in _elements(name, value):
            if not isinstance(element, str):
                raise Unmet(f"send `{name}` as a string")
            if not pattern.fullmatch(element):
                raise Unmet(f"`{name}` does not match the pattern {shorten(source, 200)}; send a value that does")

    return test


def _inside(key: str, folders: object) -> Test:
    if not isinstance(folders, list) or not all(_is_absolute(folder) for folder in folders):
        raise InputError(f'`{key}` must be a list of absolute folders, as in ["/srv/data"]')
    shown = ", ".join(folders[:_SHOWN_VALUES]) or "a listed folder"

    def test(name: str, value: Any, resolve: ResolvePath) -> None:
        roots = tuple(root.rstrip("/") + "/" for root in map(resolve, folders) if root)
        for path in _elements(name, value):
            if not _is_absolute(path):
                raise Unmet(f"send `{name}` as an absolute path, without `~`, inside {shown}")
            if not all((resolve(reading) + "/").startswith(roots) for reading in _readings(path)):
                raise Unmet(f"`{name}` leads outside the granted folders; send a path inside {shown}")

    return test


def _is_absolute(path: object) -> bool:
    return isinstance(path, str) and path.startswith("/") and "\0" not in path and len(path) <= _LONGEST_PATH


def _readings(path: str) -> set[str]:
    """The kernel takes `link/..` from the link's target. Node drops both names first, and may trim the path."""
    readings = {path}
    for spelling in (path, path.strip()):
        names: list[str] = []
        for name in spelling.split("/"):
            if name == "..":
                del names[-1:]
            elif name not in ("", "."):
                names.append(name)
        readings.add("/" + "/".join(names))
    return readings
