"""The decision: steps 1 to 6, and whether 7 and 8 are needed.

1. Policy at hand. 2. Identity. 3. Status. 4. ACL and pins. 5. Mode. 6. Capability.
7. Consent and 8. limits need a person and a ledger, so the gate takes them as the `Decision` says.
"""

import re
from collections.abc import Sequence
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.base.redaction import shorten
from daemon_runtime.policy.acl import escape_glob, matches, strongest
from daemon_runtime.policy.calls import Call, Kind, ResolvePath, ToolInfo
from daemon_runtime.policy.capability import Capability, starts_with_rule
from daemon_runtime.policy.fields import Unmet
from daemon_runtime.policy.grant import AgentGrant, Mode
from daemon_runtime.policy.limits import Charge
from daemon_runtime.policy.subject import SubjectPolicy, subject_problem

_CACHED_ROUTES = 4096
_LONGEST_CACHED_NAME = 512
_REMEDIES = {
    "suspended": "an operator can run `grantgate grant restore`",
    "revoked": "an operator must write a new grant",
    "expired": "an operator can apply it again with a later `expires_at`",
}


class Decision(Struct, frozen=True, gc=False):
    """One value feeds the denial text, the record and the console."""

    allowed: bool
    code: str
    reason: str
    mode: Mode
    grant_id: str | None = None
    asks: bool = False
    """A person must agree before the call runs."""
    charges: tuple[Charge, ...] = ()
    defers: bool = False
    """A shell command starts with a rule; the client's own rules must check the rest."""
    ignored: tuple[str, ...] = ()

    def denied(self, code: str, reason: str) -> "Decision":
        return Decision(False, code, reason, self.mode, self.grant_id, ignored=self.ignored)

    def without_charges(self) -> "Decision":
        return replace(self, charges=())

    def shadowed(self) -> "Decision":
        """What shadow mode makes of a denial or a question."""
        if not self.allowed:
            return replace(self, allowed=True, code="shadow_deny", reason=f"would be denied: {self.reason}")
        return replace(self, asks=False, code="shadow_ask", reason=f"would ask for consent: {self.reason}")


class Entry(Struct, frozen=True):
    capability: Capability
    granted: Decision


class Route(Struct, frozen=True):
    """All that can be said of one tool before its arguments are known."""

    settled: Decision | None = None
    entries: Sequence[Entry] = ()
    pre_approved_by: str | None = None
    """The ACL row that answers for a person."""
    pin: str | None = None
    needs_tool: bool = False
    """The decision depends on what the server says of the tool."""


class Decider:
    """Decides for one subject, under one version of the policy, until `valid_until`."""

    def __init__(self, policy: SubjectPolicy, now: float, resolve_path: ResolvePath) -> None:
        self.policy = policy
        self.mode = policy.mode
        self._resolve_path = resolve_path
        self._routes: dict[tuple[str, str, str], Route] = {}
        named = policy.identity.grant_id
        self.counted = [grant for grant in policy.grants if named in (None, grant.grant_id)]
        self.live = [grant for grant in self.counted if policy.state_of(grant, now) == "active"]
        self.grant_id = next((grant.grant_id for grant in self.live or self.counted), None)
        self.blocked = self._block(now)
        """The denial that steps 1 to 3 give to every call, if any."""
        ends = [policy.identity.expires_at, *(grant.expires_at or inf for grant in self.live)]
        self.valid_until = min((end for end in ends if end > now), default=inf)
        self._exact: dict[tuple[Kind | None, str, str], list[Entry]] = {}
        self._globs: dict[tuple[Kind, str], list[Entry]] = {}
        for grant in self.live:
            self._index(grant)

    def _index(self, grant: AgentGrant) -> None:
        for capability in grant.capabilities:
            reason = f"granted by {capability.op}"
            granted = Decision(True, "granted", reason, self.mode, grant.grant_id, ignored=capability.ignored)
            if capability.kind in ("resource", "prompt") and "*" in capability.name:
                level = self._globs.setdefault((capability.kind, capability.server), [])
            else:
                level = self._exact.setdefault((capability.kind, capability.server, capability.name), [])
            level.append(Entry(capability, granted))

    def deny(self, code: str, reason: str) -> Decision:
        return Decision(False, code, reason, self.mode, self.grant_id)

    def _block(self, now: float) -> Decision | None:
        policy, identity = self.policy, self.policy.identity
        # 1. Policy at hand.
        if policy.unavailable:
            return self.deny("no_policy", policy.unavailable)
        # 2. Identity.
        if identity.subject is not None and (problem := subject_problem(identity.subject)):
            return self.deny("bad_identity", problem)
        if identity.refusal:
            return self.deny(identity.refusal_code, identity.refusal)
        if now >= identity.expires_at:
            return self.deny("bad_token", "the run token has expired; dispatch the agent again")
        if identity.grant_id and not self.counted:
            owner = identity.subject or "a caller without AGENT_SUB"
            reason = f"GRANT_ID {identity.grant_id} is not a grant of {owner}; take one from `grantgate grant list`"
            return self.deny("wrong_grant", reason)
        if identity.subject is None and (policy.anyone_enforced or policy.default_ended):
            return self.deny("no_identity", "AGENT_SUB is not set and this store enforces grants; set AGENT_SUB")
        # 3. Status.
        if self.counted and not self.live:
            grant = self.counted[0]
            state = policy.state_of(grant, now)
            remedy = _REMEDIES.get(state) or grant.problem or "see `grantgate key list` and `grantgate grant show`"
            code = "wrong_key" if state.startswith("bound") else state
            return self.deny(code, f"the grant of {identity.subject} is {state}; {remedy}")
        return None

    def route(self, kind: Kind, server: str, name: str) -> Route:
        route = self._routes.get((kind, server, name))
        if route is None:
            route = self._find_route(Call(server, name, {}, kind=kind))
            if len(self._routes) >= _CACHED_ROUTES:
                self._routes.clear()
            if len(name) <= _LONGEST_CACHED_NAME:
                self._routes[kind, server, name] = route
        return route

    def _find_route(self, call: Call) -> Route:
        if self.blocked:
            return Route(self.blocked)
        label = shorten(call.label, 200)
        # 4. ACL and pins, in every mode.
        row = strongest(self.policy.acl, call.server, call.name) if call.kind in ("tool", "builtin") else None
        if row and row.effect == "deny":
            reason = f"the ACL denies {label}; an operator can run `grantgate acl remove {row.entity_id}`"
            return Route(self.deny("acl_deny", reason))
        pins = self.policy.pins.get(call.server) if call.kind == "tool" else None
        if pins is not None and call.name not in pins:
            return Route(self._unpinned(label, "is new"))
        pin = pins[call.name] if pins else None
        route = Route(pre_approved_by=row.entity_id if row and row.effect == "pre_approve" else None, pin=pin)
        # 5. Mode.
        if self.policy.identity.subject is None:
            settled = Decision(True, "advisory", "AGENT_SUB is not set, and no agent is enforced yet", self.mode)
        elif self.mode == "permissive":
            settled = Decision(True, "permissive", "the agent is not enforced yet", self.mode, self.grant_id)
        # 6. Capability.
        elif entries := self._entries(call):
            inspects = any(not entry.capability.is_bare for entry in entries)
            return replace(route, entries=entries, needs_tool=call.kind == "tool" and (inspects or pin is not None))
        else:
            reason = f"{label} is not granted to {self.policy.identity.subject}; an operator can add"
            settled = self.in_mode(self.deny("not_granted", f"{reason} `{shorten(call.op, 200)}` to its grant"))
        return replace(route, settled=settled, needs_tool=settled.allowed and pin is not None)

    def _unpinned(self, label: str, change: str) -> Decision:
        reason = f"{label} {change} since its server was pinned; an operator must review it with `grantgate pin`"
        return self.deny("tool_changed", reason)

    def in_mode(self, decision: Decision) -> Decision:
        return decision.shadowed() if self.mode == "shadow" and (decision.asks or not decision.allowed) else decision

    def _entries(self, call: Call) -> Sequence[Entry]:
        """The most specific level that has any entry, so that a wildcard never masks a cap."""
        if exact := self._exact.get((call.kind, call.server, call.name)):
            return exact
        if call.kind == "builtin":
            return self._exact.get((call.kind, call.server, "*"), ())
        if call.kind == "tool":
            return self._wildcards(call.server)
        # A server may resolve `..`, and so lead outside of what the glob seemed to match.
        climbs = re.search(
            r"(?i)(^|[/\\:]|%2f|%5c)(\.|%2e){2}($|[/\\?#\s]|%2f|%5c)", re.sub(r"[\t\r\n]", "", call.name)
        )
        globbed = [
            entry
            for entry in self._globs.get((call.kind, call.server), ())
            if (pattern := entry.capability.name) == "*"
            or (not climbs and matches(call.name, "*".join(map(escape_glob, pattern.split("*")))))
        ]
        return globbed or self._bare_wildcards(call.server)

    def _wildcards(self, server: str) -> Sequence[Entry]:
        return self._exact.get(("tool", server, "*")) or self._exact.get(("tool", "*", "*"), ())

    def _bare_wildcards(self, server: str) -> Sequence[Entry]:
        entries = self._wildcards(server)
        return entries if all(entry.capability.is_bare for entry in entries) else ()

    def decide(self, call: Call) -> Decision:
        route = self.route(call.kind, call.server, call.name)
        if route.pin is not None and call.tool is not None and call.tool.digest != route.pin:
            return self._unpinned(shorten(call.label, 200), "has changed")
        if route.settled is not None:
            return route.settled
        return self.in_mode(self._weigh(route, call))

    def _weigh(self, route: Route, call: Call) -> Decision:
        """One satisfied entry suffices, and the consent and limits of every satisfied entry apply."""
        tool, arguments = call.tool, call.arguments
        properties = tool.properties if tool else None
        satisfied: list[Entry] = []
        refusal = None
        for entry in route.entries:
            capability = entry.capability
            if capability.problem:
                failure: str | None = f"the grant's entry is malformed: {capability.problem}"
            elif capability.rules is not None and not starts_with_rule(arguments.get("command"), capability.rules):
                failure = f"the command starts with none of the granted rules; use {', '.join(capability.rules[:10])}"
            else:
                failure = capability.constraints.failure(arguments, properties, self._resolve_path)
            if failure is None:
                satisfied.append(entry)
            elif refusal is None:
                code = "malformed_grant" if capability.problem else "constraint"
                refusal = entry.granted.denied(code, f"{shorten(call.label, 200)}: {failure}")
        if not satisfied:
            assert refusal is not None
            return refusal
        granted = satisfied[0].granted
        for entry in satisfied:
            if entry.capability.has_terms:
                return self._with_terms(granted, [entry.capability for entry in satisfied], route, call)
        return granted

    def _with_terms(self, granted: Decision, satisfied: list[Capability], route: Route, call: Call) -> Decision:
        tool = call.tool or ToolInfo()
        try:
            limits = [limit for capability in satisfied for limit in capability.limits]
            charges = tuple(Charge(limit, limit.cost(call.arguments, tool.properties)) for limit in limits)
        except Unmet as unmet:
            return granted.denied("constraint", f"{shorten(call.label, 200)}: {unmet}")
        consents = {capability.consent for capability in satisfied}
        reads = tool.read_only or call.kind in ("resource", "prompt")
        asks = "always" in consents or ("mutating" in consents and not reads)
        if asks and route.pre_approved_by:
            asks = False
            granted = replace(granted, code="pre_approved", reason=f"pre-approved by ACL row {route.pre_approved_by}")
        defers = all(capability.rules is not None for capability in satisfied)
        return replace(granted, asks=asks, charges=charges, defers=defers)

    def shows(self, kind: Kind, server: str, name: str, tool: ToolInfo | None = None) -> bool:
        """Whether a list may show this: some call of it could be allowed."""
        route = self.route(kind, server, name)
        if route.pin is not None and tool is not None and tool.digest != route.pin:
            return False
        if route.settled is not None:
            return route.settled.allowed
        return self.mode != "enforced" or any(not entry.capability.problem for entry in route.entries)

    def opens(self, server: str) -> bool:
        """Whether requests that we do not know may reach the server."""
        return not self.blocked and (self.mode != "enforced" or bool(self._bare_wildcards(server)))

    def reaches(self, server: str) -> bool:
        """Whether anything at all on the server could be allowed."""
        if self.blocked or self.mode != "enforced":
            return not self.blocked
        return any(
            capability.kind not in (None, "builtin") and capability.server in (server, "*")
            for grant in self.live
            for capability in grant.capabilities
        )

    def outline(self, server: str) -> object:
        """Differs between two deciders whenever their lists of the server's tools, prompts or resources may."""
        granted = {
            (capability.op, bool(capability.problem), capability.name == "*" and capability.is_bare)
            for grant in (self.live if self.mode == "enforced" else ())
            for capability in grant.capabilities
            if capability.server in (server, "*")
        }
        denied = {row.tool for row in self.policy.acl if row.effect == "deny"}
        return self.blocked is None, self.mode == "enforced", granted, denied, self.policy.pins.get(server)
