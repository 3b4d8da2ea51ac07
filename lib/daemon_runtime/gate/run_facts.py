"""Gives a decision what it needs to know of the run so far, and notes what a call adds to that."""

import time

from daemon_runtime.base.redaction import shorten
from daemon_runtime.home import Home
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.decider import Decider
from daemon_runtime.runs.state import RunState
from daemon_runtime.store.schemas import name_digest


class RunFacts:
    """Each method raises StoreError where the run's state cannot be read or written."""

    def __init__(self, home: Home) -> None:
        self._state = RunState(home)

    def complete(self, call: Call, decider: Decider) -> None:
        if decider.reads_marks:
            call.marks = self._state.marks(_run_of(decider))
        if call.subagents is None and call.use_id and decider.held.subagents:
            call.subagents = self._state.caller(_run_of(decider), call.use_id)

    def mark(self, call: Call, call_id: str, names: tuple[str, ...], decider: Decider) -> None:
        self._state.mark(_run_of(decider), names, f"{shorten(call.label, 100)} (call {call_id})", time.time())

    def note_caller(self, use_id: str, subagents: tuple[str, ...], decider: Decider) -> None:
        """For a call that a proxy is about to get."""
        self._state.note_caller(_run_of(decider), use_id, subagents, time.time())

    def close(self) -> None:
        self._state.close()


def _run_of(decider: Decider) -> str:
    return name_digest(decider.policy.identity.subject or "", decider.policy.identity.run_id)
