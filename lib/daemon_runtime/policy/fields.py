"""Finds the values that a constraint or a limit speaks of, such as `amount` or `items[*].amount`."""

import re
from collections.abc import Mapping, Set
from decimal import Decimal
from typing import Any

from daemon_runtime.base.errors import InputError

Number = int | Decimal
Properties = frozenset[str] | None

_EVERY = None
_STEP = r"(?:^|\.)([^.\[\]]+)|\[(\*|\d{1,9})\]"


class Unmet(Exception):
    """The arguments do not satisfy a rule. The message tells the model how to mend the call."""


def as_number(value: object) -> Number | None:
    """A finite JSON number, exactly as written; None for anything else, booleans included."""
    if type(value) is int:
        return value
    if type(value) is float:
        value = Decimal(repr(value))
    return value if type(value) is Decimal and value.is_finite() else None


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def fold(key: str) -> str:
    return key.casefold().replace("_", "").replace("-", "")


def refuse_twins(holder: dict[str, Any], spellings: Mapping[str, str]) -> None:
    """Go's JSON readers ignore case, so they would take `Amount` in place of the `amount` that we checked.

    `spellings` holds each checked name under its case-folded form.
    """
    for key in holder:
        if (name := spellings.get(key.casefold(), key)) != key:
            raise Unmet(f"send `{name}` once, in exactly that spelling")


class Field:
    def __init__(self, name: str, *, literal: bool = False) -> None:
        """With `literal`, the name is one argument's, whatever dots or brackets it holds."""
        self.name = name
        self.steps: list[str | int | None] = [name] if literal else []
        """Names and indexes; None is `[*]`."""
        self._prefixes = [name] if literal else []
        """The name as far as each step."""
        if not literal:
            self._parse()
        self.root = str(self.steps[0])

    def __repr__(self) -> str:
        return f"Field({self.name!r})"

    def _parse(self) -> None:
        name, position = self.name, 0
        for step in re.finditer(_STEP, name):
            if step.start() != position:
                break
            self.steps.append(step[1] or (_EVERY if step[2] == "*" else int(step[2])))
            position = step.end()
            self._prefixes.append(name[:position])
        if position != len(name) or not name or name[0] in ".[" or name != name.strip():
            raise InputError(f"`{name}` is not a field; write it as amount, payee.iban or items[*].amount")

    def find(self, arguments: dict[str, Any], properties: Properties) -> list[Any] | None:
        """Every value of the field, or None if it is missing anywhere. Only declared arguments count."""
        # A server may have an argument whose own name holds a dot.
        if self.name in arguments and (properties is None or self.name in properties):
            if len(self.steps) == 1:
                return [arguments[self.name]]
            if self.root not in arguments:
                return None if properties is None else [arguments[self.name]]
            return [arguments[self.name], *(self._descend(arguments) or [None])]
        if len(self.steps) == 1 or (properties is not None and self.root not in properties):
            return None
        return self._descend(arguments)

    def is_among(self, names: Set[str]) -> bool:
        """Whether the field, or something that holds it, is named."""
        return not names.isdisjoint(self._prefixes)

    def find_optional(self, arguments: dict[str, Any], optional: Set[str]) -> list[Any] | None:
        """The values that are given, declared or not. None if something is missing that is not `optional`."""
        last = max(at for at, prefix in enumerate(self._prefixes) if prefix in optional)
        values = self._descend(arguments, last)
        if values is None or len(self.steps) == 1 or self.name not in arguments:
            return values
        return [arguments[self.name], *values]

    def _descend(self, arguments: dict[str, Any], last_optional: int = -1) -> list[Any] | None:
        values: list[Any] = [arguments]
        for at, step in enumerate(self.steps):
            may_lack = at <= last_optional
            found: list[Any] = []
            for value in values:
                if isinstance(step, str) and isinstance(value, dict):
                    # Were it absent under this spelling alone, nothing would be checked.
                    if may_lack and any(key != step and fold(key) == fold(step) for key in value):
                        raise Unmet(f"send `{step}` once, in exactly that spelling")
                    refuse_twins(value, {step.casefold(): step})
                    inner = [value[step]] if step in value else []
                elif not isinstance(step, str) and isinstance(value, list):
                    inner = value if step is _EVERY else value[step : step + 1]
                else:
                    return None
                if not inner and not may_lack:
                    return None
                found += [it for it in inner if not is_empty(it)] if may_lack else inner
            values = found
        return values

    def may_occur(self, arguments: dict[str, Any]) -> bool:
        """Whether any server could read the field from these arguments: declared or not, in any spelling."""
        if any(fold(key) == fold(self.name) for key in arguments):
            return True
        values: list[Any] = [arguments]
        for step in self.steps:
            found: list[Any] = []
            for value in values:
                if isinstance(step, str) and isinstance(value, dict):
                    found += [item for key, item in value.items() if fold(key) == fold(step)]
                elif not isinstance(step, str) and isinstance(value, list):
                    found += value if step is _EVERY else value[step : step + 1]
                elif isinstance(value, str | dict | list):
                    # Not the shape that the rule expects. Servers do parse JSON out of strings.
                    return True
            values = found
        return bool(values)
