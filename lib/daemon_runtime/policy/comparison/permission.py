"""Compares which calls of one tool the entries permit. It mirrors `Weighing._permit`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.combining import Heirs
from daemon_runtime.policy.comparison.conditions import Condition, loosened, own_conditions, rule_permits_all_of
from daemon_runtime.policy.comparison.differences import Difference, effect_of, widens
from daemon_runtime.policy.entries import Levels

if TYPE_CHECKING:
    from daemon_runtime.policy.shell.rules import Rule


class _Way(Struct, frozen=True):
    """One way to be permitted: through one entry of each level."""

    conditions: tuple[Condition, ...]
    rules: "tuple[Rule, ...] | None"


def newly_permitted(before: Levels, after: Levels) -> Iterator[Difference]:
    old_ways = list(_ways(before))
    for way in _ways(after):
        # Different old entries may have permitted different rules.
        for part in [_Way(way.conditions, (rule,)) for rule in way.rules or ()] or [way]:
            tries = [list(_beyond(old, part)) for old in old_ways]
            if all(tries):
                nearest = min(tries, key=len)
                is_sure = all(effect_of(found) == "widens" for found in tries)
                yield from (it if is_sure else it.doubted() for it in nearest)


def _beyond(old: _Way, new: _Way) -> Iterator[Difference]:
    yield from loosened(old.conditions, new.conditions)
    if old.rules is not None and new.rules is None:
        yield widens("any command may run, where only some did")
    elif old.rules is not None:
        for rule in new.rules or ():
            if not any(rule_permits_all_of(it, rule) for it in old.rules):
                found = widens(f"`{rule.text}` may now run")
                # Another rule for that program, or one for any, may have let all of it run.
                is_known = any(
                    "*" in it.text.removesuffix(":*") and it.program in (None, rule.program) for it in old.rules
                )
                yield found.doubted() if is_known else found


def _ways(levels: Levels, heirs: Heirs = ()) -> Iterator[_Way]:
    if not levels:
        yield _Way((), None)
        return
    level = [entry.capability for entry in levels[0]]
    for capability in level:
        own = own_conditions(capability, heirs)
        if not capability.has_conditions:
            if any(it.has_conditions and not it.asks for it in level):
                continue  # It permits only what that cap does.
            own += (_cap_beside(it, levels[1:], heirs) for it in level if _has_maximum(it))
        rules = capability.rules.rules if capability.rules else None
        for above in _ways(levels[1:], (*heirs, capability)):
            yield _Way((*own, *above.conditions), rules)


def _has_maximum(capability: Capability) -> bool:
    return any(check.kind == "max" for check in capability.constraints.checks)


def _cap_beside(sibling: Capability, above: Levels, heirs: Heirs) -> Condition:
    """An entry that asks still caps a bare one with its maximum. That is compared whole, with all that bears on it."""
    bearing = [sibling, *heirs, *(entry.capability for level in above for entry in level)]
    said = [(own_conditions(it), it.entry.get("param_constraints"), it.entry.get("rules"), it.asks) for it in bearing]
    return Condition(repr((len(heirs), [len(level) for level in above], said)), "", None)
