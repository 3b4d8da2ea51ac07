"""Compares two entries' constraints and rules.

Each has two sides, as in value_tests.py: the calls that satisfy it, and the larger set that it applies to.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from daemon_runtime.base.exact_json import canonical
from daemon_runtime.base.redaction import shorten
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.comparison.differences import Difference, may_widen, widens
from daemon_runtime.policy.constraints import ALIASES, JSON_SCHEMA, Constraints
from daemon_runtime.policy.fields import as_number
from daemon_runtime.policy.value_tests import OneOf

if TYPE_CHECKING:
    from daemon_runtime.policy.shell.rules import Rule

_PLAIN_RULE = re.compile(r"([\w./-]+(?: [\w./-]+)*)(:\*| \*)?")


class Condition(Struct, frozen=True):
    key: str
    kind: str
    value: Any
    """For a maximum, the lowest and the highest number. For a list, a set of JSON texts. For a pattern, its JSON."""
    optional: frozenset[str] = frozenset()
    inherited: bool = False


def conditions_of(
    constraints: Constraints, stated: Mapping[str, Any], heirs: Sequence[Capability] = ()
) -> list[Condition]:
    """`stated` is what the constraints were parsed from. With `heirs`, what is left of them for those entries."""
    if any(heir.drops_constraints for heir in heirs):
        return []
    optional = constraints.optional.union(*(heir.constraints.optional for heir in heirs))
    found = []
    for check in constraints.checks:
        if any(check.key in heir.constraints.keys for heir in heirs):
            continue
        value: Any = stated[check.key]
        if check.kind == "max":
            low = 0 if check.key in ALIASES else min(0, as_number(stated.get(f"min{check.key[3:]}")) or 0)
            value = low, as_number(value)
        elif check.kind == "min":
            value = as_number(value)
        elif check.kind in ("allowed", "paths"):
            value = frozenset(map(canonical, check.test.listed if isinstance(check.test, OneOf) else value))
        else:
            value = canonical(value)
        roots = tuple(field.root for field in check.all_fields)
        own = frozenset(name for name in optional if check.kind == JSON_SCHEMA or name.startswith(roots))
        found.append(Condition(check.key, check.kind, value, own, bool(heirs)))
    return found


def own_conditions(capability: Capability, heirs: Sequence[Capability] = ()) -> list[Condition]:
    return conditions_of(capability.constraints, capability.entry.get("param_constraints") or {}, heirs)


def loosened(before: Sequence[Condition], after: Sequence[Condition]) -> Iterator[Difference]:
    """Nothing if whatever satisfies `after` satisfies `before`."""
    by_key = {it.key: it for it in after}
    for old in before:
        if (new := by_key.get(old.key)) is None:
            # A maximum has a floor of its own.
            cap = by_key.get(f"max{old.key[3:]}") if old.kind == "min" else None
            if cap and cap.key not in ALIASES and cap.value[0] >= old.value and not (cap.optional or cap.inherited):
                continue
            yield widens(f"`{old.key}` is gone") if old.kind else may_widen("a cap of an entry beside it may be gone")
        elif difference := _looser_value(old, new):
            yield difference
        elif added := new.optional - old.optional:
            yield widens(f"`{min(added)}` becomes optional")
        elif new.inherited and not old.inherited:
            yield may_widen(f"`{old.key}` is now inherited, and so is skipped for a tool that lacks the argument")


def _looser_value(old: Condition, new: Condition) -> Difference | None:
    if old.kind == "max":
        if new.value[1] > old.value[1]:
            return widens(f"`{old.key}` rises from {old.value[1]} to {new.value[1]}")
        return widens(f"`{old.key}` now admits down to {new.value[0]}") if new.value[0] < old.value[0] else None
    if old.kind == "min":
        return widens(f"`{old.key}` falls from {old.value} to {new.value}") if new.value < old.value else None
    if old.kind in ("allowed", "paths"):
        if not (added := sorted(new.value - old.value)):
            return None
        is_inside = old.kind == "paths" and all(it.startswith(tuple(x[:-1] for x in old.value)) for it in added)
        return (may_widen if is_inside else widens)(f"`{old.key}` gains {shorten(b', '.join(added).decode(), 200)}")
    return may_widen(f"`{old.key}` changes") if old.value != new.value else None


class Scope(Struct, frozen=True):
    """The calls that a deny, a consent, a limit or a mark applies to: all that do not clearly fall outside."""

    conditions: tuple[Condition, ...] = ()
    rules: frozenset[str] | None = None

    @classmethod
    def of(cls, capability: Capability) -> "Scope":
        return cls(tuple(own_conditions(capability)), frozenset(capability.rules.texts) if capability.rules else None)

    def parts(self) -> list["Scope"]:
        """One for each rule, since different entries may take over different rules."""
        return [self] if self.rules is None else [Scope(self.conditions, frozenset([it])) for it in sorted(self.rules)]

    def holds(self, other: "Scope") -> bool:
        if self.rules is not None and (other.rules is None or not other.rules <= self.rules):
            return False
        return all(any(_applies_to_all_of(own, it) for it in other.conditions) for own in self.conditions)

    def __str__(self) -> str:
        return f" for {', '.join(f'`{it}`' for it in sorted(self.rules))}" if self.rules else ""


def _applies_to_all_of(wide: Condition, narrow: Condition) -> bool:
    if wide.key != narrow.key:
        return False
    if wide.kind == "max":
        return bool(wide.value[1] >= narrow.value[1])
    if wide.kind == "min":
        # No negative number is clearly below a positive minimum.
        return bool(wide.value <= narrow.value and (wide.value > 0) == (narrow.value > 0))
    if wide.kind in ("allowed", "paths"):
        # Only a value of a listed type is ever clearly unlisted.
        return bool(wide.value >= narrow.value and _types(wide.value) == _types(narrow.value))
    return bool(wide.value == narrow.value)


def _types(listed: frozenset[bytes]) -> set[str]:
    return {"text" if it.startswith(b'"') else "boolean" if it.isalpha() else "number" for it in listed}


def rule_permits_all_of(wide: "Rule", narrow: "Rule") -> bool:
    if wide.text == narrow.text:
        return True
    outer, inner = _PLAIN_RULE.fullmatch(wide.text), _PLAIN_RULE.fullmatch(narrow.text)
    if not (outer and inner and outer[2] and wide.program == narrow.program == outer[1].split()[0]):
        return False
    return f"{inner[1]} ".startswith(f"{outer[1]} ")
