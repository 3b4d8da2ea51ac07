"""Looks at grants, and changes and records nothing. Code that goes on to run a tool uses `Gate`."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, Self

from msgspec.structs import replace

from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.budget.accounts import Spender
from daemon_runtime.budget.ledger import Ledger
from daemon_runtime.gate.live_policy import LivePolicy
from daemon_runtime.identity.claim import Claim
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.capability import parse_capability
from daemon_runtime.policy.constraints import parse_constraints
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.decision import Decision
from daemon_runtime.policy.grant import AgentGrant as AgentGrant
from daemon_runtime.policy.grant import Mode
from daemon_runtime.policy.value_tests import OneOf
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.location import locate
from daemon_runtime.store.protocol import EntityStore
from daemon_runtime.sync.keep_alive import WorkerKeepAlive
from daemon_runtime.sync.refresh import refresh

_WORKER_CHECK_SECONDS = 1.0


class _ToolConstraints(dict[str, Any]):
    """Reads as its entries' constraints, and is checked by the gate's own decision, which weighs each entry."""

    decider: Decider
    call: Call


def check_param_constraints(
    constraints: Mapping[str, Any] | None, params: Mapping[str, Any] | None
) -> tuple[bool, str]:
    """(True, "") or (False, how to mend the call). None, like {}, constrains nothing."""
    try:
        parsed = parse_constraints({} if constraints is None else constraints)
    except InputError as error:
        return False, f"the constraints are malformed: {error}"
    if params is not None and not isinstance(params, Mapping):
        return False, "send the arguments as an object"
    if isinstance(constraints, _ToolConstraints):
        decision = constraints.decider.decide(replace(constraints.call, arguments=dict(params or {})))
        return decision.allowed, "" if decision.allowed else decision.reason.removeprefix(f"{constraints.call.label}: ")
    failure = parsed.failure(dict(params or {}), None, resolve_path)
    return failure is None, failure or ""


class GrantChecker:
    """One subject's grants. Each answer follows the policy as it is at that moment."""

    def __init__(
        self, sub: str | None, store: EntityStore | None = None, *,
        environ: Mapping[str, str] = os.environ, claim: Claim | None = None,
    ) -> None:  # fmt: skip
        if claim is None:
            claim = Claim.from_environment(environ)
            # The environment's grant and token are those of the environment's subject.
            if claim.subject != sub:
                claim = Claim(subject=sub, operator=claim.operator)
        self.sub = sub
        self._store = store
        self._location = store.location if store else locate(environ)
        self._policy = LivePolicy(self._location, claim, creates=False)
        self._worker = WorkerKeepAlive(self._location)
        self._worker_checked_at = time.monotonic()

    def load(self) -> Self:
        """Fetches a remote store's policy. If that fails, the last good copy serves for as long as it may."""
        location = self._location
        if location.is_remote and location.has_credentials:
            with suppress(StoreError), ExitStack() as stack:
                refresh(self._store or stack.enter_context(closing(open_location(location))))
        return self

    def decider(self) -> Decider:
        # A checker that is kept for longer than one question keeps the worker running, and so its copy fresh.
        if self._location.is_remote and time.monotonic() - self._worker_checked_at > _WORKER_CHECK_SECONDS:
            if self._worker.ensure_worker():
                self.load()
            self._worker_checked_at = time.monotonic()
        return self._policy.current(time.time())

    @property
    def grants(self) -> list[AgentGrant]:
        return list(self.decider().counted)

    @property
    def mode(self) -> Mode:
        return self.decider().mode

    def is_active(self) -> bool:
        """Whether steps 1 to 3 hold. A subject without any grant is active, and permissive."""
        return self.decider().blocked is None

    def is_suspended(self) -> bool:
        decider = self.decider()
        return not decider.live and any(grant.status == "suspended" for grant in decider.counted)

    def is_revoked(self) -> bool:
        """Its key is revoked, or all of its grants are."""
        decider = self.decider()
        if decider.blocked and decider.blocked.code == "key_revoked":
            return True
        return bool(decider.counted) and all(grant.status == "revoked" for grant in decider.counted)

    def check_capability(self, op: str) -> bool:
        """For an op of ours, as `check_tool` answers. Any other op must be listed, once the subject has a grant."""
        decider = self.decider()
        asked = parse_capability({"op": op})
        if asked.kind:
            return self._constraints(decider, Call(asked.server, asked.name, {}, kind=asked.kind))[0]
        if decider.blocked or not decider.counted:
            return not decider.blocked and decider.mode != "enforced"
        return any(op in grant.ops for grant in decider.live)

    def check_tool(self, server: str, tool: str) -> tuple[bool, dict[str, Any] | None]:
        """(True, constraints to check), (True, None) where nothing is enforced, or (False, None).

        It says no where consent, limits or a deny with conditions apply: it can neither ask, spend nor see the call.
        """
        return self._constraints(self.decider(), Call(server, tool, {}))

    def _constraints(self, decider: Decider, call: Call) -> tuple[bool, dict[str, Any] | None]:
        route = decider.route(call.kind, call.server, call.name)
        if decider.narrowing.only or route.marking:
            return False, None
        if decider.mode == "shadow" or (route.settled and not route.denials):
            return route.settled is None or route.settled.allowed, None
        capabilities = [entry.capability for entry in route.all_entries]
        if route.denials or route.has_terms or any(it.problem or it.rules is not None for it in capabilities):
            return False, None
        constraints = _ToolConstraints()
        constraints.decider, constraints.call = decider, call
        # Never empty where anything is checked: a caller may skip an empty one.
        for entry in reversed(route.all_entries):
            constraints |= entry.capability.entry.get("param_constraints") or {}
            if constraints.get("to_allowlist") is True:
                test = next(it.test for it in entry.capability.constraints.checks if it.key == "to_allowlist")
                constraints["to_allowlist"] = list(test.listed) if isinstance(test, OneOf) else []
        return True, constraints

    def explain(self, call: Call, trace: list[str] | None = None) -> Decision:
        """What the gate would decide now, limits included. `asks` says that it would first ask a person."""
        decider = self.decider()
        decision = decider.decide(call, trace)
        if decision.bill is None:
            return decision
        with closing(Ledger.open(self._location)) as ledger:
            refusal = ledger.refusal(Spender.of(decider), decision.bill, time.time())
        return decision.past(refusal.limit, f"{call.label}: {refusal.reason}") if refusal else decision

    def close(self) -> None:
        self._policy.close()
        self._worker.close()

    def __del__(self) -> None:
        if hasattr(self, "_worker"):
            self.close()
