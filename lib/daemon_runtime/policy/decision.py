"""What the gate makes of one call. One value feeds the denial text, the record and the console."""

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.policy.grant import Mode
from daemon_runtime.policy.limits import Bill


class Decision(Struct, frozen=True, gc=False):
    allowed: bool
    code: str
    reason: str
    mode: Mode
    grant_id: str | None = None
    asks: bool = False
    """A person must agree before the call runs."""
    bill: Bill | None = None
    ignored: tuple[str, ...] = ()
    defaults: tuple[str, ...] = ()
    """The absent arguments whose defaults were checked. The call must be forwarded with those values."""

    def denied(self, code: str, reason: str) -> "Decision":
        return Decision(False, code, reason, self.mode, self.grant_id, ignored=self.ignored)

    def shadowed(self) -> "Decision":
        """What shadow mode makes of a denial or a question."""
        if not self.allowed:
            return replace(self, allowed=True, code="shadow_deny", reason=f"would be denied: {self.reason}")
        return replace(self, asks=False, code="shadow_ask", reason=f"would ask for consent: {self.reason}")
