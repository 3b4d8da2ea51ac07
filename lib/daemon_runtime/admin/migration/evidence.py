"""What an agent's calls of one tool had in common, and the terms that this supports. Pure.

A constraint denies a call that lacks its argument, so only an argument that every call showed can get one.
"""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any

from daemon_runtime.admin.migration.commands import COMMAND, rule_for, visible_commands
from daemon_runtime.admin.migration.history import hides
from daemon_runtime.admin.migration.tool_lists import GrantEntry
from daemon_runtime.base.spelling import snake_case
from daemon_runtime.policy.builtins import COMMAND_TOOLS
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.constraints import ALIASES
from daemon_runtime.policy.fields import Number
from daemon_runtime.policy.shell.commands import Command
from daemon_runtime.policy.shell.parser import parse_command_line
from daemon_runtime.policy.shell.rules import Rule

# Fewer calls than this suggest no terms.
ENOUGH_CALLS = 5
# A list is suggested once its values have each come up this often, on average.
_REPEATS = 3
_MOST_VALUES = 10
_MOST_RULES = 200
_MOST_ARGUMENTS = 64
_LARGEST_CAP = 10**15
_PLAIN_NAME = re.compile(r"[\w-]{1,64}")
_NAME_LIKE = re.compile(r"\S{1,200}")
# Numbers that name or place something keep growing, so a cap on them is sure to break.
_NOT_AMOUNTS = frozenset(
    ["after", "at", "before", "cursor", "date", "end", "id", "index", "issue", "line", "nonce", "number", "offset",
     "page", "pr", "revision", "seq", "since", "start", "time", "timestamp", "ts", "until", "version", "year"]
)  # fmt: skip

Summary = tuple[dict[str, Any], bool]


class _Argument:
    __slots__ = ("calls", "hidden", "largest", "values")

    def __init__(self) -> None:
        self.calls = self.hidden = 0
        self.largest: Number | None = 0
        """None once a value was not a number from 0 up."""
        self.values: set[str | bool] | None = set()
        """None once there were too many, or one could not be listed."""

    def add(self, values: list[Any]) -> None:
        self.calls += len(values)
        types = set(map(type, values))
        if self.largest is not None:
            is_amount = types <= {int, Decimal} and min(values) >= 0
            self.largest = max(self.largest, max(values)) if is_amount else None
        if self.values is not None:
            if list in types:
                values = [item for value in values for item in (value if value and type(value) is list else [value])]
                types = set(map(type, values))
            known = self.values.union(values) if types <= {str, bool} else None
            self.values = known if known and len(known) <= _MOST_VALUES else None


class Evidence:
    def __init__(self, call: Call, held_rules: Sequence[Rule] = ()) -> None:
        self.call = call
        self.calls = self.failed = self.incomplete = self.ungranted = 0
        self._arguments: dict[str, _Argument] = {}
        self._is_shell = call.kind == "builtin" and call.name in COMMAND_TOOLS
        self._held_rules = held_rules
        self._rules: set[str] = set()
        self._without_rule = 0

    def add(self, summaries: list[Summary], *, failed: bool = False, ungranted: bool = False) -> None:
        """With `ungranted`, the calls ran only because the agent was in shadow."""
        self.calls += len(summaries)
        self.failed += failed * len(summaries)
        self.ungranted += ungranted * len(summaries)
        partial = [arguments for arguments, complete in summaries if not complete]
        self.incomplete += len(partial)
        if self._is_shell:
            self._add_commands(summaries)
            return
        every = [arguments for arguments, _ in summaries]
        for name in set().union(*every):
            if name not in self._arguments and len(self._arguments) < _MOST_ARGUMENTS:
                self._arguments[name] = _Argument()
            if argument := self._arguments.get(name):
                argument.add([arguments[name] for arguments in every if name in arguments])
                argument.hidden += sum(hides(arguments.get(name)) for arguments in partial)

    def _add_commands(self, summaries: list[Summary]) -> None:
        lines = Counter((str(arguments.get(COMMAND, "")), complete) for arguments, complete in summaries)
        for (text, complete), calls in lines.items():
            is_whole = complete or not hides(text)
            line = parse_command_line(text) if is_whole else None
            commands = (() if line.unknown else line.commands) if line else visible_commands(text)
            rules = {self._rule_for(it, is_whole) for it in commands if not it.is_free}
            is_full = len(self._rules) >= _MOST_RULES and not rules <= self._rules
            if not commands or None in rules or is_full or self.call.name == "PowerShell":
                self._without_rule += calls
            else:
                self._rules.update(filter(None, rules))

    def _rule_for(self, command: Command, is_whole: bool) -> str | None:
        held = next((rule.text for rule in self._held_rules if rule.permits(command)), None)
        return held or rule_for(command, is_whole=is_whole)

    def entry(self, *, with_terms: bool = True) -> GrantEntry:
        """The narrowest capability that the calls support."""
        if not with_terms:
            return {"op": self.call.op}
        if self._is_shell:
            return {"op": self.call.op, "rules": sorted(self._rules)}
        constraints = self._constraints() if self.calls >= ENOUGH_CALLS else {}
        return {"op": self.call.op} | ({"param_constraints": constraints} if constraints else {})

    def _constraints(self) -> dict[str, Any]:
        constraints: dict[str, Any] = {}
        declared = self.call.tool and self.call.tool.properties
        spellings = Counter(name.casefold() for name in self._arguments)
        for name, argument in sorted(self._arguments.items()):
            is_sure = argument.calls == self.calls and not argument.hidden and spellings[name.casefold()] == 1
            if not is_sure or not _PLAIN_NAME.fullmatch(name) or (declared and name not in declared):
                continue
            largest, values = argument.largest, argument.values
            if largest and largest < _LARGEST_CAP and _NOT_AMOUNTS.isdisjoint(snake_case(name).split("_")):
                key, value = self._key("max", name), _rounded_up(largest)
            elif values and self.calls >= _REPEATS * len(values) and all(map(_is_listable, values)):
                key, value = self._key("allowed", name), sorted(values, key=str)
            else:
                continue
            if key:
                constraints[key] = value
        return constraints

    def _key(self, kind: str, name: str) -> str | None:
        """A key such as `tables` checks every one of its names, so it fits only where the tool has just one."""
        for key, names in ALIASES.items():
            if name in names and key.startswith("max_") == (kind == "max"):
                if [it for it in self._arguments if it.casefold() in names] == [name] and key != f"max_{name}_sats":
                    return key
                if key == f"{kind}_{name}":
                    return None
        return f"{kind}_{name}"

    def doubts(self) -> list[str]:
        """Where the evidence is thin."""
        hidden = [f"`{name}`" for name, argument in sorted(self._arguments.items()) if argument.hidden]
        found = {
            "too few calls to suggest limits": self.calls < ENOUGH_CALLS and bool(self._arguments),
            f"the records hide {', '.join(hidden) or 'arguments'} in {self.incomplete:,} of them": self.incomplete,
            f"no rule could be made for {self._without_rule:,} of them": self._without_rule,
            f"{self.ungranted:,} ran in shadow against the grant": self.ungranted,
            "every one failed": self.failed == self.calls,
        }
        return [doubt for doubt, applies in found.items() if applies]


def _is_listable(value: str | bool) -> bool:
    """Prose repeats by chance, and names by design."""
    return isinstance(value, bool) or bool(_NAME_LIKE.fullmatch(value))


def _rounded_up(number: Number) -> Any:
    """To one significant digit: 4,200 gives 5,000."""
    rounded = Context(prec=1, rounding=ROUND_CEILING).create_decimal(max(number, Decimal("1e-30")))
    return int(rounded) if rounded >= 1 else float(rounded)
