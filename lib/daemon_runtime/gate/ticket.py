"""What the gate hands back for a call."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.base import exact_json
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.consent import ConsentOutcome
from daemon_runtime.policy.decision import Decision

if TYPE_CHECKING:
    from daemon_runtime.consent.question import Question


class Ticket(Struct):
    """A call on its way through the gate. It may run only once `allowed` is true."""

    call: Call
    call_id: str
    decision: Decision
    allowed: bool = False
    """Decided, consented to, paid for and recorded."""
    question: "Question | None" = None
    """Set while a person is being asked."""
    consent: ConsentOutcome | None = None
    confirmed: bool = False
    """A person, or an ACL row in a person's place, agreed to this very call."""
    past_limit: bool = False
    """It asks because a limit is used up."""
    passes_limit: bool = False
    """Whoever agreed knew that."""
    claimed: str | None = None
    """The prompt whose approval it has spent."""
    paid: bool = False
    """Its limits were charged, by this request or by one that it continues."""
    allowed_at: float = 0.0

    @property
    def reason(self) -> str:
        return self.decision.reason

    def fill_in(self, names: Iterable[str]) -> None:
        """Gives the call the schema's defaults for these arguments, so that what runs is what was checked."""
        known = self.call.tool.defaults if self.call.tool else {}
        defaults = exact_json.plain_copy({name: known[name] for name in names})
        self.call = replace(self.call, arguments=self.call.arguments | defaults)

    def __bool__(self) -> bool:
        return self.allowed
