"""Spending over recorded time, in memory: a replay must neither spend nor wait."""

from collections import deque
from functools import partial
from math import inf

from daemon_runtime.budget.accounts import Spender, first_passed, postings, used
from daemon_runtime.policy.limits import Bill, Limit

# Calls this close, as a share of the window, leave it together with the last of them. That bounds memory.
_GRAIN = 1 / 10_000
_MOST_ACCOUNTS = 50_000


class _Window:
    def __init__(self, seconds: float) -> None:
        self.seconds, self.used = seconds, 0
        self.rows: deque[tuple[float, int]] = deque()

    def spend(self, units: int, now: float) -> None:
        self.used += units
        grain = self.seconds * _GRAIN
        if self.rows and self.rows[-1][0] // grain == now // grain:
            units += self.rows.pop()[1]
        self.rows.append((now, units))


class Rehearsal:
    def __init__(self) -> None:
        self._windows: dict[str, dict[float, _Window]] = {}

    def reserve(self, spender: Spender, bill: Bill, now: float) -> Limit | None:
        """All of the charges or none. Returns the limit that would be passed; past one that asks, the call is made."""
        spent = partial(self._spent, now)
        # Only accounts that have been read are kept, and another tier will need to know what fell outside it.
        for limit in bill.others:
            used(spender, limit, spent)
        if (passed := first_passed(bill, partial(used, spender, spent=spent))) and not passed.limit.asks:
            return passed.limit
        for account, units in postings(spender, bill).items():
            for window in self._windows.get(account, {}).values():
                window.spend(units, now)
        return passed.limit if passed else None

    def _spent(self, now: float, account: str, limit: Limit) -> int:
        # Put back last, so that the account which was used longest ago is the one to go.
        windows = self._windows[account] = self._windows.pop(account, {})
        if len(self._windows) > _MOST_ACCOUNTS:
            del self._windows[next(iter(self._windows))]
        seconds = limit.window or inf
        window = windows.get(seconds) or windows.setdefault(seconds, _Window(seconds))
        while window.rows and window.rows[0][0] <= now - seconds:
            window.used -= window.rows.popleft()[1]
        return window.used
