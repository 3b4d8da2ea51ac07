"""Which spending counts against a limit. The ledger and a replay differ only in where they keep it."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from daemon_runtime.policy.decision import Decider
from daemon_runtime.policy.limits import Charge, Limit
from daemon_runtime.store.schemas import name_digest

# The units in one account that lie within a limit's window.
Spent = Callable[[str, Limit], int]


class Spender(Struct, frozen=True):
    subject: str
    run_id: str = ""
    shadow: bool = False
    """Shadow mode counts apart, so that a rehearsal spends no real budget."""

    @classmethod
    def of(cls, decider: Decider) -> "Spender":
        identity = decider.policy.identity
        return cls(identity.subject or "", identity.run_id, shadow=decider.mode == "shadow")

    def account(self, limit: Limit) -> str:
        """Names neither the grant nor the size nor the window, so that changing those resets nothing."""
        run = self.run_id if limit.window is None else "*"
        return name_digest(self.subject, limit.op, limit.measure, run, "shadow" if self.shadow else "")


def first_passed(spender: Spender, charges: Sequence[Charge], spent: Spent) -> Charge | None:
    return next((it for it in charges if spent(spender.account(it.limit), it.limit) + it.units > it.limit.most), None)


def postings(spender: Spender, charges: Sequence[Charge]) -> dict[str, int]:
    """Units by account. Limits on one measure share an account, which is charged once."""
    return {spender.account(charge.limit): charge.units for charge in charges}
