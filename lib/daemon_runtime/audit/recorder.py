"""Turns decisions into records, and sees that they reach the disk and the store."""

import os
import threading
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from itertools import count
from typing import Any, Protocol

from msgspec.structs import replace

from daemon_runtime.audit.journal import Journal
from daemon_runtime.base.exact_json import canonical, encode
from daemon_runtime.base.redaction import shorten, summarize
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.consent import ConsentOutcome
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.decision import Decision
from daemon_runtime.policy.subject import Identity
from daemon_runtime.store.location import StoreLocation

OUTCOMES = ("ok", "error", "cancelled", "refused", "unknown")

_UPKEEP_SECONDS = 0.5
_LONGEST_NAME = 256
_LONGEST_REASON = 1024
_LONGEST_PATH = 4096


class KeepAlive(Protocol):
    """Keeps the process running that ships the journal."""

    def ensure_worker(self) -> bool: ...
    def close(self) -> None: ...


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


@lru_cache(maxsize=512)
def _shared_fields(identity: Identity, decision: Decision, kind: str, server: str, name: str) -> bytes:
    """What many calls have in common, encoded once, without its braces."""
    fields = {
        "agent_sub": identity.subject,
        "grant_id": decision.grant_id,
        "operator": identity.operator,
        "run_id": identity.run_id,
        "thumbprint": identity.thumbprint,
        "kind": kind,
        "mcp_server": server,
        "tool_name": shorten(name, _LONGEST_NAME),
        "mode": decision.mode,
        "result": "allowed" if decision.allowed else "denied",
        "decision": decision.code,
        "reason": shorten(decision.reason, _LONGEST_REASON),
        "ignored_keys": decision.ignored[:16] or None,
        "outcome": "unknown" if decision.allowed else None,
    }
    return encode(_present(fields))[1:-1]


class Recorder:
    """One journal, and the thread that syncs it and keeps a worker running. Many gates may share one."""

    def __init__(self, location: StoreLocation, worker: KeepAlive) -> None:
        self._location = location
        self._journal = Journal(location.home)
        self.worker = worker
        self._unconfined = location.environ.get("GRANTGATE_SANDBOX") == "off"
        self._pid = 0
        self._prefix = ""
        self._numbers = count(1)
        self._second = (-1, b"")
        self._closed = threading.Event()
        threading.Thread(target=self._keep_up, name="grantgate-upkeep", daemon=True).start()

    def new_call_id(self) -> str:
        if self._pid != os.getpid():
            self._prefix, self._pid = os.urandom(10).hex(), os.getpid()
        return f"{self._prefix}-{next(self._numbers)}"

    def decided(
        self,
        call_id: str,
        now: float,
        decider: Decider,
        call: Call,
        decision: Decision,
        consent: ConsentOutcome | None,
    ) -> None:
        """Raises RecordError; the call must then not run."""
        identity, arguments = decider.policy.identity, canonical(call.arguments)
        durable = decision.bill is not None
        if durable:
            decision = replace(decision, bill=None)
        shared = _shared_fields(identity, decision, call.kind, call.server, call.name[: 2 * _LONGEST_NAME + 1])
        if (call.workspace or self._unconfined) and (place := self._place(call)):
            shared += b"," + encode(place)[1:-1]
        if consent:
            shared += b"," + encode(_present(consent.fields()))[1:-1]
            durable = durable or (decision.allowed and decision.code != "pre_approved")
        second, second_text = self._second
        if second != int(now):
            second, second_text = self._second = int(now), format_time(int(now))[:20].encode()
        record = b'{"call_id":"%b","observed_at":"%b%06dZ",%b,"args_digest":"%b","args_summary":%b}' % (
            call_id.encode(),
            second_text,
            (now - second) * 1e6,
            shared,
            sha256(arguments).hexdigest().encode(),
            encode(summarize(call.arguments, arguments).text),
        )
        self._journal.append(record, durable)

    def _place(self, call: Call) -> dict[str, Any]:
        """Where the call ran, so that a replay can judge its files."""
        workspace = call.workspace
        paths = {"folder": workspace.folder} if workspace else {}
        if workspace and call.cwd not in (None, workspace.folder):
            paths["cwd"] = str(call.cwd)
        place = {name: path[:_LONGEST_PATH].encode(errors="replace").decode() for name, path in paths.items() if path}
        return place | {"sandbox": "off"} if self._unconfined or (workspace and workspace.unconfined) else place

    def ended(self, call_id: str, outcome: str, latency_ms: float, result: object = None) -> None:
        """Anything but one of `OUTCOMES` is recorded as `error`: it may be an error's text, secrets and all."""
        if outcome not in OUTCOMES:
            import logging  # slow to load

            logging.getLogger(__name__).warning(
                "an outcome is recorded as `error`; pass one of %s", ", ".join(OUTCOMES)
            )
            outcome = "error"
        self._journal.append(
            encode({"call_id": call_id, "outcome": outcome, "latency_ms": int(latency_ms * 1e3) / 1e3})
        )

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
