"""Which recent calls ran, and would be denied under a plan."""

import time
from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from daemon_runtime.admin.grants.registry import StoredGrant
from daemon_runtime.admin.grants.review import Review
from daemon_runtime.admin.history.policy_state import PolicyState
from daemon_runtime.admin.migration.fleet import Fleet
from daemon_runtime.admin.migration.replay import Breakage, Replay
from daemon_runtime.admin.pins import local_pins
from daemon_runtime.admin.policy_reader import PolicyReader
from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.grant import Mode
from daemon_runtime.policy.subject import Identity
from daemon_runtime.store.protocol import EntityStore

RECENT = "7d"


class _PlannedFleet(Fleet):
    """Each agent in its own mode, under a policy that no record has witnessed. It reads only the agents that called."""

    def __init__(self, store: EntityStore, state: PolicyState) -> None:
        self.store, self.table, self.now = store, state, time.time()
        self._policies = PolicyReader(state)
        self._pins = local_pins(store.location)

    def mode(self, agent: str) -> Mode:
        return "enforced"  # So that a replay sets no denial aside.

    def grants(self, agent: str) -> list[StoredGrant]:
        return []

    def decider(self, identity: Identity, mode: Mode = "enforced") -> Decider:
        policy = self._policies.read(identity)
        # A record names no issuer. A freeze would hide what the change does once it is lifted.
        grants = [replace(grant, match_iss=None) for grant in policy.grants]
        return Decider(
            replace(policy, grants=grants, acl=[it for it in policy.acl if not it.freeze]), self.now, resolve_path
        )


class _FullReplay(Replay):
    denied_already_codes = ()


def newly_denied(review: Review, since: str) -> list[Breakage]:
    """The most frequent first. What the present policy denies as well is left out."""
    plan, changes = review.plan, review.changes.values()

    def breakages(state: PolicyState, agents: Collection[str | None] | None) -> list[Breakage]:
        tallies = _FullReplay(_PlannedFleet(plan.store, state), agents).run(since).tallies
        return [breakage for tally in tallies.values() for breakage in tally.breakages.values()]

    reached = None if any(it.kind == "acl" for it in changes) else {agent for it in changes for agent in it.agents}
    if reached == set() or not (after := breakages(plan.after, reached)):
        return []
    before = breakages(plan.before, {it.agent_sub for it in after})
    same = {(it.agent_sub, it.op, it.reason): it.calls for it in before}
    added: Counter[object] = Counter()
    for sign, side in ((1, after), (-1, before)):
        for it in side:
            added[it.agent_sub, it.op, it.verdict] += sign * it.calls
    found = (replace(it, calls=it.calls - same.get((it.agent_sub, it.op, it.reason), 0)) for it in after)
    return sorted(
        (it for it in found if it.calls > 0 < added[it.agent_sub, it.op, it.verdict]), key=lambda it: -it.calls
    )
