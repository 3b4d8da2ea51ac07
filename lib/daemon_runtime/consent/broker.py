"""The prompts of every gate on a host, or on all hosts where the store shares them. It needs no daemon.

A gate asks, waits, and claims the approval; operators answer. Every change is made under one lock. The arguments are
erased as soon as a prompt ends.
"""

import os
import time
from collections.abc import Sequence
from contextlib import closing, suppress

import msgspec
from msgspec.structs import replace

from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.spelling import loose
from daemon_runtime.consent import tables
from daemon_runtime.consent.kept import KEPT, KeptArguments
from daemon_runtime.consent.prompt import (
    Allowance,
    AlreadyAnswered,
    Choice,
    MayNotAnswer,
    NoSuchPrompt,
    Prompt,
    PromptStatus,
    TooManyPrompts,
    Vote,
    allows,
)
from daemon_runtime.consent.request import Request
from daemon_runtime.consent.rights import Rights
from daemon_runtime.consent.tables import SCOPE
from daemon_runtime.database import Database, Execute, LocalDatabase
from daemon_runtime.home import Home
from daemon_runtime.policy.quorum import counted, describe, is_met
from daemon_runtime.store.backends import open_shared
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.shared_tables import APPROVALS, PROMPTS

__all__ = [
    "CONSENT_FILE", "TABLES", "AlreadyAnswered", "Broker", "NoSuchPrompt", "restore_shared_prompts",
    "sweep_local_prompts",
]  # fmt: skip

TABLES = f"{PROMPTS}; {APPROVALS}"
# For each operator. Lasting prompts count apart, so that they never crowd out a call that is held.
MOST_PENDING = 16
MOST_LASTING = 100
# A prompt whose gate has not shown itself for this long is withdrawn, unless it lasts.
_SILENCE_SECONDS = 5.0
CONSENT_FILE = "consent.db"
_LOCK = "consent"


def _marks(count: int) -> str:
    return ", ".join("?" * count)


def _is_id(text: str) -> bool:
    """Text that we did not mint may hold what a database refuses, such as NUL."""
    return text.isascii() and text.isalnum()


class Broker:
    def __init__(self, database: Database, rights: Rights, kept: KeptArguments | None = None) -> None:
        self._database, self._rights, self._kept = database, rights, kept
        self._host = tables.this_host()

    @classmethod
    def open(cls, location: StoreLocation) -> "Broker":
        home = location.home
        if shared := open_shared(location):
            return cls(shared, Rights(home, knows_all=False), KeptArguments(_local_database(home)))
        return cls(_local_database(home), Rights(home, knows_all=True))

    def close(self) -> None:
        self._database.close()
        self._rights.close()
        if self._kept:
            self._kept.close()

    # For the gate that asks.

    def ask(self, request: Request) -> str | Allowance:
        """The id of the prompt to wait for, which may be settled already; or the allowance that makes one needless."""
        allowance = self._allowance_for(request)
        if allowance and not request.terms.lasts:
            return allowance
        self.restore()
        with self._database.transaction(_LOCK) as execute:
            live = self._sweep(execute)
            consent_id = self._earlier(execute, request) if request.terms.lasts else None
            if consent_id is None and allowance:
                return allowance
            consent_id = consent_id or self._raise(execute, request, live)
            if request.terms.lasts:
                _note_run(execute, consent_id, request.prompt.run_id, has_left=False)
        if self._kept and request.terms.lasts and consent_id == request.prompt.consent_id:
            with suppress(GrantgateError):  # The prompt stands without it.
                self._kept.keep(consent_id, request.shown_text, request.prompt.expires_at)
        return consent_id

    def restore(self) -> None:
        """Puts back this home's lasting prompts that the database has lost, and erases its copies of settled ones."""
        if self._kept is None or not (kept := self._kept.ids()):
            return
        for consent_id in kept - {it for (it,) in self._database.query("SELECT consent_id FROM prompts")}:
            with self._database.transaction(_LOCK) as execute:
                status, arguments = self._status(execute, consent_id), self._kept.get(consent_id)
                if status is None or status.state != "pending":
                    self._kept.erase(consent_id)
                elif arguments is not None and not self.is_open(consent_id):
                    self._open(execute, status.prompt, arguments)

    def _allowance_for(self, request: Request) -> Allowance | None:
        if (wanted := request.prompt.coverage(request.shown)) is None:
            return None
        given = tables.allowances(
            self._database.query, self._rights, f"({SCOPE}) = ({_marks(6)})", *request.prompt.scope
        )
        return next((it for it in given if it.coverage.covers(wanted)), None)

    def _earlier(self, execute: Execute, request: Request) -> str | None:
        """The lasting prompt of the same call. One that no longer meets the terms is withdrawn."""
        where = "call_digest = ? AND expires_at > ? AND consent_id NOT IN (SELECT consent_id FROM prompt_endings)"
        found = tables.statuses(execute, self._rights, where, request.call_digest, time.time())
        for status in sorted(found, key=lambda it: it.state != "denied"):
            if status.state == "pending" and request.can_join(status.prompt) and self.is_open(status.prompt.consent_id):
                return status.prompt.consent_id
            if status.state == "denied" or (status.state == "approved" and _satisfies(status, request)):
                return status.prompt.consent_id
            tables.end(execute, status.prompt.consent_id, "withdrawn")
        return None

    def _raise(self, execute: Execute, request: Request, live: Sequence[Prompt]) -> str:
        prompt, lasts = request.prompt, request.terms.lasts
        most = MOST_LASTING if lasts else MOST_PENDING
        if sum(it.operator == prompt.operator and it.lasts == lasts for it in live) >= most:
            raise TooManyPrompts(
                f"{prompt.operator} already has {most} prompts pending; try again once some are answered"
            )
        self._open(execute, prompt, request.shown_text)
        terms = msgspec.json.encode(request.terms).decode(), request.call_digest if lasts else None
        execute(f"INSERT INTO prompt_terms VALUES ({_marks(12)})", (*_columns(prompt), *terms))
        return prompt.consent_id

    def _open(self, execute: Execute, prompt: Prompt, arguments: str) -> None:
        held = self._host, os.getpid(), time.time() + _SILENCE_SECONDS
        holder = ("", 0, prompt.expires_at) if prompt.lasts else held
        execute(f"INSERT INTO prompts VALUES ({_marks(13)})", (*_columns(prompt), *holder))
        execute("INSERT INTO prompt_arguments VALUES (?, ?)", (prompt.consent_id, arguments))

    def is_open(self, consent_id: str) -> bool:
        """Cheap enough to poll."""
        return bool(self._database.query("SELECT 1 FROM prompts WHERE consent_id = ?", (consent_id,)))

    def keep_alive(self, consent_id: str) -> None:
        sql = "UPDATE prompts SET alive_until = ? WHERE consent_id = ?"
        self._database.query(sql, (time.time() + _SILENCE_SECONDS, consent_id))

    def time_out(self, consent_id: str) -> None:
        """No answer is taken after this. One that came before stands."""
        with self._database.transaction(_LOCK) as execute:
            tables.erase(execute, consent_id)

    def leave(self, consent_id: str, run_id: str) -> None:
        """The run no longer waits for this lasting prompt, which stays."""
        with self._database.transaction(_LOCK) as execute:
            self._sweep(execute)
            _note_run(execute, consent_id, run_id, has_left=True)

    def claim(self, consent_id: str, request: Request, call_id: str) -> PromptStatus | None:
        """Spends the approval on this call if it meets the request's terms, and else withdraws it.

        The call may run only if the status that comes back names it.
        """
        with self._database.transaction(_LOCK) as execute:
            status = self._status(execute, consent_id)
            if status is None or status.state != "approved":
                return status
            if not _satisfies(status, request):
                tables.end(execute, consent_id, "withdrawn")
                return replace(status, state="withdrawn")
            is_ours = tables.end(execute, consent_id, "used", call_id)
            return replace(status, state="used", call_id=call_id if is_ours else None)

    def report(self, consent_id: str, call_id: str, decision: str, outcome: str | None = None) -> None:
        """Tells those who approved what then happened to the call."""
        sql = "UPDATE prompt_endings SET decision = ?, outcome = ? WHERE consent_id = ? AND call_id = ?"
        self._database.query(sql, (decision, outcome, consent_id, call_id))

    def withdraw(self, consent_id: str, *, lifts_denial: bool = False) -> bool:
        """Ends a prompt, or an approval that is not used yet. False if there was nothing to end."""
        with self._database.transaction(_LOCK) as execute:
            status = self._status(execute, consent_id)
            if status is None or (status.state == "denied" and not lifts_denial):
                return False
            return tables.end(execute, consent_id, "withdrawn")

    # For whoever looks.

    def pending(self) -> list[Prompt]:
        """Oldest first. Cheap enough to poll."""
        self.restore()
        live, over = tables.open_prompts(self._database.query, self._rights, self._host)
        if not over:
            return live
        with self._database.transaction(_LOCK) as execute:
            return self._sweep(execute)

    def arguments(self, consent_id: str) -> str | None:
        """As JSON text, whole, with secrets masked. None once the prompt has ended."""
        rows = self._database.query("SELECT arguments FROM prompt_arguments WHERE consent_id = ?", (consent_id,))
        return str(rows[0][0]) if rows else None

    def find(self, consent_id: str) -> Prompt:
        """A prompt that can still be answered."""
        return self._among(self.pending(), consent_id, self._database.query)

    def status(self, consent_id: str) -> PromptStatus | None:
        """Known until a week after the prompt's expiry."""
        return self._status(self._database.query, consent_id)

    def of_run(self, run_id: str) -> list[PromptStatus]:
        """The lasting prompts that the run has raised or joined, oldest first."""
        where = "consent_id IN (SELECT consent_id FROM prompt_runs WHERE run_id = ?)"
        return tables.statuses(self._database.query, self._rights, where, run_id)

    def lasting(self, lately: float = 0.0) -> list[PromptStatus]:
        """The lasting prompts whose `wait` is not over, or was not `lately` seconds ago."""
        where = "call_digest IS NOT NULL AND expires_at > ?"
        return tables.statuses(self._database.query, self._rights, where, time.time() - lately)

    def allowances(self) -> list[Allowance]:
        return tables.allowances(self._database.query, self._rights)

    # For the person who answers. The caller has checked that person's rights over the agent.

    def answer(self, consent_id: str, choice: Choice, by: str, *, authenticated: bool = False) -> Prompt:
        """A denial settles the prompt, and so does the approval that completes its quorum."""
        with self._database.transaction(_LOCK) as execute:
            prompt = self._among(tables.open_prompts(execute, self._rights, self._host)[0], consent_id, execute)
            shown = exact_json.decode(self.arguments(consent_id) or "{}")
            vote = Vote(by, choice, authenticated, time.time(), prompt.digest_with(shown))
            self._check(prompt, vote)
            if prompt.terms:
                execute("DELETE FROM prompt_votes WHERE consent_id = ? AND voter = ?", (consent_id, by))
                row = consent_id, by, choice, int(authenticated), vote.at, vote.seen
                execute(f"INSERT INTO prompt_votes VALUES ({_marks(6)})", row)
            if prompt.terms and choice == "allow_for_session":
                if (coverage := prompt.coverage(shown)) is None:
                    raise InputError("this call cannot be allowed for the session; answer allow or deny")
                given = by, int(authenticated), vote.at, msgspec.json.encode(coverage).decode()
                execute(f"INSERT INTO prompt_allowances VALUES ({_marks(11)})", (consent_id, *prompt.scope, *given))
                # A host of the first release would read that answer as covering any arguments.
                choice = "allow"
            if allows(choice) and authenticated:
                prompt = replace(prompt, approvers=(*prompt.approvers, by))
            if not allows(choice) or is_met(prompt.panels, prompt.approvers):
                execute(f"INSERT INTO answers VALUES ({_marks(10)})", (consent_id, *prompt.scope, choice, by, vote.at))
                tables.erase(execute, consent_id)
            tables.forget_old(execute)
        with suppress(GrantgateError):
            self.restore()
        return prompt

    def _check(self, prompt: Prompt, vote: Vote) -> None:
        needs = " and ".join(map(describe, prompt.panels))
        if prompt.panels and not vote.authenticated:
            raise MayNotAnswer(f"this call needs {needs}; set GRANTGATE_OPERATOR_TOKEN to your token to answer it")
        if not vote.approves:
            return
        if not self._rights.hold(vote.by, vote.authenticated, vote.at):
            raise MayNotAnswer(f"{vote.by} is revoked, or no operator here; have another operator answer")
        if prompt.panels and not any(counted(panel, [vote.by]) for panel in prompt.panels):
            raise MayNotAnswer(f"{vote.by} cannot approve this call; ask {needs}")
        if earlier := next((name for name in prompt.approvers if loose(name) == loose(vote.by)), None):
            raise AlreadyAnswered(f"{earlier} has approved already; ask another, since this call needs {needs}", prompt)

    def end_allowance(self, consent_id: str) -> bool:
        sql = "DELETE FROM prompt_allowances WHERE consent_id = ? RETURNING 1"
        with self._database.transaction(_LOCK) as execute:
            return _is_id(consent_id) and bool(execute(sql, (consent_id,)))

    def strike_lapsed(self) -> None:
        """Removes the unused approvals and the allowances of this home's revoked operators, for all hosts to see."""
        with self._database.transaction(_LOCK) as execute:
            unused = execute(
                "SELECT consent_id, voter, authenticated, voted_at FROM prompt_votes WHERE choice LIKE 'allow%'"
                " AND consent_id NOT IN (SELECT consent_id FROM prompt_endings)",
                (),
            )
            for consent_id, by, authenticated, at in unused:
                if not self._rights.hold(by, bool(authenticated), at):
                    # Not deleted: an answer without any vote is one from the first release's console.
                    sql = "UPDATE prompt_votes SET choice = 'struck' WHERE consent_id = ? AND voter = ?"
                    execute(sql, (consent_id, by))
            in_force = {it.consent_id for it in tables.allowances(execute, self._rights)}
            for (consent_id,) in execute("SELECT consent_id FROM prompt_allowances", ()):
                if consent_id not in in_force:
                    execute("DELETE FROM prompt_allowances WHERE consent_id = ?", (consent_id,))

    def _status(self, execute: Execute, consent_id: str) -> PromptStatus | None:
        found = tables.statuses(execute, self._rights, "consent_id = ?", consent_id) if _is_id(consent_id) else []
        return found[0] if found else None

    def _among(self, prompts: Sequence[Prompt], consent_id: str, execute: Execute) -> Prompt:
        for prompt in prompts:
            if prompt.consent_id == consent_id:
                return prompt
        if (status := self._status(execute, consent_id)) and status.choice:
            message = f"{', '.join(status.by)} already answered {status.choice}; the first answer stands"
            raise AlreadyAnswered(message, status.prompt)
        raise NoSuchPrompt

    def _sweep(self, execute: Execute) -> list[Prompt]:
        live, over = tables.open_prompts(execute, self._rights, self._host)
        for consent_id in over:
            tables.erase(execute, consent_id)
        return live


def _columns(prompt: Prompt) -> tuple[object, ...]:
    return prompt.consent_id, *prompt.scope, prompt.asked_by, prompt.created_at, prompt.expires_at


def _satisfies(status: PromptStatus, request: Request) -> bool:
    """Whether the operators who still have their rights approved this very call, in time, and are enough."""
    seen = request.prompt.digest_with(request.shown)
    votes = [vote for vote in status.votes if vote.approves and vote.seen == seen]
    if not votes:
        # The first release's console casts none, and knows nothing of approvers or of lasting.
        return not (status.votes or request.terms.panels or status.prompt.lasts)
    began = min(status.prompt.created_at, votes[0].at)
    if status.prompt.lasts and request.wait is not None and time.time() >= began + request.wait:
        return False
    return is_met(request.terms.panels, [vote.by for vote in votes if vote.authenticated])


def _note_run(execute: Execute, consent_id: str, run_id: str, *, has_left: bool) -> None:
    execute("INSERT INTO prompt_runs VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (consent_id, run_id, int(has_left)))


def _local_database(home: Home) -> LocalDatabase:
    additions = f"{APPROVALS}; {KEPT}"
    return LocalDatabase(home, CONSENT_FILE, f"{TABLES}; {KEPT}", erasable=True, disposable=True, additions=additions)


def sweep_local_prompts(home: Home) -> None:
    """Erases the arguments that a killed gate, or a prompt that nobody answered, left behind."""
    if (home.path / CONSENT_FILE).exists():
        with closing(Broker(database := _local_database(home), Rights(home, knows_all=True))) as broker:
            broker.pending()
            KeptArguments(database).erase_expired()


def restore_shared_prompts(location: StoreLocation) -> None:
    """As `Broker.restore`, for a home that may never have raised a prompt."""
    if location.is_remote and (location.home.path / CONSENT_FILE).exists():
        with closing(Broker.open(location)) as broker:
            broker.restore()
