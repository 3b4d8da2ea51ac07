"""Turns decisions into records, and sees that they reach the disk and the store."""

import os
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from itertools import count
from typing import Any, Literal, Protocol, get_args
from weakref import WeakKeyDictionary

from msgspec import EncodeError

from daemon_runtime.audit.digests import KEY_FILE, Bytes, DigestKey, policy_digest
from daemon_runtime.audit.journal import Journal
from daemon_runtime.base import environment
from daemon_runtime.base.errors import RecordError, StoreError
from daemon_runtime.base.exact_json import DECODE_ERRORS, canonical, encode
from daemon_runtime.base.redaction import SUMMARY_BYTES, shorten, summarize
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.consent import ConsentOutcome
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.decision import Decision
from daemon_runtime.policy.files import LONGEST_PATH
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import Record

Outcome = Literal["ok", "error", "cancelled", "refused", "unknown"]
OUTCOMES = get_args(Outcome)

_UPKEEP_SECONDS = 0.5
_LONGEST_NAME = 256
_LONGEST_REASON = 1024
_LONGEST_ONLY = 2048
# W3C Trace Context. A later version may add fields, and ids of all zeros are not valid.
_TRACEPARENT = r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?=-|\Z)"

_CallerFields = frozenset[tuple[str, str]]


class KeepAlive(Protocol):
    """Keeps the process running that ships the journal."""

    def ensure_worker(self) -> bool: ...
    def close(self) -> None: ...


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _storable(text: str, limit: int) -> str:
    return text[:limit].encode(errors="replace").decode()


def _caller_fields(decider: Decider, context: Record) -> _CallerFields:
    policy, identity = decider.policy, decider.policy.identity
    fields = {
        "agent_sub": identity.subject,
        "operator": identity.operator,
        "run_id": identity.run_id,
        "thumbprint": identity.thumbprint,
        "only": identity.only and shorten(identity.only, _LONGEST_ONLY),
        "policy_digest": None if policy.unavailable else policy_digest(policy),
    }
    return frozenset((_present(fields) | context).items())


@lru_cache(maxsize=512)
def _shared_fields(
    caller: _CallerFields, kind: str, server: str, name: str, allowed: bool, code: str, reason: str, mode: str,
    grant_id: str | None,
) -> Record:  # fmt: skip
    """What many calls have in common, in the order of a line, with room for each one's id and time."""
    fields = {
        "call_id": "",
        "observed_at": "",
        **dict(sorted(caller)),
        "grant_id": grant_id,
        "kind": kind,
        "mcp_server": server,
        "tool_name": shorten(name, _LONGEST_NAME),
        "mode": mode,
        "result": "allowed" if allowed else "denied",
        "decision": code,
        "reason": shorten(reason, _LONGEST_REASON),
        "outcome": "unknown" if allowed else None,
    }
    return _present(fields)


def _context_fields(session_id: object, traceparent: object) -> Record:
    """What the client says of itself. Nothing is decided by it."""
    fields = {}
    if session_id and type(session_id) is str:
        fields["session_id"] = _storable(session_id, _LONGEST_NAME)
    if type(traceparent) is str and (found := re.match(_TRACEPARENT, traceparent.strip())):
        fields["traceparent"] = found[0]
    return fields


def _checked_names(decider: Decider, call: Call) -> Iterable[str]:
    # A call whose decision failed is recorded too.
    with suppress(Exception):
        for each in (decider, *decider.narrowing.all_deciders):
            for field in each.route(call.kind, call.server, call.name).fields:
                yield from (step for step in field.steps if type(step) is str)


def _warn(message: str) -> None:
    import logging  # slow to load

    logging.getLogger(__name__).warning(message)


class Recorder:
    """One journal, and the thread that syncs it and keeps a worker running. Many gates may share one."""

    def __init__(self, location: StoreLocation, worker: KeepAlive) -> None:
        self._location = location
        self._journal = Journal(location.home)
        self.worker = worker
        environ = location.environ
        self._unconfined = environ.get(environment.SANDBOX) == "off"
        # Claude Code names its session to the servers that it starts.
        self._context = _context_fields(environ.get("CLAUDE_CODE_SESSION_ID"), environ.get("TRACEPARENT"))
        self._callers: WeakKeyDictionary[Decider, _CallerFields] = WeakKeyDictionary()
        self._key: DigestKey | None = None
        self._pid = 0
        self._prefix = ""
        self._numbers = count(1)
        self._second = (-1, "")
        self._closed = threading.Event()
        threading.Thread(target=self._keep_up, name="grantgate-upkeep", daemon=True).start()

    def new_call_id(self) -> str:
        if self._pid != os.getpid():
            self._prefix, self._pid = os.urandom(10).hex(), os.getpid()
        return f"{self._prefix}-{next(self._numbers)}"

    def decided(
        self, call_id: str, now: float, decider: Decider, call: Call, decision: Decision, consent: ConsentOutcome | None
    ) -> None:
        """Raises RecordError; the call must then not run."""
        was_approved = consent is not None and decision.allowed and decision.code != "pre_approved"
        record = self.draft(call_id, now, decider, call, decision, consent)
        self._journal.append(record, durable=was_approved or decision.bill is not None)

    def draft(
        self, call_id: str, now: float, decider: Decider, call: Call, decision: Decision, consent: ConsentOutcome | None
    ) -> bytes:
        """The record, which is not appended. Raises RecordError."""
        if (caller := self._callers.get(decider)) is None:
            caller = self._callers[decider] = _caller_fields(decider, self._context)
        second, second_text = self._second
        if second != int(now):
            second, second_text = self._second = int(now), format_time(int(now))[:20]
        record = _shared_fields(
            caller, call.kind, call.server, call.name[: 2 * _LONGEST_NAME + 1],
            decision.allowed, decision.code, decision.reason, decision.mode, decision.grant_id,
        ).copy()  # fmt: skip
        record["call_id"], record["observed_at"] = call_id, f"{second_text}{int((now - second) * 1e6):06}Z"
        self._add_arguments(record, decider, call, decision)
        if decision.ignored:
            record["ignored_keys"] = decision.ignored[:16]
        if decision.marks:
            record["marks"] = decision.marks
        if call.subagents:
            record["subagent"] = _storable("/".join(call.subagents), _LONGEST_NAME)
        if call.session_id or call.traceparent:
            record |= _context_fields(call.session_id, call.traceparent)
        if call.workspace or call.unconfined or self._unconfined:
            record |= self._place(call)
        if consent:
            record |= _present(consent.fields())
        return encode(record)

    def _add_arguments(self, record: Record, decider: Decider, call: Call, decision: Decision) -> None:
        arguments = canonical(call.arguments)
        # Masks may be longer than what they hide, so even arguments that would fit can come to compete for room.
        first = set(_checked_names(decider, call)) if len(arguments) > SUMMARY_BYTES // 2 else ()
        summary = summarize(call.arguments, arguments, first)
        is_clean = not (summary.masked or summary.unread)
        record["args_digest"] = sha256(arguments).hexdigest() if is_clean else self._keyed(record["call_id"], arguments)
        record["args_summary"] = summary.text
        if decision.commands:
            from daemon_runtime.base.redaction.command_list import list_commands  # only a shell needs it

            line = call.arguments.get("command")
            line = line if type(line) is str else ""
            record["commands"] = list_commands(line, decision.commands, is_clean=is_clean)
            # A reason quotes one command alone, and so without the next one that shows it to hold a secret.
            for text in () if is_clean else decision.commands:
                if text and f"`{text}`" in record["reason"]:
                    record["reason"] = record["reason"].replace(f"`{text}`", f"`{list_commands(line, [text])[0]}`")

    def _keyed(self, call_id: str, data: Bytes) -> str:
        if self._key is None:
            try:
                self._key = DigestKey.read_or_make(self._location.home)
            except StoreError as error:
                raise RecordError(f"the call cannot be recorded: {error}") from error
            except OSError as error:
                raise RecordError(
                    f"the call cannot be recorded without {self._location.home.path / KEY_FILE} ({error.strerror});"
                    " free some space there, or let this user read and write it"
                ) from error
        return self._key.digest(call_id, data)

    def _place(self, call: Call) -> dict[str, Any]:
        """Where the call ran, so that a replay can judge its files."""
        workspace = call.workspace
        paths = {"folder": workspace.folder} if workspace else {}
        if workspace and call.cwd not in (None, workspace.folder):
            paths["cwd"] = str(call.cwd)
        place = {name: _storable(path, LONGEST_PATH) for name, path in paths.items() if path}
        unconfined = self._unconfined or call.unconfined or (workspace and workspace.unconfined)
        return place | {"sandbox": "off"} if unconfined else place

    def ended(self, call_id: str, outcome: str, latency_ms: float, result: object = None) -> None:
        """Anything but one of `OUTCOMES` is recorded as `error`: it may be an error's text, secrets and all.

        `result` is JSON values, or the bytes of their JSON. It is never searched, so its digest is always keyed.
        """
        if outcome not in OUTCOMES:
            _warn(f"an outcome is recorded as `error`; pass one of {', '.join(OUTCOMES)}")
            outcome = "error"
        record = {"call_id": call_id, "outcome": outcome, "latency_ms": int(latency_ms * 1e3) / 1e3}
        if result is not None:
            try:
                data = result if isinstance(result, Bytes) else canonical(result)
                record["result_digest"], record["result_bytes"] = self._keyed(call_id, data), len(data)
            except (TypeError, EncodeError, *DECODE_ERRORS):
                _warn("a result is left out of the record; pass JSON values, or the bytes of their JSON")
            except RecordError as error:
                _warn(f"a result is left out of the record, because {error}")
        self._journal.append(encode(record))

    def consented(self, call_id: str, consent: ConsentOutcome) -> None:
        """The answer to a question that the server asked in the middle of a call."""
        self._journal.append(encode({"call_id": call_id, **_present(consent.fields())}), durable=True)

    def _keep_up(self) -> None:
        while not self._closed.wait(_UPKEEP_SECONDS):
            with suppress(OSError):
                self._journal.sync()
            if (self._journal.has_records or self._location.is_remote) and not self._closed.is_set():
                self.worker.ensure_worker()

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._journal.close()
        if self._journal.has_records:
            self.worker.ensure_worker()
        self.worker.close()
