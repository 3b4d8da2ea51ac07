"""`limits`: a sum of an argument, or a count of calls, over a sliding window or a run."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.base.timestamps import parse_duration
from daemon_runtime.policy.fields import Field, Number, Properties, Unmet, as_number, refuse_twins

# Amounts are whole multiples of 10^-30, so sums are exact and of bounded size.
PLACES = 30
_LARGEST = 10**40
LONGEST_WINDOW = 366 * 86400
_KEYS = ("sum", "max", "calls", "per")
_FORMS = 'write {"sum": "amount", "max": 100, "per": "24h"} or {"calls": 10, "per": "run"}'


def to_units(number: Number | None) -> int | None:
    """None for an amount that is negative, too large or too fine."""
    if number is None or not 0 <= number < _LARGEST:
        return None
    if isinstance(number, int) or not number:
        return int(number) * int(10**PLACES)
    _, digits, exponent = number.as_tuple()
    if int(exponent) < -PLACES:
        return None
    return int("".join(map(str, digits))) * int(10 ** (int(exponent) + PLACES))


def from_units(units: int) -> Decimal:
    whole, fraction = divmod(units, 10**PLACES)
    return Decimal(f"{whole}.{fraction:0{PLACES}d}".rstrip("0").rstrip("."))


class Limit(Struct, frozen=True):
    op: str
    field: Field | None
    """What is summed; None counts calls."""
    most: int
    """In units."""
    window: float | None
    """In seconds; None is the whole run."""
    per: str

    @property
    def measure(self) -> str:
        return f"`{self.field.name}`" if self.field else "calls"

    def __str__(self) -> str:
        return f"{from_units(self.most):f} {self.measure} per {self.per}"

    def cost(self, arguments: dict[str, Any], properties: Properties) -> int:
        if self.field is None:
            return int(10**PLACES)
        refuse_twins(arguments, {self.field.name.casefold(): self.field.name})
        values = self.field.find(arguments, properties)
        amounts = [to_units(as_number(value)) for value in ([None] if values is None else values)]
        if None in amounts:
            raise Unmet(f"send {self.measure} as a number from 0 up, with at most {PLACES} decimal places")
        return sum(filter(None, amounts))


class Charge(Struct, frozen=True):
    limit: Limit
    units: int


def parse_limits(op: str, raw: object) -> tuple[Limit, ...]:
    if not isinstance(raw, list):
        raise InputError(f"`limits` must be a list; {_FORMS} inside one")
    return tuple(_parse_limit(op, item) for item in raw)


def _parse_limit(op: str, raw: object) -> Limit:
    if not isinstance(raw, Mapping):
        raise InputError(f"a limit must be an object; {_FORMS}")
    for key in raw:
        if key not in _KEYS:
            raise InputError(f"unknown key `{key}` in a limit{suggestion(str(key), _KEYS)}; {_FORMS}")
    summed = raw.keys() == {"sum", "max", "per"} and isinstance(raw["sum"], str)
    if not summed and not (raw.keys() == {"calls", "per"}):
        raise InputError(f"a limit is incomplete or mixes two kinds; {_FORMS}")
    most = to_units(as_number(raw["max" if summed else "calls"]))
    if most is None or (not summed and most % 10**PLACES):
        raise InputError("a limit's size must be a number from 0 up, and whole for calls; write it without quotes")
    per = str(raw["per"]).strip().lower()
    window = None if per == "run" else parse_duration(raw["per"])
    if window is not None and not 0 < window <= LONGEST_WINDOW:
        raise InputError(f"a limit's window of {per} is out of range; use `run`, or a duration of up to 366d")
    return Limit(op, Field(raw["sum"]) if summed else None, most, window, per)
