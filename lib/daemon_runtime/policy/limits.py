"""`limits`: a sum of an argument, or a count of calls, over a sliding window or a run."""

from collections.abc import Mapping, Sequence, Set
from decimal import Decimal
from typing import Any

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.base.timestamps import parse_duration
from daemon_runtime.policy.constraints import AMOUNTS
from daemon_runtime.policy.fields import Field, Number, Properties, Unmet, as_number, refuse_twins

# Amounts are whole multiples of 10^-30, so sums are exact and of bounded size.
PLACES = 30
ONE_CALL = int(10**PLACES)
_LARGEST = 10**40
LONGEST_WINDOW = 366 * 86400
_KEYS = ("sum", "max", "calls", "per", "shared", "then")
_FORMS = 'write {"sum": "amount", "max": 100, "per": "24h"} or {"calls": 10, "per": "run"}'


def to_units(number: Number | None) -> int | None:
    """None for an amount that is negative, too large or too fine."""
    if number is None or not 0 <= number < _LARGEST:
        return None
    if isinstance(number, int) or not number:
        return int(number) * ONE_CALL
    _, digits, exponent = number.as_tuple()
    if int(exponent) < -PLACES:
        return None
    return int("".join(map(str, digits))) * int(10 ** (int(exponent) + PLACES))


def from_units(units: int) -> Decimal:
    whole, fraction = divmod(units, 10**PLACES)
    return Decimal(f"{whole}.{fraction:0{PLACES}d}".rstrip("0").rstrip("."))


class Purse(Struct, frozen=True):
    """Where an entry stands, which says whose spending its limits count."""

    role: str = ""
    """All of this role's agents, for a limit that is `shared`."""
    part: str = ""
    """Only the calls that this narrowing applies to: one run's, or one type of sub-agent's."""


OWN = Purse()
# How the `part` of a run's `--only` starts.
ONLY = "only "


class Limit(Struct, frozen=True, eq=False):
    op: str
    fields: tuple[Field, ...]
    """What is summed: the field as written, then its aliases. None of them counts calls."""
    most: int
    """In units."""
    window: float | None
    """In seconds; None is the whole run."""
    per: str
    condition: str = ""
    """Tells its entry's constraints and rules from those of the entries beside it."""
    purse: Purse = OWN
    asks: bool = False
    """Once it is used up, a person is asked, where it would otherwise deny."""
    former_ops: tuple[tuple[str, int], ...] = ()
    """The op's earlier names, each with the time until which its spending counts too."""

    @property
    def measures(self) -> list[str]:
        return [f"`{field.name}`" for field in self.fields] or ["calls"]

    def __str__(self) -> str:
        team = f" for all of the role {self.purse.role}" if self.purse.role else ""
        return f"{from_units(self.most):f} {self.measures[0]} per {self.per}{team}"

    def cost(self, arguments: dict[str, Any], properties: Properties, optional: Set[str] = frozenset()) -> int:
        """Of the alias that costs most: a server reads one of them, and we cannot know which."""
        if not self.fields:
            return ONE_CALL
        refuse_twins(arguments, {field.name.casefold(): field.name for field in self.fields})
        found = [
            field.find_optional(arguments, optional) if field.is_among(optional) else field.find(arguments, properties)
            for field in self.fields
        ]
        undeclared = (
            field.find(arguments, None) for field, values in zip(self.fields, found, strict=True) if not values
        )
        amounts = [[to_units(as_number(it)) for it in values] for values in (*found, *undeclared) if values]
        if all(values is None for values in found) or any(None in values for values in amounts):
            raise Unmet(f"send {self.measures[0]} as a number from 0 up, with at most {PLACES} decimal places")
        return max((sum(filter(None, values)) for values in amounts), default=0)


class Charge(Struct, frozen=True):
    limit: Limit
    units: int


class Bill(Struct, frozen=True):
    """What one call costs."""

    charges: tuple[Charge, ...]
    ops: tuple[str, ...] = ()
    """Every op under which a limit could count it: its own, and the wildcards above."""
    others: tuple[Limit, ...] = ()
    """The limits on those ops that do not apply to it."""

    @classmethod
    def of_all(cls, bills: Sequence["Bill"]) -> "Bill":
        charges = tuple(charge for bill in bills for charge in bill.charges)
        return cls(charges, bills[0].ops, tuple(limit for bill in bills for limit in bill.others))


def parse_limits(op: str, raw: object, condition: str = "", purse: Purse = OWN) -> tuple[Limit, ...]:
    if not isinstance(raw, list):
        raise InputError(f"`limits` must be a list; {_FORMS} inside one")
    return tuple(_parse_limit(op, item, condition, purse) for item in raw)


def _parse_limit(op: str, raw: object, condition: str, purse: Purse) -> Limit:
    if not isinstance(raw, Mapping):
        raise InputError(f"a limit must be an object; {_FORMS}")
    for key in raw:
        if key not in _KEYS:
            raise InputError(f"unknown key `{key}` in a limit{suggestion(str(key), _KEYS)}; {_FORMS}")
    keys = raw.keys() - {"shared", "then"}
    summed = keys == {"sum", "max", "per"} and isinstance(raw["sum"], str)
    if not summed and keys != {"calls", "per"}:
        raise InputError(f"a limit is incomplete or mixes two kinds; {_FORMS}")
    most = to_units(as_number(raw["max" if summed else "calls"]))
    if most is None or (not summed and most % ONE_CALL):
        raise InputError("a limit's size must be a number from 0 up, and whole for calls; write it without quotes")
    per = str(raw["per"]).strip().lower()
    try:
        window = None if per == "run" else parse_duration(raw["per"])
    except InputError as error:
        raise InputError(f"`per`: {error}") from None
    if window is not None and not 0 < window <= LONGEST_WINDOW:
        raise InputError(f"a limit's window of {per} is out of range; use `run`, or a duration of up to 366d")
    if not isinstance(shared := raw.get("shared", False), bool):
        raise InputError("`shared` must be true or false; write it without quotes")
    if shared and not (purse.role and window):
        raise InputError("`shared` is for a role's limit over a time; move the entry to a role, or remove `shared`")
    if (then := str(raw.get("then", "deny")).strip().lower()) not in ("ask", "deny"):
        raise InputError("`then` says what happens once a limit is used up; write ask or deny")
    names = dict.fromkeys([raw["sum"], *(AMOUNTS if raw["sum"] in AMOUNTS else ())]) if summed else ()
    return Limit(
        op,
        tuple(map(Field, names)),
        most,
        window,
        per,
        condition,
        purse if shared else Purse(part=purse.part),
        then == "ask",
    )
