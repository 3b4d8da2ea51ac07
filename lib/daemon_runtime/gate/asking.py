"""What a gate needs only once it asks a person: the broker, and a record in case the wait is cut short."""

import time
from contextlib import suppress
from functools import cached_property

from daemon_runtime.audit.held import HeldRecords
from daemon_runtime.audit.recorder import Recorder
from daemon_runtime.base.errors import GrantgateError, RecordError
from daemon_runtime.consent.broker import Broker
from daemon_runtime.consent.question import Question
from daemon_runtime.consent.request import Request
from daemon_runtime.gate.ticket import Ticket
from daemon_runtime.policy.consent import ConsentOutcome, Panel
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.decision import Decision
from daemon_runtime.policy.quorum import is_met
from daemon_runtime.store.location import StoreLocation


class Asking:
    def __init__(self, location: StoreLocation, recorder: Recorder, timeout: float) -> None:
        self._location, self._recorder, self._timeout = location, recorder, timeout
        self.held = HeldRecords(location.home)

    @cached_property
    def _broker(self) -> Broker:
        return Broker.open(self._location)

    def request(self, ticket: Ticket, decider: Decider, decision: Decision) -> Request:
        """Of a call that is already allowed, it is the server that asks."""
        by_server, past_limit = ticket.allowed, ticket.past_limit and not ticket.allowed
        return Request.of(decider, ticket.call, decision, self._timeout, by_server=by_server, past_limit=past_limit)

    def question(self, ticket: Ticket, decider: Decider, decision: Decision) -> Question:
        question = Question(self._timeout, decider)
        try:
            question.ask(self._broker, self.request(ticket, decider, decision))
        except GrantgateError as error:
            question.fail(error)
        return question

    def keep_record(self, ticket: Ticket, decider: Decider, consent_id: str) -> None:
        """For the case that this process is killed while the call is held."""
        decision = ticket.decision.denied("consent_abandoned", "the process ended while this call waited for consent")
        consent = ConsentOutcome("abandoned", consent_id=consent_id)
        with suppress(RecordError):
            draft = self._recorder.draft(ticket.call_id, time.time(), decider, ticket.call, decision, consent)
            self.held.keep(ticket.call_id, draft)
        self._recorder.worker.ensure_worker()

    def still_meets(self, consent: ConsentOutcome, panels: tuple[Panel, ...]) -> bool:
        """Whether those of its approvers who still have their rights are enough."""
        with suppress(GrantgateError):
            if status := self._broker.status(consent.consent_id or ""):
                return is_met(panels, [name for name in consent.approvers if name in status.prompt.approvers])
        return False

    def report(self, consent_id: str, call_id: str, decision: str, outcome: str | None) -> None:
        with suppress(GrantgateError):
            self._broker.report(consent_id, call_id, decision, outcome)

    def close(self) -> None:
        self.held.close()
        if "_broker" in vars(self):
            self._broker.close()
