"""What one argument's values have been, run by run, and whether they have settled into a list or a cap. Pure.

Repeats within a run say little of the next run, which has another task. So evidence is counted in runs, except for
payees, tables and amounts: a term on those is worth a denial now and then.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import ROUND_CEILING, Context, Decimal
from itertools import islice
from typing import Any

from msgspec import Struct, field

from daemon_runtime.base.spelling import snake_case
from daemon_runtime.base.timestamps import parse_time
from daemon_runtime.policy.constraints import ALIASES
from daemon_runtime.policy.fields import Number, as_number

Run = int
Value = str | bool
# The values that are allowed, or the cap.
LearnedTerm = list[Value] | Number

ENOUGH_CALLS = 5
ENOUGH_RUNS = 20
# No rule below tells more runs than this apart, so no more are kept.
_MOST_RUNS = 32
_CALLS_PER_PAYEE = 3
_RUNS_PER_VALUE = 5
_RUNS_AT_CAP = 3
_MOST_VALUES = 10
_SMALLEST_COUNT_CAP = 10
_LARGEST_CAP = 10**15
_NAME_LIKE = re.compile(r"\S{1,200}")
_DATE_LIKE = re.compile(r"\d{4}[-/.]\d\d?(?!\d)|\d\d?[-/.]\d\d?[-/.]\d{4}|(?<!\d)20\d\d[01]\d[0-3]\d(?!\d)")
_PAYEES_AND_TABLES = frozenset(["beneficiary", "iban", "payee", "payees", "recipient", "recipients", "table", "tables"])
_AMOUNTS = frozenset(
    ["amount", "budget", "cents", "cost", "credits", "eur", "fee", "msat", "price", "qty", "quantity", "refund", "sats",
     "shares", "sum", "usd", "wei"]
)  # fmt: skip
# Numbers that name or place something keep growing, so a cap on them is sure to break.
_NOT_AMOUNTS = frozenset(
    ["after", "at", "before", "cursor", "date", "end", "id", "index", "issue", "line", "nonce", "number", "offset",
     "page", "pr", "revision", "seq", "since", "start", "time", "timestamp", "ts", "until", "version", "year"]
)  # fmt: skip


def note_runs(known: set[Run], runs: Iterable[Run]) -> None:
    if len(known) < _MOST_RUNS:
        known.update(islice(set(runs) - known, _MOST_RUNS))


class ArgumentUsage(Struct):
    """How much one tool was called."""

    calls: int = 0
    by_run: Counter[Run] = field(default_factory=Counter)
    """The calls of its first runs."""
    first: str = "~"
    last: str = ""

    def add(self, runs: Sequence[Run], times: Sequence[str]) -> None:
        self.calls += len(runs)
        self.first, self.last = min(self.first, times[0]), max(self.last, times[-1])
        if len(self.by_run) < _MOST_RUNS:
            self.by_run.update(dict(islice(Counter(runs).items(), _MOST_RUNS)))

    def without(self, run: Run | None) -> tuple[int, int]:
        """The calls and the runs that are left."""
        own = self.by_run.get(run, 0) if run is not None else 0
        return self.calls - own, len(self.by_run) - bool(own)


class Argument:
    def __init__(self, name: str, usage: ArgumentUsage, schema: Mapping[str, Any]) -> None:
        """`schema` is the tool's `inputSchema`, as far as it is known. Earlier calls in `usage` lacked the argument."""
        words = set(snake_case(name).split("_"))
        self.hidden = 0
        self._usage = usage
        self._is_payee_or_table = name in (*ALIASES["tables"], *ALIASES["to_allowlist"]) or bool(
            words & _PAYEES_AND_TABLES
        )
        self._is_amount = bool(words & _AMOUNTS) or name in ("total", "value")
        self._may_be_capped = words.isdisjoint(_NOT_AMOUNTS)
        self._declared = _declared(name, schema)
        self._unlisted, self._uncapped = set(usage.by_run), set(usage.by_run)
        """The runs that a list, or a cap, would deny whatever it said."""
        self._values: dict[Value, set[Run]] = {}
        self._first_seen: dict[Value, str] = {}
        self._largest: dict[Run, Number] = {}
        """Of the few runs that went highest."""

    def rule_out(self, runs: Sequence[Run]) -> None:
        """For calls that lacked the argument, or whose records hide it."""
        note_runs(self._unlisted, runs)
        note_runs(self._uncapped, runs)

    def add(self, values: list[Any], runs: Sequence[Run], times: Sequence[str]) -> None:
        types = set(map(type, values))
        # With two runs against it, leaving one out changes nothing.
        if self._may_be_capped and len(self._uncapped) < 2:
            self._add_numbers(values, runs, types)
        if len(self._unlisted) < 2 and len(self._values) <= 2 * _MOST_VALUES:
            self._add_names(values, runs, times, types)

    def _add_numbers(self, values: list[Any], runs: Sequence[Run], types: set[type]) -> None:
        pairs: Iterable[tuple[Any, Run]] = zip(values, runs, strict=True)
        if not (types <= {int, Decimal} and min(values) >= 0):
            every = list(pairs)
            pairs = [it for it in every if _is_quantity(it[0])]
            note_runs(self._uncapped, (run for value, run in every if not _is_quantity(value)))
        elif len(self._largest) > _RUNS_AT_CAP and max(values) <= min(self._largest.values()):
            return
        highest: dict[Run, Number] = {}
        for value, run in sorted([*pairs, *((it, run) for run, it in self._largest.items())], reverse=True):
            highest.setdefault(run, value)
            if len(highest) > _RUNS_AT_CAP:
                break
        self._largest = highest

    def _add_names(self, values: list[Any], runs: Sequence[Run], times: Sequence[str], types: set[type]) -> None:
        if types.isdisjoint((str, bool, list)):
            note_runs(self._unlisted, runs)
            return
        if not types <= {str, bool}:
            rows = zip(values, runs, times, strict=True)
            flat = [(it, run, at) for value, run, at in rows for it in (type(value) is list and value) or [value]]
            note_runs(self._unlisted, (run for it, run, _ in flat if type(it) not in (str, bool)))
            if not (flat := [row for row in flat if type(row[0]) in (str, bool)]):
                return
            values, runs, times = map(list, zip(*flat, strict=True))
        distinct = set(values)
        for value in islice(distinct, 2 * _MOST_VALUES + 1):
            at = times[values.index(value)]
            self._first_seen[value] = min(self._first_seen.get(value, at), at)
            self._values.setdefault(value, set())
        if len(self._values) <= 2 * _MOST_VALUES and any(len(self._values[it]) < _MOST_RUNS for it in distinct):
            for value, run in set(zip(values, runs, strict=True)):
                if len(known := self._values[value]) < _MOST_RUNS:
                    known.add(run)

    def term(self, without: Run | None = None) -> LearnedTerm | None:
        """What the calls support, or would have supported without that run's."""
        if self._uncapped <= {without} and (cap := self._cap(without)) is not None:
            return cap
        return self._list(without) if self._unlisted <= {without} else None

    def _cap(self, without: Run | None) -> Number | None:
        highest = [it for run, it in self._largest.items() if run != without][:_RUNS_AT_CAP]
        if not highest or not 0 < highest[0] < _LARGEST_CAP:
            return None
        calls, runs = self._usage.without(without)
        cap = _rounded_up(highest[0])
        has_settled = _rounded_up(highest[-1]) == cap
        if self._is_amount and calls >= ENOUGH_CALLS:
            return cap if has_settled else _rounded_up(2 * highest[0])
        if self._is_amount and runs > 1:
            return _rounded_up(5 * highest[0])
        if has_settled and runs >= ENOUGH_RUNS:
            return max(cap, _SMALLEST_COUNT_CAP)
        most = as_number(self._declared.get("maximum"))
        return most if most is not None and most >= highest[0] and self._declared.get("minimum") in (0, 1) else None

    def _list(self, without: Run | None) -> list[Value] | None:
        if len(self._values) > 2 * _MOST_VALUES:
            return None
        counts = {value: count for value, runs in self._values.items() if (count := len(runs - {without}))}
        if not counts:
            return None
        if len(counts) <= _MOST_VALUES and all(map(_is_listable, counts)) and self._has_settled(counts, without):
            return None if counts.keys() == {True, False} else sorted(counts, key=str)
        choices = self._declared.get("enum")
        is_closed = isinstance(choices, list) and all(isinstance(it, str) for it in choices)
        return sorted(choices) if choices and is_closed and counts.keys() <= {*choices} else None

    def _has_settled(self, counts: Mapping[Value, int], without: Run | None) -> bool:
        calls, runs = self._usage.without(without)
        if self._is_payee_or_table:
            return calls >= max(ENOUGH_CALLS, _CALLS_PER_PAYEE * len(counts))
        if runs < ENOUGH_RUNS or min(counts.values()) < _RUNS_PER_VALUE:
            return False
        # A value that first came up lately, such as this week's branch, will have a successor.
        newest = max(self._first_seen[it] for it in counts)
        is_steady = 2 * parse_time(newest) <= parse_time(self._usage.first) + parse_time(self._usage.last)
        return is_steady and not any(_DATE_LIKE.search(str(it)) for it in counts)

    def surprises(self) -> set[Run]:
        """The runs that the term learned from all the others would deny. Only one that stands out can be."""
        groups = (self._unlisted, self._uncapped, *self._values.values(), set(islice(self._largest, 1)))
        return {run for runs in groups if len(runs) == 1 for run in runs if self._breaks(run, self.term(run))}

    def _breaks(self, run: Run, term: LearnedTerm | None) -> bool:
        if isinstance(term, list):
            return run in self._unlisted or any(run in runs and it not in term for it, runs in self._values.items())
        return term is not None and (run in self._uncapped or self._largest.get(run, 0) > term)


def _declared(name: str, schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """What the schema says of an argument that no call can leave without a value."""
    properties, required = schema.get("properties"), schema.get("required")
    own = properties.get(name) if isinstance(properties, dict) else None
    return own if isinstance(own, dict) and isinstance(required, list) and name in required else {}


def _is_quantity(value: Any) -> bool:
    return type(value) in (int, Decimal) and value >= 0


def _is_listable(value: Value) -> bool:
    """Prose repeats by chance, and names by design."""
    return isinstance(value, bool) or bool(_NAME_LIKE.fullmatch(value))


def _rounded_up(number: Number) -> Number:
    """To one significant digit: 4,200 gives 5,000."""
    rounded = Context(prec=1, rounding=ROUND_CEILING).create_decimal(max(number, Decimal("1e-30")))
    return int(rounded) if rounded >= 1 else rounded
