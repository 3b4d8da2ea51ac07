"""What one caller holds at one moment: its grants and roles, sorted into what permits and what only restricts."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from math import inf

from daemon_runtime.policy.entries import SET_ASIDE, Entry, EntryIndex
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.reach import Reach
from daemon_runtime.policy.role import Permissions, Subagent
from daemon_runtime.policy.subject import SubjectPolicy, subject_problem
from daemon_runtime.policy.value_tests import Inside

_REMEDIES = {
    "suspended": "an operator can run `grantgate grant restore`",
    "revoked": "an operator must write a new grant",
    "expired": "an operator can apply it again with a later `expires_at`",
}


class Holdings:
    def __init__(self, policy: SubjectPolicy, now: float) -> None:
        self._policy, self._now = policy, now
        self.counted = [grant for grant in policy.grants if policy.identity.grant_id in (None, grant.grant_id)]
        self.live = [grant for grant in self.counted if policy.state_of(grant, now) == "active"]
        self.obstacle = self._find_obstacle()
        """The code and reason for which steps 1 to 3 deny every call, if any."""
        self.reach: list[Reach] = []
        self.ended_reach: list[Reach] = []
        permitting: list[Entry] = []
        denying: list[Entry] = []
        self.subagents: list[tuple[AgentGrant, bool, Mapping[str, Subagent]]] = []
        """Each `subagents` field, with its grant and whether that is live."""
        live_ids = {grant.grant_id for grant in self.live}
        for grant, role, permissions in self._sources():
            state, is_live = grant.state(now), grant.grant_id in live_ids
            ended = "" if state == "active" else state
            if not is_live and policy.state_of(grant, now) == "active":
                # A wrapped config keeps its GRANT_ID, which must not shed the cap of a grant that is added later.
                ended = SET_ASIDE
            # A live grant that is tied to another key says nothing but its denies.
            if is_live or ended:
                permitting += (
                    Entry(it, grant.grant_id, role, ended)
                    for it in (*permissions.capabilities, *permissions.temporary)
                    if it.kind
                )
                if permissions.subagents is not None:
                    self.subagents.append((grant, is_live, permissions.subagents))
            denying += (Entry(it, grant.grant_id, role, ended) for it in permissions.deny)
            reach = permissions.reach if is_live or ended else Reach(deny=permissions.reach.deny)
            (self.reach if is_live else self.ended_reach).append(reach)
        self.capabilities = EntryIndex(it for it in permitting if now < it.capability.expires_at)
        self.denials = EntryIndex(it for it in denying if now < it.capability.expires_at)
        self.marking = EntryIndex(it for it in self.capabilities.entries if "marks" in it.capability.entry)
        self.states_reach = any(reach != Reach() for reach in self.reach)
        self.denies_files = any(reach.deny for reach in (*self.reach, *self.ended_reach))
        ends = [policy.identity.expires_at, *(grant.expires_at or inf for grant in policy.grants)]
        ends += (entry.capability.expires_at for entry in (*permitting, *denying))
        self.valid_until = min((end for end in ends if end > now), default=inf)

    def _sources(self) -> Iterator[tuple[AgentGrant, str, Permissions]]:
        for grant in self._policy.grants:
            yield grant, "", grant.permissions
            for name in grant.roles:
                if role := self._policy.roles.get(name):
                    yield grant, name, role.permissions_for(grant.recipients)

    @cached_property
    def reads_marks(self) -> bool:
        consents = (entry.capability.consent for entry in self.capabilities.entries)
        return any(entry.capability.after for entry in self.denials.entries) or any(it and it.after for it in consents)

    @cached_property
    def shares_budgets(self) -> bool:
        return any(limit.purse.role for entry in self.capabilities.entries for limit in entry.capability.limits)

    @cached_property
    def builtins(self) -> dict[str, list[str]]:
        """The built-ins that live entries permit, or `*`, each with the folders of its `paths_` constraints."""
        found: dict[str, list[str]] = {}
        for entry in self.capabilities.entries:
            capability = entry.capability
            if capability.kind == "builtin" and not (entry.ended or capability.problem):
                tests = (check.test for check in capability.constraints.checks)
                folders = [folder for test in tests if isinstance(test, Inside) for folder in test.folders]
                found.setdefault(capability.name, []).extend(folders)
        return found

    def _find_obstacle(self) -> tuple[str, str] | None:
        # 1. Policy at hand.
        if self._policy.unavailable:
            return "no_policy", self._policy.unavailable
        if frozen := next((row for row in self._policy.acl if row.freeze), None):
            return "frozen", f"this agent is frozen ({frozen.freeze}); an operator can run `grantgate unfreeze`"
        return self._identity_obstacle() or self._status_obstacle()

    def _identity_obstacle(self) -> tuple[str, str] | None:
        # 2.
        policy, identity = self._policy, self._policy.identity
        if policy.near_subject is not None:
            return "near_subject", (
                f"this subject has no grant, and is close to `{policy.near_subject}`, which is restricted;"
                " set AGENT_SUB to exactly the subject of its grant, or give this one a grant"
            )
        if identity.subject is not None and (problem := subject_problem(identity.subject)):
            return "bad_identity", problem
        if identity.refusal:
            return identity.refusal_code, identity.refusal
        if self._now >= identity.expires_at:
            return "bad_token", "the run token has expired; dispatch the agent again"
        if identity.grant_id and not self.counted:
            owner = identity.subject or "a caller without AGENT_SUB"
            return (
                "wrong_grant",
                f"GRANT_ID {identity.grant_id} is not a grant of {owner}; take one from `grantgate grant list`",
            )
        if identity.subject is None and (policy.anyone_enforced or policy.default_ended):
            return "no_identity", "AGENT_SUB is not set and this store enforces grants; set AGENT_SUB"
        return None

    def _status_obstacle(self) -> tuple[str, str] | None:
        # 3.
        policy, subject = self._policy, self._policy.identity.subject
        if self.counted and not self.live:
            grant = self.counted[0]
            state = policy.state_of(grant, self._now)
            remedy = _REMEDIES.get(state) or grant.problem or "see `grantgate key list` and `grantgate grant show`"
            return "wrong_key" if state.startswith("bound") else state, f"the grant of {subject} is {state}; {remedy}"
        # What cannot be read may have held a deny.
        for grant in policy.grants:
            if grant.problem:
                return "unreadable", f"the grant {grant.grant_id} of {subject} is unreadable; {grant.problem}"
            for name in grant.named_roles:
                if (role := policy.roles.get(name)) is None:
                    remedy = "an operator can apply it, or take it out of `roles`"
                    return (
                        "missing_role",
                        f"the grant {grant.grant_id} names the role `{name}`, which is missing; {remedy}",
                    )
                if role.problem:
                    return "unreadable", f"the role `{name}` of {subject} is unreadable; {role.problem}"
        return None
