"""The prompts of every gate on a host, or on all hosts where the store shares them. It needs no daemon.

A gate asks, polls and ends its prompt; anyone who may answers it. Answers are rows of their own, so that a database
role can be let ask and not answer. The arguments are erased as soon as a prompt ends.
"""

import os
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any, Literal

from msgspec import Struct

from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.redaction import mask_keys
from daemon_runtime.database import Database, Execute, LocalDatabase
from daemon_runtime.home import Home
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.subject import Identity
from daemon_runtime.store.backends import open_shared
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.shared_tables import PROMPTS

Choice = Literal["allow", "allow_for_session", "deny", "deny_forever"]
CHOICES: tuple[Choice, ...] = ("allow", "allow_for_session", "deny", "deny_forever")

MOST_PENDING = 16
SESSION_SECONDS = 3600
# A prompt whose gate has not shown itself for this long is withdrawn.
_SILENCE_SECONDS = 5.0
# Every list of prompts carries their names, many times a second.
_LONGEST_LABEL = 4096
# A time that a date can still be made of, however long the timeout is set.
_LATEST = 2e11
_FILE = "consent.db"
_LOCK = "consent"

TABLES = PROMPTS
_SCOPE = "operator, agent_sub, run_id, kind, mcp_server, tool_name"
_PROMPT = f"consent_id, {_SCOPE}, asked_by, created_at, expires_at"
_ANSWER = "SELECT choice, answered_by, operator, agent_sub FROM answers WHERE consent_id = ?"


class Prompt(Struct, frozen=True):
    consent_id: str
    operator: str
    agent_sub: str
    run_id: str
    kind: str
    mcp_server: str
    tool_name: str
    asked_by: str
    """`grant` or `server`."""
    created_at: float
    expires_at: float

    @property
    def label(self) -> str:
        return f"{self.mcp_server}:{self.tool_name}"


class Answer(Struct, frozen=True):
    choice: str
    by: str


class TooManyPrompts(GrantgateError):
    pass


class NoSuchPrompt(GrantgateError):
    """It never existed, or it ended unanswered."""

    def __init__(self) -> None:
        super().__init__(
            "no such prompt is pending: it may have timed out or been withdrawn; see `grantgate consent list`"
        )


class AlreadyAnswered(GrantgateError):
    def __init__(self, choice: str, by: str, operator: str, agent_sub: str) -> None:
        super().__init__(f"{by} already answered {choice}; the first answer stands")
        self.operator, self.agent_sub = operator, agent_sub


def _host() -> str:
    """Within one of these, a process id names one process."""
    namespace = "/proc/self/ns/pid"
    return f"{os.uname().nodename}:{os.stat(namespace).st_ino if os.path.exists(namespace) else ''}"


def _is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _scope(identity: Identity, call: Call) -> tuple[str, ...]:
    return identity.operator, identity.subject or "", identity.run_id, call.kind, call.server, call.name


class Broker:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._host = _host()

    @classmethod
    def open(cls, location: StoreLocation) -> "Broker":
        return cls(open_shared(location) or _local(location.home))

    def close(self) -> None:
        self._database.close()

    # For the gate that asks.

    def standing(self, identity: Identity, call: Call) -> Answer | None:
        """An allow-for-session that covers the call."""
        now = time.time()
        rows = self._database.query(
            f"SELECT choice, answered_by FROM answers WHERE ({_SCOPE}) = (?, ?, ?, ?, ?, ?)"
            " AND choice = 'allow_for_session' AND answered_at > ? AND answered_at < ?",
            (*_scope(identity, call), now - SESSION_SECONDS, now + _SILENCE_SECONDS),
        )
        return Answer(*rows[0]) if rows else None

    def ask(self, identity: Identity, call: Call, timeout: float, asked_by: str) -> str:
        if len(call.label) > _LONGEST_LABEL:
            raise InputError(f"its name is too long to show; use one of at most {_LONGEST_LABEL} characters")
        if exact_json.is_too_deep(call.arguments):
            raise InputError("its arguments are nested too deeply to show; flatten them")
        consent_id, arguments = os.urandom(8).hex(), exact_json.encode(mask_keys(call.arguments)).decode()
        with self._database.transaction(_LOCK) as execute:
            if sum(prompt.operator == identity.operator for prompt in self._sweep(execute)) >= MOST_PENDING:
                raise TooManyPrompts(
                    f"{identity.operator} already has {MOST_PENDING} prompts pending; try again once some are answered"
                )
            now = time.time()
            row = (consent_id, *_scope(identity, call), asked_by, now, min(now + timeout, _LATEST))
            execute(
                f"INSERT INTO prompts VALUES ({', '.join('?' * 13)})",
                (*row, self._host, os.getpid(), now + _SILENCE_SECONDS),
            )
            execute("INSERT INTO prompt_arguments VALUES (?, ?)", (consent_id, arguments))
        return consent_id

    def answer_to(self, consent_id: str) -> Answer | None:
        rows = self._database.query(_ANSWER, (consent_id,))
        return Answer(*rows[0][:2]) if rows else None

    def keep_alive(self, consent_id: str) -> bool:
        """False if the prompt has ended."""
        sql = "UPDATE prompts SET alive_until = ? WHERE consent_id = ? RETURNING 1"
        return bool(self._database.query(sql, (time.time() + _SILENCE_SECONDS, consent_id)))

    def end(self, consent_id: str) -> Answer | None:
        """No answer is taken after this. Returns the one that came before."""
        with self._database.transaction(_LOCK) as execute:
            _erase(execute, consent_id)
        return self.answer_to(consent_id)

    # For the person who answers.

    def pending(self) -> list[Prompt]:
        """Oldest first. Cheap enough to poll."""
        live, ended = self._sort(self._database.query)
        if not ended:
            return live
        with self._database.transaction(_LOCK) as execute:
            return self._sweep(execute)

    def arguments(self, consent_id: str) -> str | None:
        """As JSON text, whole, with the values of sensitive keys masked. None once the prompt has ended."""
        rows = self._database.query("SELECT arguments FROM prompt_arguments WHERE consent_id = ?", (consent_id,))
        return str(rows[0][0]) if rows else None

    def find(self, consent_id: str) -> Prompt:
        """A prompt that can still be answered."""
        return self._among(self.pending(), consent_id, self._database.query)

    def answer(self, consent_id: str, choice: Choice, by: str) -> Prompt:
        """The first answer wins. The caller has checked that `by` may answer."""
        with self._database.transaction(_LOCK) as execute:
            prompt = self._among(self._sort(execute)[0], consent_id, execute)
            now = time.time()
            execute(
                f"INSERT INTO answers SELECT consent_id, {_SCOPE}, ?, ?, ? FROM prompts WHERE consent_id = ?",
                (choice, by, now, consent_id),
            )
            _erase(execute, consent_id)
            execute("DELETE FROM answers WHERE answered_at < ?", (now - 2 * SESSION_SECONDS,))
        return prompt

    def _among(self, prompts: Sequence[Prompt], consent_id: str, execute: Execute) -> Prompt:
        for prompt in prompts:
            if prompt.consent_id == consent_id:
                return prompt
        # Text that we did not mint may hold what a database refuses, such as NUL.
        if consent_id.isalnum() and (rows := execute(_ANSWER, (consent_id,))):
            raise AlreadyAnswered(*rows[0])
        raise NoSuchPrompt

    def _sort(self, execute: Execute) -> tuple[list[Prompt], list[Prompt]]:
        """The live prompts, and those that timed out or whose gate is gone."""
        now = time.time()
        rows: list[Any] = execute(f"SELECT {_PROMPT}, host, pid, alive_until FROM prompts ORDER BY created_at", ())
        live: list[Prompt] = []
        ended: list[Prompt] = []
        for *fields, host, pid, alive_until in rows:
            prompt = Prompt(*fields)
            in_time = 0 < prompt.created_at <= prompt.expires_at <= _LATEST and now < min(
                prompt.expires_at, alive_until
            )
            over = not in_time or (host == self._host and _is_gone(pid))
            (ended if over else live).append(prompt)
        return live, ended

    def _sweep(self, execute: Execute) -> list[Prompt]:
        live, ended = self._sort(execute)
        for prompt in ended:
            _erase(execute, prompt.consent_id)
        return live


def _erase(execute: Execute, consent_id: str) -> None:
    execute("DELETE FROM prompt_arguments WHERE consent_id = ?", (consent_id,))
    execute("DELETE FROM prompts WHERE consent_id = ?", (consent_id,))


def _local(home: Home) -> Database:
    return LocalDatabase(home, _FILE, TABLES, erasable=True, disposable=True)


def sweep_local_prompts(home: Home) -> None:
    """Erases the arguments that a killed gate left behind."""
    if (home.path / _FILE).exists():
        with closing(Broker(_local(home))) as broker:
            broker.pending()
