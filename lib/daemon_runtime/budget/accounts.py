"""Which spending counts against a limit. The ledger and a replay differ only in where they keep it.

A call is posted to its own op and to the wildcards above it, so a limit that moves between them finds its history.
A limit counts all that was posted to its op, less what is known to have fallen outside its entry. Two tiers of one
tool therefore count apart, and an entry whose conditions are edited counts too much for a while, never too little.
"""

import time
from collections.abc import Callable
from functools import lru_cache

from msgspec import Struct

from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.limits import Bill, Charge, Limit
from daemon_runtime.store.schemas import name_digest

# The units in one account that lie within a limit's window.
Spent = Callable[[str, Limit], int]

SHARED_LOCK = "shared budgets"

_account = lru_cache(maxsize=4096)(name_digest)


class Spender(Struct, frozen=True):
    subject: str
    run_id: str = ""
    shadow: bool = False
    """Shadow mode counts apart, so that a rehearsal spends no real budget."""
    shares: bool = False
    """Some limit of its own is one budget with other agents'."""

    @classmethod
    def of(cls, decider: Decider) -> "Spender":
        identity = decider.policy.identity
        return cls(identity.subject or "", identity.run_id, decider.mode == "shadow", decider.shares_budgets)

    @property
    def lock(self) -> str:
        return SHARED_LOCK if self.shares else self.subject

    def account(self, limit: Limit, op: str, measure: str, *outside: str, own: bool = False) -> str:
        """Names neither the grant nor the size nor the window, so that changing those resets nothing."""
        # No subject holds a line break.
        role, part = "" if own else limit.purse.role, limit.purse.part
        owner = f"\n{role}" if role else f"{self.subject}\n{part}" if part else self.subject
        run = self.run_id if limit.window is None else "*"
        return _account(owner, op, measure, run, "shadow" if self.shadow else "", *outside)

    def total_accounts(self, limit: Limit) -> list[str]:
        return [self.account(limit, op, measure) for op in _ops_of(limit) for measure in limit.measures]

    def outside_account(self, limit: Limit, op: str | None = None) -> str:
        return self.account(limit, op or limit.op, min(limit.measures), limit.condition)


def _ops_of(limit: Limit) -> list[str]:
    return [limit.op, *(op for op, until in limit.former_ops if time.time() < until)]


def used(spender: Spender, limit: Limit, spent: Spent) -> int:
    total = sum(spent(account, limit) for account in spender.total_accounts(limit))
    outside = sum(spent(spender.outside_account(limit, op), limit) for op in _ops_of(limit))
    return max(total - outside, 0)


def first_passed(bill: Bill, use_of: Callable[[Limit], int], *, approved: bool = False) -> Charge | None:
    """A limit that denies comes before one that asks. For an `approved` call, those that ask do not count."""
    charges = sorted((it for it in bill.charges if not (approved and it.limit.asks)), key=lambda it: it.limit.asks)
    return next((it for it in charges if use_of(it.limit) + it.units > it.limit.most), None)


def postings(spender: Spender, bill: Bill) -> dict[str, int]:
    """Units by account. Limits on one measure share their accounts, which are charged once."""
    spellings: dict[str, str] = {}
    due: dict[str, int] = {}
    for charge in bill.charges:
        limit = charge.limit
        measure = spellings.setdefault(min(limit.measures), limit.measures[0])
        for op in {limit.op, *bill.ops}:
            for account in {spender.account(limit, op, measure), spender.account(limit, op, measure, own=True)}:
                due[account] = max(due.get(account, 0), charge.units)
    outside: dict[str, int] = {}
    for charge in (*bill.charges, *(Charge(limit, 0) for limit in bill.others)):
        rest = sum(due.get(account, 0) for account in spender.total_accounts(charge.limit)) - charge.units
        account = spender.outside_account(charge.limit)
        outside[account] = min(outside.get(account, rest), rest)
    return due | {account: units for account, units in outside.items() if units}
