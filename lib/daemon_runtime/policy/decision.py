"""What the gate makes of one call. One value feeds the denial text, the record and the console."""

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.policy.consent import Approval
from daemon_runtime.policy.grant import Mode
from daemon_runtime.policy.limits import ONLY, Bill, Limit


class Decision(Struct, frozen=True, gc=False):
    allowed: bool
    code: str
    reason: str
    mode: Mode
    grant_id: str | None = None
    asks: bool = False
    """A person must agree before the call runs."""
    approval: Approval | None = None
    """What that takes. Also set where a limit of the bill may come to ask."""
    bill: Bill | None = None
    ignored: tuple[str, ...] = ()
    defaults: tuple[str, ...] = ()
    """The absent arguments whose defaults were checked. The call must be forwarded with those values."""
    marks: tuple[str, ...] = ()
    """To be put on the run before the call is forwarded."""
    commands: tuple[str, ...] = ()
    """For a shell, each command that was found, and then "" if the rest of the line cannot be known."""

    def denied(self, code: str, reason: str) -> "Decision":
        return Decision(False, code, reason, self.mode, self.grant_id, ignored=self.ignored, commands=self.commands)

    def past(self, limit: Limit, reason: str) -> "Decision":
        """What a limit that is used up makes of it, in this mode. One of `--only` binds in shadow too."""
        if limit.asks:
            approval = Approval.of_all([self.approval or Approval(), Approval((reason,), session=False)])
            decision = replace(self, asks=True, approval=approval, reason=reason)
        else:
            decision = self.denied("limit", reason)
        if self.mode != "shadow" or limit.purse.part.startswith(ONLY):
            return decision
        return replace(decision.shadowed(), marks=self.marks)

    def narrowed_by(self, other: "Decision") -> "Decision":
        """A call must satisfy both, and the terms of both apply."""
        if not self.allowed:
            return self
        if not other.allowed:
            return self.denied(other.code, other.reason)
        approvals, bills = filter(None, [self.approval, other.approval]), list(filter(None, [self.bill, other.bill]))
        return replace(
            self,
            asks=self.asks or other.asks,
            approval=Approval.of_all(approvals) if self.approval or other.approval else None,
            bill=Bill.of_all(bills) if bills else None,
            defaults=tuple(dict.fromkeys([*self.defaults, *other.defaults])),
            marks=tuple(sorted({*self.marks, *other.marks})),
        )

    def shadowed(self) -> "Decision":
        """What shadow mode makes of a denial or a question."""
        if not self.allowed:
            return replace(self, allowed=True, code="shadow_deny", reason=f"would be denied: {self.reason}")
        return replace(self, asks=False, code="shadow_ask", reason=f"would ask for consent: {self.reason}")
