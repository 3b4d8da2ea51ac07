"""One gate's wait for one answer."""

import time
from contextlib import suppress

from msgspec.structs import replace

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.consent.broker import Broker
from daemon_runtime.consent.prompt import Allowance, PromptStatus, TooManyPrompts
from daemon_runtime.consent.request import Request
from daemon_runtime.policy.consent import ConsentOutcome
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.quorum import describe

_KEEP_ALIVE_SECONDS = 1.0
_WITHDRAWN = "the consent prompt was withdrawn before it was answered; send the call again"


def _moment(seconds: float) -> str:
    return f"{format_time(seconds)[:19]}Z"


class Question:
    """Never raises: a broker that fails gives a denial. `consent` is set once there is a verdict."""

    def __init__(self, timeout: float, decider: Decider) -> None:
        self.decider = decider
        """The policy against which it was last checked."""
        self.consent: ConsentOutcome | None = None
        self.code = self.reason = self.consent_id = ""
        self.approved = False
        """The call has an allowance, or has claimed its approval."""
        self.passes_limit = False
        """Those who approved were told that a limit is used up."""
        self._timeout = timeout
        self._started = self._kept_alive = time.monotonic()
        self._asked: tuple[Broker, Request] | None = None

    @property
    def lasts(self) -> bool:
        return self._asked is not None and self._asked[1].terms.lasts

    def ask(self, broker: Broker, request: Request) -> None:
        found = broker.ask(request)
        if isinstance(found, Allowance):
            self.consent_id, self.approved = found.consent_id, True
            reason = f"{found.by} allowed {found.coverage.text}"
            self._conclude("session", "allowance", reason, (found.by,), (found.by,) if found.authenticated else ())
        else:
            self.consent_id, self._asked = found, (broker, request)

    def is_outdated_by(self, request: Request) -> bool:
        """Whether other people must be asked now."""
        return self._asked is not None and set(self._asked[1].terms.panels) != set(request.terms.panels)

    def is_answered(self) -> bool:
        """True once there is a verdict, or else an approval to `claim`."""
        if self.consent or self._asked is None:
            return True
        broker, now = self._asked[0], time.monotonic()
        timed_out = now - self._started >= self._timeout
        try:
            is_due = now - self._kept_alive >= _KEEP_ALIVE_SECONDS
            if is_due:
                self._kept_alive = now
            if timed_out and not self.lasts:
                broker.time_out(self.consent_id)
            elif is_due and not self.lasts:
                broker.keep_alive(self.consent_id)
            if not (timed_out or (is_due and self.lasts)) and broker.is_open(self.consent_id):
                return False
            status = broker.status(self.consent_id)
            if status and status.state == "pending" and not timed_out:
                return False
            if status and status.state == "withdrawn" and timed_out and not self.lasts:
                status = replace(status, state="expired")
            if status is None or status.state != "approved":
                self._refused(status)
        except GrantgateError as error:
            self.fail(error)
        return True

    def claim(self, request: Request, call_id: str) -> bool:
        """Spends the approval. False, with no verdict, if it falls short of the terms as they are now."""
        assert self._asked is not None
        try:
            status = self._asked[0].claim(self.consent_id, request, call_id)
            if status and status.state == "withdrawn":
                return False
            if status is None or status.call_id != call_id:
                self._refused(status)
                return True
        except GrantgateError as error:
            self.fail(error)
            return True
        self.approved, self.passes_limit = True, bool(status.prompt.terms and status.prompt.terms.past_limit)
        reason = f"approved by {', '.join(status.by)}"
        self._conclude(status.choice or "allow", "approved", reason, status.by, status.prompt.approvers)
        return True

    def _refused(self, status: PromptStatus | None) -> None:
        assert self._asked is not None
        broker, request = self._asked
        if status is None or status.state == "withdrawn":
            self._conclude("withdrawn", "consent_withdrawn", _WITHDRAWN)
        elif status.state == "denied":
            self._conclude(status.choice or "deny", "consent_denied", _denial(status), status.by)
        elif status.state == "used":
            reason = f"the same call has used this approval already (call {status.call_id}); do not send it again"
            self._conclude("used", "consent_used", reason)
        elif status.state == "expired" or not self.lasts:
            broker.pending()  # Erases its arguments.
            waited = f"at {_moment(status.prompt.expires_at)}" if self.lasts else f"after {self._timeout:g} s"
            reason = f"the consent prompt timed out {waited} with no answer; try again later"
            self._conclude("timeout", "consent_timeout", reason)
        else:
            broker.leave(self.consent_id, request.prompt.run_id)
            self._conclude("pending", "consent_pending", _pending(status))

    def withdraw(self, *, for_good: bool = False) -> None:
        """Nobody waits any more. A lasting prompt stays, with any approval, unless it is withdrawn `for_good`."""
        if self.consent:
            return
        # Where the broker fails, a prompt that does not last lapses by itself, as nothing keeps it alive.
        with suppress(GrantgateError):
            if self._asked and (for_good or not self.lasts):
                self._asked[0].withdraw(self.consent_id)
            elif self._asked:
                self._refused(self._asked[0].status(self.consent_id))
        if self.consent is None:
            self._conclude("withdrawn", "consent_withdrawn", _WITHDRAWN)

    def fail(self, error: GrantgateError) -> None:
        answer = "too_many" if isinstance(error, TooManyPrompts) else "unavailable"
        self._conclude(answer, f"consent_{answer}", f"this call needs consent, and nobody can be asked: {error}")

    def _conclude(
        self, answer: str, code: str, reason: str, by: tuple[str, ...] = (), approvers: tuple[str, ...] = ()
    ) -> None:
        waited_ms = (time.monotonic() - self._started) * 1000
        self.consent = ConsentOutcome(answer, ", ".join(by) or None, waited_ms, self.consent_id or None, approvers)
        self.code, self.reason = code, reason


def _denial(status: PromptStatus) -> str:
    prompt, by = status.prompt, ", ".join(status.by)
    if status.choice == "deny_forever":
        return f"{by} denied this tool for good; do not try it again"
    if not prompt.lasts:
        return f"{by} denied this call; do not try it again unless asked to"
    return (
        f"{by} denied this call, which stands until {_moment(prompt.expires_at)}; do not try it again or another way,"
        f" unless an operator runs `grantgate consent end {prompt.consent_id}`"
    )


def _pending(status: PromptStatus) -> str:
    prompt = status.prompt
    needs = " and ".join(map(describe, prompt.panels)) or "an operator"
    return (
        f"approval by {needs} is pending (prompt {prompt.consent_id}), and the call has not run; send it again later"
        f" with exactly the same arguments, before {_moment(prompt.expires_at)}, and it runs once if it was approved"
    )
