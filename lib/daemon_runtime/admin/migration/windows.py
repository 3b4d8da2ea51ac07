"""Limits over recorded time. The ledger counts what is spent now, on disk; a replay must neither spend nor wait."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from math import inf

from daemon_runtime.policy.limits import Charge, Limit

# Calls this close, as a share of the window, leave it together with the last of them. That bounds memory.
_GRAIN = 1 / 10_000
_MOST_WINDOWS = 50_000


class _Window:
    __slots__ = ("seconds", "spent", "used")

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds or inf
        self.spent: deque[tuple[float, int]] = deque()
        self.used = 0

    def move_to(self, now: float) -> None:
        while self.spent and self.spent[0][0] <= now - self.seconds:
            self.used -= self.spent.popleft()[1]

    def spend(self, units: int, now: float) -> None:
        self.used += units
        if self.seconds < inf:
            grain = self.seconds * _GRAIN
            if self.spent and self.spent[-1][0] // grain == now // grain:
                units += self.spent.pop()[1]
            self.spent.append((now, units))


class Windows:
    def __init__(self) -> None:
        self._windows: OrderedDict[object, _Window] = OrderedDict()

    def spend(self, agent: str | None, run_id: object, charges: Sequence[Charge], now: float) -> Limit | None:
        """All of the charges or none. Returns the limit that would be passed."""
        due = {}
        for charge in charges:
            limit = charge.limit
            key = agent, limit.op, limit.measure, limit.window or ("run", run_id)
            if window := self._windows.get(key):
                self._windows.move_to_end(key)
                window.move_to(now)
            else:
                window = self._windows[key] = _Window(limit.window)
                if len(self._windows) > _MOST_WINDOWS:
                    self._windows.popitem(last=False)
            if window.used + charge.units > limit.most:
                return limit
            due[window] = charge.units
        for window, units in due.items():
            window.spend(units, now)
        return None
