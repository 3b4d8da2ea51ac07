"""Finds the values that a constraint or a limit speaks of, such as `amount` or `items[*].amount`."""

import re
from collections.abc import Mapping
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
    def __init__(self, name: str) -> None:
        self.name = name
        self.steps: list[str | int | None] = []
        """Names and indexes; None is `[*]`."""
        position = 0
        for step in re.finditer(_STEP, name):
            if step.start() != position:
                break
            self.steps.append(step[1] or (_EVERY if step[2] == "*" else int(step[2])))
            position = step.end()
        if position != len(name) or not name or name[0] in ".[" or name != name.strip():
            raise InputError(f"`{name}` is not a field; write it as amount, payee.iban or items[*].amount")
        self.root = str(self.steps[0])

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

    def _descend(self, arguments: dict[str, Any]) -> list[Any] | None:
        values: list[Any] = [arguments]
        for step in self.steps:
            found: list[Any] = []
            for value in values:
                if isinstance(step, str) and isinstance(value, dict) and step in value:
                    refuse_twins(value, {step.casefold(): step})
                    found.append(value[step])
                elif step is _EVERY and isinstance(value, list):
                    found += value
                elif isinstance(step, int) and isinstance(value, list) and step < len(value):
                    found.append(value[step])
                else:
                    return None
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
