"""What each agent has spent. Reserving is atomic across processes, and across hosts where the store shares it.

Each row holds the total of all rows before it, so the use within a window is one subtraction however many calls it
held. Totals are integers of `limits` units, kept as text because they outgrow SQL's.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial
from math import ceil

from msgspec import Struct

from daemon_runtime.base import environment
from daemon_runtime.base.timestamps import format_duration, format_time
from daemon_runtime.budget.accounts import Spender, first_passed, postings, used
from daemon_runtime.database import Database, Execute, LocalDatabase
from daemon_runtime.policy.limits import LONGEST_WINDOW, Bill, Charge, Limit, from_units
from daemon_runtime.store.backends import open_shared
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.shared_tables import SPENDING

TABLES = SPENDING
# Rows outlive their window, so that a grant applied again with a longer one still counts them.
_KEPT_SECONDS = 35 * 86400
_COPIED_ROWS = 500

# The units of a limit that are in use at a time, by homes that do not share this database.
Elsewhere = Callable[[Limit, float], int]


def _nowhere(limit: Limit, now: float) -> int:
    return 0


class Shortfall(Struct, frozen=True):
    limit: Limit
    reason: str
    """How much is left, and when there will be enough."""


class Reservation(Struct, frozen=True):
    rows: tuple[tuple[str, int], ...] = ()
    refusal: Shortfall | None = None


class Account:
    def __init__(self, execute: Execute, name: str) -> None:
        self._execute, self.name = execute, name
        rows = execute(
            "SELECT seq, spent_at, total_before, amount FROM spending WHERE account = ? ORDER BY seq DESC LIMIT 1",
            (name,),
        )
        seq, spent_at, before, amount = rows[0] if rows else (0, 0, 0, 0)
        self.last_seq, self.last_at, self.total = int(seq), float(spent_at), int(before) + int(amount)

    def spent_after(self, moment: float) -> int:
        if self.last_at <= moment:
            return 0
        sql = "SELECT total_before FROM spending WHERE account = ? AND spent_at > ? ORDER BY spent_at, seq LIMIT 1"
        return sum(self.total - int(before) for (before,) in self._execute(sql, (self.name, moment)))

    def spend(self, units: int, now: float, kept_seconds: float) -> tuple[str, int]:
        seq = self.last_seq + 1
        # Never earlier than the row before, so a clock set back frees nothing.
        row = (self.name, seq, max(now, self.last_at), str(self.total), str(units))
        self._execute("INSERT INTO spending VALUES (?, ?, ?, ?, ?)", row)
        if seq % 256 == 0:
            self._execute("DELETE FROM spending WHERE account = ? AND spent_at < ?", (self.name, now - kept_seconds))
        return self.name, seq


class _Accounts:
    """Each is read once."""

    def __init__(self, execute: Execute, spender: Spender, elsewhere: Elsewhere) -> None:
        self._spender, self._elsewhere = spender, elsewhere
        self.named = cache(partial(Account, execute))

    def used(self, limit: Limit, now: float) -> int:
        since = -1.0 if limit.window is None else now - limit.window
        here = used(self._spender, limit, lambda name, _: self.named(name).spent_after(since))
        return here + self._elsewhere(limit, now)

    def refusal(self, bill: Bill, now: float, approved: bool) -> Shortfall | None:
        charge = first_passed(bill, lambda limit: self.used(limit, now), approved=approved)
        return Shortfall(charge.limit, self._explain(charge, now)) if charge else None

    def _explain(self, charge: Charge, now: float) -> str:
        limit = charge.limit
        left = max(limit.most - self.used(limit, now), 0)
        problem = f"the limit of {limit} would be passed; {from_units(left):f} left"
        if limit.asks:
            return problem
        if charge.units > limit.most:
            return f"{problem}, and this call alone is above the limit; send less, or ask the operator to raise it"
        if limit.window is None:
            return f"{problem}, and no more in this run"

        def fits(seconds: int) -> bool:
            return self.used(limit, now + seconds) + charge.units <= limit.most

        wait = bisect_left(range(ceil(limit.window) + 1), True, key=fits)
        return f"{problem}, and enough for this call in {format_duration(wait)}, at {format_time(now + wait + 1)[:19]}Z"


class Ledger:
    def __init__(self, database: Database) -> None:
        self._database = database

    @classmethod
    def open(cls, location: StoreLocation) -> "Ledger":
        database = open_shared(location) or LocalDatabase(location.home, "budgets.db", TABLES)
        if location.is_neotoma and not environment.is_on(location.environ, environment.SINGLE_HOME):
            from daemon_runtime.budget.tallied import TalliedLedger

            return TalliedLedger(database, location)
        return cls(database)

    def reserve(self, spender: Spender, bill: Bill, now: float, *, approved: bool = False) -> Reservation:
        """All of the charges or none. An `approved` call may pass a limit that asks."""
        return self._reserve(spender, bill, now, approved)

    def _reserve(
        self, spender: Spender, bill: Bill, now: float, approved: bool, elsewhere: Elsewhere = _nowhere
    ) -> Reservation:
        with self._database.transaction(spender.lock) as execute:
            accounts = _Accounts(execute, spender, elsewhere)
            if refusal := accounts.refusal(bill, now, approved):
                return Reservation(refusal=refusal)
            limits = (*(charge.limit for charge in bill.charges), *bill.others)
            kept = max(_KEPT_SECONDS, *(limit.window or LONGEST_WINDOW for limit in limits))
            due = postings(spender, bill)
            return Reservation(tuple(accounts.named(name).spend(units, now, kept) for name, units in due.items()))

    def refusal(self, spender: Spender, bill: Bill, now: float) -> Shortfall | None:
        """Why `reserve` would refuse now, if it would."""
        is_timed = any(charge.limit.window for charge in bill.charges)
        return self._refusal(spender, bill, now, False, self._elsewhere(spender, now) if is_timed else _nowhere)

    def _refusal(
        self, spender: Spender, bill: Bill, now: float, approved: bool, elsewhere: Elsewhere = _nowhere
    ) -> Shortfall | None:
        return _Accounts(self._database.query, spender, elsewhere).refusal(bill, now, approved)

    def _elsewhere(self, spender: Spender, now: float) -> Elsewhere:
        return _nowhere

    def release(self, spender: Spender, reservation: Reservation) -> None:
        """Only for a call that is known not to have been forwarded."""
        with self._database.transaction(spender.lock) as execute:
            for account, seq in reservation.rows:
                sql = "SELECT seq, total_before, amount FROM spending WHERE account = ? AND seq >= ? ORDER BY seq"
                (_, _, released), *later = execute(sql, (account, seq))
                execute("UPDATE spending SET amount = '0' WHERE account = ? AND seq = ?", (account, seq))
                for later_seq, before, _ in later:
                    sql = "UPDATE spending SET total_before = ? WHERE account = ? AND seq = ?"
                    execute(sql, (str(int(before) - int(released)), account, later_seq))

    def used(self, spender: Spender, limit: Limit, now: float) -> int:
        """In units."""
        return _Accounts(self._database.query, spender, self._elsewhere(spender, now)).used(limit, now)

    def accounts(self) -> list[str]:
        return [name for (name,) in self._database.query("SELECT DISTINCT account FROM spending ORDER BY account")]

    def other_homes(self, now: float) -> int:
        """How many have spending that still counts, and that this database does not hold."""
        return 0

    def catch_up(self, other: "Ledger", account: str) -> int | None:
        """Adds the rows that only `other` has, and says how many. None where each has spending that the other lacks."""
        ours, theirs = Account(self._database.query, account), Account(other._database.query, account)
        sql = "SELECT account, seq, spent_at, total_before, amount FROM spending WHERE account = ? AND seq"
        shared = (account, min(ours.last_seq, theirs.last_seq))
        if self._database.query(f"{sql} = ?", shared) != other._database.query(f"{sql} = ?", shared):
            return None
        added, seq = 0, ours.last_seq
        # No lock is needed: a reservation made meanwhile takes the next `seq`, and one of us fails.
        while rows := other._database.query(f"{sql} > ? ORDER BY seq LIMIT {_COPIED_ROWS}", (account, seq)):
            values = ", ".join(["(?, ?, ?, ?, ?)"] * len(rows))
            with self._database.transaction() as execute:
                execute(f"INSERT INTO spending VALUES {values}", [value for row in rows for value in row])
            added, seq = added + len(rows), rows[-1][1]
        return added

    def close(self) -> None:
        self._database.close()
