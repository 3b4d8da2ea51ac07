"""One gate's wait for one answer."""

import time

from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.consent.broker import Broker, TooManyPrompts
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.consent import ConsentOutcome
from daemon_runtime.policy.subject import Identity

_KEEP_ALIVE_SECONDS = 1.0
_APPROVALS = ("allow", "allow_for_session", "session")
_DENIALS = {
    "deny": ("consent_denied", "{by} denied this call; do not try it again unless asked to"),
    "deny_forever": ("consent_denied", "{by} denied this tool for good; do not try it again"),
    "timeout": ("consent_timeout", "the consent prompt timed out after {timeout:g} s with no answer; try again later"),
    "withdrawn": ("consent_withdrawn", "the consent prompt was withdrawn before it was answered; send the call again"),
}


class Question:
    """Never raises: a broker that fails gives a denial. `consent` is set once there is a verdict."""

    def __init__(self, timeout: float) -> None:
        self.consent: ConsentOutcome | None = None
        self.code = self.reason = ""
        self._timeout = timeout
        self._started = self._kept_alive = time.monotonic()
        self._asked: tuple[Broker, str] | None = None

    @property
    def approved(self) -> bool:
        return self.consent is not None and self.consent.answer in _APPROVALS

    def ask(self, broker: Broker, identity: Identity, call: Call, asked_by: str) -> None:
        if standing := broker.standing(identity, call):
            self._conclude("session", standing.by)
        else:
            self._asked = broker, broker.ask(identity, call, self._timeout, asked_by)

    def poll(self) -> None:
        if self.consent or self._asked is None:
            return
        broker, consent_id = self._asked
        now = time.monotonic()
        try:
            timed_out = now - self._started >= self._timeout
            over = timed_out
            if not over and now - self._kept_alive >= _KEEP_ALIVE_SECONDS:
                self._kept_alive = now
                over = not broker.keep_alive(consent_id)
            if answer := broker.end(consent_id) if over else broker.answer_to(consent_id):
                self._conclude(answer.choice, answer.by)
            elif over:
                # Another process may sweep a prompt away in the last instant before its gate sees the time.
                self._conclude("timeout" if now - self._started >= self._timeout - 0.1 else "withdrawn")
        except GrantgateError as error:
            self.fail(error)

    def withdraw(self) -> None:
        """A later answer finds no prompt, and an earlier one is not acted on."""
        if self.consent:
            return
        self._conclude("withdrawn")
        if self._asked:
            try:
                self._asked[0].end(self._asked[1])
            except GrantgateError:
                return  # It lapses by itself, as nothing keeps it alive.

    def fail(self, error: GrantgateError) -> None:
        too_many = isinstance(error, TooManyPrompts)
        self._conclude("too_many" if too_many else "unavailable")
        self.code = "consent_too_many" if too_many else "consent_unavailable"
        self.reason = f"this call needs consent, and nobody can be asked: {error}"

    def _conclude(self, answer: str, by: str | None = None) -> None:
        self.consent = ConsentOutcome(answer, by, (time.monotonic() - self._started) * 1000)
        self.code, reason = (
            ("approved", "approved by {by}") if self.approved else _DENIALS.get(answer, _DENIALS["deny"])
        )
        self.reason = reason.format(by=by, timeout=self._timeout)
