"""The one path that every call takes: decide, ask, spend, record."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from msgspec import EncodeError
from msgspec.structs import replace

from daemon_runtime.audit.recorder import Outcome, Recorder
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import GrantgateError, RecordError
from daemon_runtime.base.real_paths import user_home
from daemon_runtime.base.settings import consent_timeout
from daemon_runtime.gate.live_policy import LivePolicy
from daemon_runtime.gate.ticket import Ticket
from daemon_runtime.identity.claim import Claim, new_run_id
from daemon_runtime.policy.calls import Call, Kind, ToolInfo, Workspace
from daemon_runtime.policy.consent import ConsentOutcome
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.decision import Decision
from daemon_runtime.store.location import StoreLocation, locate
from daemon_runtime.sync.keep_alive import WorkerKeepAlive

if TYPE_CHECKING:  # Loaded on first use: most calls need neither a person nor a budget.
    from daemon_runtime.budget.ledger import Ledger
    from daemon_runtime.consent.question import Question
    from daemon_runtime.gate.asking import Asking
    from daemon_runtime.gate.guard_files import ProtectedFiles
    from daemon_runtime.gate.only import Only
    from daemon_runtime.gate.run_facts import RunFacts

__all__ = ["POLL_SECONDS", "STOPPED", "Gate", "Guard", "Outcome", "Ticket", "own_workspace"]

# Says why a call must not run, in any mode, or returns None.
Guard = Callable[[Call], str | None]

POLL_SECONDS = 0.02
# What blocks an agent wherever it runs, as a stale copy or an expired token does not. Its lasting prompts end with it.
STOPPED = frozenset(["frozen", "suspended", "revoked", "expired", "key_revoked", "missing_role", "unreadable"])
# A first decision waits this long for the worker, unless a running one has tried within `_FRESH_SECONDS`.
_FIRST_REFRESH_SECONDS = 8.0
_FRESH_SECONDS = 10.0


def own_workspace(environ: Mapping[str, str]) -> Workspace | None:
    """Where this process runs. None if its folder is gone."""
    with suppress(OSError):
        return Workspace(os.getcwd(), user_home(environ))
    return None


def _unchecked_limit(decision: Decision, decider: Decider, error: GrantgateError) -> Decision:
    return decider.in_mode(
        decision.denied("limit_unavailable", f"this call has a limit that cannot be checked: {error}")
    )


class Gate:
    """Enforces one caller's policy. `authorize` is all that most code needs; the rest lets a relay never block."""

    def __init__(
        self,
        subject: str | None = None,
        *,
        environ: Mapping[str, str] = os.environ,
        claim: Claim | None = None,
        location: StoreLocation | None = None,
        recorder: Recorder | None = None,
        guard: Guard | None = None,
        only: "Only | None" = None,
    ) -> None:
        """The caller and the store are those of `environ`, unless they are given."""
        claim = claim or Claim.from_environment(environ)
        if only is not None:
            from daemon_runtime.gate.only import only_text

            claim = replace(claim, only=only_text(only))
        self.claim = replace(claim, subject=subject or claim.subject, run_id=claim.run_id or new_run_id())
        self.location = location or locate(environ)
        self.guard = guard
        self.unconfined = False
        """Set where the caller's dispatcher says that the run has no sandbox, which its records then say."""
        self._consent_timeout = consent_timeout(environ)
        self._policy = LivePolicy(self.location, self.claim)
        self._owns_recorder = recorder is None
        self._recorder = recorder or Recorder(self.location, WorkerKeepAlive(self.location))
        self._opening = threading.Lock()
        self._opened_asking: Asking | None = None
        self._opened_ledger: Ledger | None = None
        self._opened_run: RunFacts | None = None
        self._needs_refresh_since: float | None = None
        if self.location.is_remote and self.location.has_credentials:
            self._needs_refresh_since = time.time() - (0 if self._recorder.worker.ensure_worker() else _FRESH_SECONDS)

    def authorize(
        self, server: str, tool: str, arguments: Mapping[str, Any] | None = None, *,
        definition: Mapping[str, Any] | None = None, kind: Kind = "tool", subagent: str | None = None,
        session_id: str | None = None, traceparent: str | None = None,
    ) -> Ticket:  # fmt: skip
        """Takes all nine steps, waiting for a person where needed. Run the tool with `ticket.call.arguments`.

        `definition` is the tool's entry in `tools/list`; without it every argument counts and the tool may mutate.
        `subagent` is the type of the sub-agent whose call it is.
        """
        call = Call(server, tool, {}, ToolInfo.from_definition(definition) if definition else None, kind)
        call.subagents = (subagent,) if subagent else ()
        call.session_id, call.traceparent = session_id, traceparent
        try:
            # A copy, in JSON's types: what the caller changes later was not checked.
            call.arguments = exact_json.plain_copy(dict(arguments or {}))
            exact_json.encode([server, tool])
        except (TypeError, EncodeError, *exact_json.DECODE_ERRORS):
            return self.refuse(
                Call(ascii(server), ascii(tool), {}), "malformed", "the call is not JSON; send JSON values"
            )
        return self.wait(self.begin(call))

    def wait(self, ticket: Ticket, has_left: Callable[[], bool] = lambda: False) -> Ticket:
        """Ends as soon as `has_left` says that nobody waits for the answer."""
        try:
            while not has_left() and not self.poll(ticket):
                time.sleep(POLL_SECONDS)
        finally:
            self.withdraw(ticket)
        return ticket

    def decider(self) -> Decider:
        """The policy as it is now. The same object for as long as nothing changes."""
        if self._needs_refresh_since is not None:
            with suppress(GrantgateError, OSError):
                self._policy.await_refresh(self._needs_refresh_since, _FIRST_REFRESH_SECONDS)
            self._needs_refresh_since = None
        return self._policy.current(time.time())

    def begin(self, call: Call, decider: Decider | None = None, continues: Ticket | None = None) -> Ticket:
        """Returns at once. If the ticket has a `question`, `poll` it until that is settled.

        `decider` is one that was just fetched. `continues` is an allowed call that the server asked to have sent
        again, with more input; it is neither asked about nor charged a second time.
        """
        decider = decider or self.decider()
        ticket = self._ticket_for(call, decider)
        decision = ticket.decision
        if continues and decision.allowed and (not decision.asks or self._is_confirmed(continues, decision)):
            reason = f"continues call {continues.call_id}"
            bill = None if continues.paid else decision.bill
            ticket.decision = replace(decision, code="continued", reason=reason, asks=False, bill=bill)
            ticket.consent, ticket.confirmed = continues.consent, continues.confirmed
            ticket.paid = continues.paid
            return self._settle(ticket, decider)
        return self._proceed(ticket, decider)

    def _ticket_for(self, call: Call, decider: Decider) -> Ticket:
        # 1 to 6.
        if call.kind == "builtin" and call.workspace is None:
            call.workspace = own_workspace(self.location.environ)
        call.unconfined = self.unconfined
        decision = self._decide(decider, call)
        ticket = Ticket(call, self._recorder.new_call_id(), decision)
        if decision.defaults:
            ticket.fill_in(decision.defaults)
        return ticket

    def _proceed(self, ticket: Ticket, decider: Decider) -> Ticket:
        if ticket.decision.asks:
            # 7. Nobody is asked about a call that its limits would deny.
            if self._would_ask(ticket, decider):
                self._ask(ticket, decider, ticket.decision)
                return ticket
        elif ticket.decision.code == "pre_approved":
            self._pre_approve(ticket, decider, ticket.decision)
        return self._settle(ticket, decider)

    def foresee(self, call: Call, has_left: Callable[[], bool] = lambda: False) -> str | None:
        """Holds a call that another gate is about to get, if its prompt would last. Claims and spends nothing.

        Returns the prompt's id, and records the call as denied, if the approval is still pending after the hold.
        """
        decider = self.decider()
        ticket = self._ticket_for(call, decider)
        if not (ticket.decision.approval and ticket.decision.approval.wait and self._would_ask(ticket, decider)):
            return None
        if self._pre_approve(ticket, decider, ticket.decision):
            return None
        question = self._asking().question(ticket, decider, ticket.decision)
        while not question.is_answered():
            if (blocked := self.decider().blocked) or has_left():
                question.withdraw(for_good=blocked is not None and blocked.code in STOPPED)
            time.sleep(POLL_SECONDS)
        if question.code != "consent_pending":
            return None
        ticket.decision, ticket.consent = ticket.decision.denied(question.code, question.reason), question.consent
        self._settle(ticket, decider)
        return question.consent_id

    def refuse(self, call: Call, code: str, reason: str) -> Ticket:
        """Records a call that is denied for a cause outside the policy, such as its form."""
        decider, call.unconfined = self.decider(), self.unconfined
        return self._settle(Ticket(call, self._recorder.new_call_id(), decider.deny(code, reason)), decider)

    def confirm(self, ticket: Ticket) -> None:
        """The server asks for consent to a call that it is running. `poll`, then read `ticket.confirmed`."""
        decider = self.decider()
        decision = self._decide(decider, ticket.call)
        if not decision.allowed:
            self._note_confirmation(ticket, ConsentOutcome("policy_denied"), False)
        elif self._is_confirmed(ticket, decision):
            return
        elif self._pre_approve(ticket, decider, decision) and ticket.consent:
            self._note_confirmation(ticket, ticket.consent, True)
        else:
            self._ask(ticket, decider, decision)

    def poll(self, ticket: Ticket) -> bool:
        """Whether the ticket no longer waits for a person."""
        question = ticket.question
        if question is None:
            return True
        is_answered, decider = question.is_answered(), self.decider()
        if not is_answered and decider is question.decider:
            return False
        if question.consent and not question.approved:
            # Whoever blocked the agent may have withdrawn its prompt first.
            blocked = decider.blocked if question.code == "consent_withdrawn" else None
            self._conclude(ticket, decider, question, blocked or ticket.decision.denied(question.code, question.reason))
            return True
        # The policy may have changed while the person thought.
        decision, checked = self._decide(decider, ticket.call), question.decider
        question.decider = decider
        if decider.blocked:
            question.withdraw(for_good=decider.blocked.code in STOPPED)
        elif question.approved and decision.allowed and decider is not checked:
            return self._ask_again(ticket, decider, decision)  # The allowance was found under other terms.
        elif question.consent is None:
            # An approval of a call that is now denied is spent on that denial, which its approvers then see.
            terms = decision if decision.allowed else ticket.decision
            request = self._asking().request(ticket, decider, terms)
            if not is_answered and not question.is_outdated_by(request):
                return False
            if not is_answered or not question.claim(request, ticket.call_id):
                question.withdraw(for_good=True)
                return self._ask_again(ticket, decider, decision)
        self._conclude(ticket, decider, question, decision)
        return ticket.question is None

    def _ask_again(self, ticket: Ticket, decider: Decider, decision: Decision) -> bool:
        ticket.question, ticket.confirmed = None, False
        if ticket.allowed:
            self.confirm(ticket)
        else:
            ticket.decision, ticket.past_limit = decision, False
            ticket.fill_in(decision.defaults)
            self._proceed(ticket, decider)
        return ticket.question is None

    def _conclude(self, ticket: Ticket, decider: Decider, question: "Question", decision: Decision) -> None:
        assert question.consent is not None
        ticket.question, ticket.consent = None, question.consent
        confirmed = question.approved and decision.allowed
        ticket.claimed = question.consent_id if question.code == "approved" else None
        if ticket.allowed:
            overruled = (question.approved or decider.blocked) and not decision.allowed
            consent = replace(question.consent, answer="policy_denied") if overruled else question.consent
            self._note_confirmation(ticket, consent, confirmed)
            self._report(ticket, "allowed" if confirmed else decision.code if overruled else "no_record")
            return
        if confirmed:
            decision = replace(decision, asks=False, code=question.code, reason=question.reason)
        elif decision.allowed:
            decision = decision.denied(question.code, question.reason)
        ticket.decision, ticket.confirmed, ticket.passes_limit = decision, confirmed, question.passes_limit
        ticket.fill_in(decision.defaults)
        self._settle(ticket, decider)

    def withdraw(self, ticket: Ticket) -> None:
        """Ends the ticket's question, if it has one. A call that was held will never run; a lasting prompt stays."""
        if ticket.question:
            held = not ticket.allowed
            ticket.question.withdraw()
            self.poll(ticket)
            if held:
                self._end(ticket, "cancelled", 0.0)

    def finish(self, ticket: Ticket, outcome: Outcome, result: object = None) -> None:
        """Adds the outcome to the record. Until then it reads `unknown`.

        `result` is what came back, as JSON values or as the bytes of its JSON. Only its digest and size are recorded.
        """
        if ticket.allowed:
            if ticket.question:
                self.withdraw(ticket)
            elif ticket.consent and not ticket.confirmed and outcome in ("ok", "error"):
                outcome = "refused"  # The server asked, and got a no.
            self._end(ticket, outcome, (time.monotonic() - ticket.allowed_at) * 1000, result)
            if ticket.claimed and ticket.confirmed:
                self._report(ticket, "allowed", outcome)

    def _end(self, ticket: Ticket, outcome: Outcome, latency_ms: float, result: object = None) -> None:
        try:
            self._recorder.ended(ticket.call_id, outcome, latency_ms, result)
        except RecordError:
            return  # The call is on record, and its outcome stays `unknown`.

    def _decide(self, decider: Decider, call: Call) -> Decision:
        try:
            # A dispatcher's hook notes which sub-agent sent a call, for its record.
            is_noted = call.use_id and not self.claim.by_hand and decider.starts_subagents
            if decider.reads_marks or decider.narrowing.applies or is_noted:
                self.run_facts().complete(call, decider)
            decision = decider.decide(call)
            if decision.allowed and call.kind == "builtin" and (reason := self._own_files.refusal(call)):
                return decision.denied("protected", reason)
            if decision.allowed and self.guard and (reason := self.guard(call)):
                return decision.denied("protected", reason)
        except GrantgateError as error:
            return decider.deny("no_policy", f"this call cannot be decided: {error}")
        except Exception as error:
            # In every mode: what could not be decided may be what a deny is for. The error's text may hold an argument.
            return decider.deny(
                "internal_error", f"deciding this call failed ({type(error).__name__}); check its arguments"
            )
        return decision

    def _pre_approve(self, ticket: Ticket, decider: Decider, decision: Decision) -> bool:
        call = ticket.call
        if row := decider.route(call.kind, call.server, call.name).approver_of(decision):
            ticket.consent, ticket.confirmed = ConsentOutcome("pre_approve", f"acl:{row}"), True
            ticket.passes_limit = True
        return row is not None

    def _is_confirmed(self, ticket: Ticket, decision: Decision) -> bool:
        """Whether the consent that a running call was given still meets its terms."""
        if not (ticket.confirmed and decision.approval and decision.approval.panels):
            return ticket.confirmed
        return ticket.consent is not None and self._asking().still_meets(ticket.consent, decision.approval.panels)

    def _ask(self, ticket: Ticket, decider: Decider, decision: Decision) -> None:
        ticket.question, ticket.confirmed = self._asking().question(ticket, decider, decision), False
        if not (ticket.allowed or ticket.question.consent):
            self._asking().keep_record(ticket, decider, ticket.question.consent_id)
        self.poll(ticket)

    def _report(self, ticket: Ticket, code: str, outcome: Outcome | None = None) -> None:
        if ticket.claimed:
            self._asking().report(ticket.claimed, ticket.call_id, code, outcome)

    def _note_confirmation(self, ticket: Ticket, consent: ConsentOutcome, confirmed: bool) -> None:
        ticket.consent, ticket.confirmed = consent, False
        with suppress(RecordError):
            self._recorder.consented(ticket.call_id, consent)
            ticket.confirmed = confirmed

    def _settle(self, ticket: Ticket, decider: Decider) -> Ticket:
        # 8.
        release = self._spend(ticket, decider) if ticket.decision.bill else None
        if ticket.decision.asks:
            self._report(ticket, "limit")
            ticket.claimed = None
            self._ask(ticket, decider, ticket.decision)
            return ticket
        if ticket.decision.marks:
            self._mark(ticket, decider)
        # 9. No record, no call.
        try:
            self._recorder.decided(ticket.call_id, time.time(), decider, ticket.call, ticket.decision, ticket.consent)
        except RecordError as error:
            if ticket.decision.allowed:
                ticket.decision, ticket.confirmed = ticket.decision.denied("no_record", str(error)), False
        if self._opened_asking:
            self._opened_asking.held.drop(ticket.call_id)
        if release and not ticket.decision.allowed:
            with suppress(GrantgateError):
                release()
        if ticket.claimed:
            self._report(ticket, "allowed" if ticket.decision.allowed else ticket.decision.code)
        ticket.allowed, ticket.allowed_at = ticket.decision.allowed, time.monotonic()
        return ticket

    def _would_ask(self, ticket: Ticket, decider: Decider) -> bool:
        """Denies the ticket where it would not fit its limits. A limit that asks adds its reason to the question."""
        from daemon_runtime.budget.accounts import Spender

        try:
            if (bill := ticket.decision.bill) and (
                short := self._ledger().refusal(Spender.of(decider), bill, time.time())
            ):
                ticket.decision = ticket.decision.past(short.limit, f"{ticket.call.label}: {short.reason}")
                ticket.past_limit = short.limit.asks
        except GrantgateError as error:
            ticket.decision = _unchecked_limit(ticket.decision, decider, error)
        return ticket.decision.asks

    def _spend(self, ticket: Ticket, decider: Decider) -> Callable[[], None] | None:
        """Reserves the ticket's charges, or denies it, or has it ask. Returns what undoes the reservation."""
        from daemon_runtime.budget.accounts import Spender

        spender, decision = Spender.of(decider), ticket.decision
        assert decision.bill is not None
        try:
            reservation = self._ledger().reserve(spender, decision.bill, time.time(), approved=ticket.passes_limit)
        except GrantgateError as error:
            ticket.decision = _unchecked_limit(decision, decider, error)
            return None
        if (short := reservation.refusal) is None:
            ticket.paid = True
            return lambda: self._ledger().release(spender, reservation)
        if short.limit.asks and self._pre_approve(ticket, decider, decision):
            return self._spend(ticket, decider)
        ticket.decision = decision.past(short.limit, f"{ticket.call.label}: {short.reason}")
        ticket.past_limit = short.limit.asks
        return None

    def _mark(self, ticket: Ticket, decider: Decider) -> None:
        try:
            self.run_facts().mark(ticket.call, ticket.call_id, ticket.decision.marks, decider)
        except GrantgateError as error:
            ticket.decision = ticket.decision.denied("no_record", f"the run cannot be marked: {error}")

    @cached_property
    def _own_files(self) -> "ProtectedFiles":
        from daemon_runtime.gate.guard_files import ProtectedFiles

        return ProtectedFiles([self.location.home.path])

    def run_facts(self) -> "RunFacts":
        from daemon_runtime.gate.run_facts import RunFacts

        with self._opening:
            self._opened_run = self._opened_run or RunFacts(self.location, self.claim)
            return self._opened_run

    def _asking(self) -> "Asking":
        from daemon_runtime.gate.asking import Asking

        with self._opening:
            self._opened_asking = self._opened_asking or Asking(self.location, self._recorder, self._consent_timeout)
            return self._opened_asking

    def _ledger(self) -> "Ledger":
        from daemon_runtime.budget.ledger import Ledger

        with self._opening:
            self._opened_ledger = self._opened_ledger or Ledger.open(self.location)
            return self._opened_ledger

    def close(self) -> None:
        for opened in (self._opened_asking, self._opened_ledger, self._opened_run):
            if opened:
                opened.close()
        self._policy.close()
        if self._owns_recorder:
            self._recorder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
