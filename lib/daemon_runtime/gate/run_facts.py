"""Gives a decision what it needs to know of the run so far, and notes what a call adds to that."""

import os
import time
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from daemon_runtime.base.redaction import shorten
from daemon_runtime.identity.claim import Claim
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.narrowing import DEFAULT_SUBAGENT
from daemon_runtime.runs.client import client_process
from daemon_runtime.runs.state import Chain, RunState
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.schemas import name_digest

if TYPE_CHECKING:
    from daemon_runtime.runs.shared import SharedMarks


class RunFacts:
    """Each method raises StoreError where the run's state cannot be read or written."""

    def __init__(self, location: StoreLocation, claim: Claim) -> None:
        self._location, self._state = location, RunState(location.home)
        self._client = client_process() if claim.by_hand else None
        self._is_at_gateway = claim.token_only

    @cached_property
    def _shared(self) -> "SharedMarks | None":
        if not (self._is_at_gateway and self._location.is_remote):
            return None
        from daemon_runtime.runs.shared import SharedMarks

        return SharedMarks.open(self._location)

    def _scopes(self, decider: Decider, call: Call) -> list[str]:
        """Started by hand, each process has a run of its own. They share a client, and a session across a resume."""
        names = [decider.policy.identity.run_id]
        if self._client:
            session = call.session_id or os.environ.get("CLAUDE_CODE_SESSION_ID")
            names = [f"client {self._client}", *([session_name(session)] if session else [])]
        return [name_digest(decider.policy.identity.subject or "", name) for name in names]

    def complete(self, call: Call, decider: Decider) -> None:
        scopes, now = self._scopes(decider, call), time.time()
        if decider.reads_marks:
            call.marks = own = {name: by for scope in scopes for name, by in self._state.marks(scope, now).items()}
            if shared := self._shared:
                from daemon_runtime.runs.shared import LazyMarks

                call.marks = LazyMarks(lambda: shared.of_run(scopes[0]) | own)
        use_id = call.use_id or (call.kind == "resource" and resource_use(call.name))
        if call.subagents is None and use_id:
            call.subagents = self._state.caller(scopes[0], use_id)

    def mark(self, call: Call, call_id: str, names: tuple[str, ...], decider: Decider) -> None:
        for scope in self._scopes(decider, call):
            set_by = f"{shorten(call.label, 100)} (call {call_id})"
            self._state.mark(scope, names, set_by, time.time())
            if self._shared:
                self._shared.add(scope, dict.fromkeys(names, set_by))

    def follow(self, continues: Sequence[str], joins: Sequence[str], decider: Decider) -> None:
        """The run takes over the marks of the conversations that it `continues`, and lends its own to the `joins`."""
        identity, now = decider.policy.identity, time.time()
        scope = partial(name_digest, identity.subject or "")
        # Most agents have no marks, and their runs start without asking the store.
        has_marks = decider.reads_marks or any(
            it.held.marking.entries for it in (decider, *decider.narrowing.all_deciders)
        )
        run, shared = scope(identity.run_id), self._shared if has_marks else None
        for conversation in map(scope, continues):
            marks = self._state.marks(conversation, now)
            if shared:
                marks |= shared.of_conversation(conversation)
                shared.add(run, marks)
            for name, set_by in marks.items():
                self._state.mark(run, [name], set_by, now)
        self._state.join(run, map(scope, joins), now)
        if shared:
            for conversation in map(scope, joins):
                shared.join(run, conversation)

    def chain_of(self, call: Call, agent_id: str, kind: str, decider: Decider) -> Chain | None:
        """Of the sub-agent that a hook names. None if no allowed call started it."""
        return self._state.chain_of(self._scopes(decider, call)[0], agent_id, kind, time.time())

    def note_start(self, call: Call, decider: Decider) -> None:
        """For an allowed call of Agent."""
        kind = str(call.arguments.get("subagent_type") or DEFAULT_SUBAGENT)
        self._state.note_start(self._scopes(decider, call)[0], call.subagents or (), kind, time.time())

    def note_caller(self, call: Call, use_id: str, decider: Decider) -> None:
        """For a call that a proxy is about to get."""
        if call.subagents is not None:
            self._state.note_caller(self._scopes(decider, call)[0], use_id, call.subagents, time.time())

    def close(self) -> None:
        self._state.close()
        if shared := vars(self).get("_shared"):
            shared.close()


def session_name(session_id: object) -> str:
    return f"session {session_id!a}"


def resource_use(uri: object) -> str:
    """The client gives a proxy no id with a read, so all of a run's reads of one resource count as one use."""
    return name_digest("resource", ascii(uri))
