"""The agents of a store, as its policy has them now."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from msgspec.structs import replace

from daemon_runtime.admin.grants.registry import StoredGrant
from daemon_runtime.admin.history.policy_state import PolicyState
from daemon_runtime.admin.migration.history import has_calls
from daemon_runtime.admin.migration.merge import holdings_of
from daemon_runtime.admin.migration.verdicts import decider_over
from daemon_runtime.admin.pins import local_pins
from daemon_runtime.admin.policy_reader import PolicyReader
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.progress import report_progress
from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.gate.agents import default_ended, read_agents, read_roles
from daemon_runtime.policy.builtins import current_name
from daemon_runtime.policy.calls import BUILTIN, KINDS, Call, ToolInfo
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.grant import Mode, mode_of
from daemon_runtime.policy.holdings import Holdings
from daemon_runtime.policy.subject import Identity
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import EntityStore
from daemon_runtime.sync.refresh import refresh


class Fleet:
    def __init__(self, store: EntityStore, table: EntityTable) -> None:
        refresh(store)
        report_progress("Reading the grants")
        self.store, self.table = store, (table := PolicyState.of(table))
        self._agents = read_agents(table)
        self._policies = PolicyReader(table, self._agents)
        self.roles = read_roles(table)
        self._pins = local_pins(store.location)
        self.now = time.time()
        self.default_ended = default_ended(table)
        self.flags = {name: agent.flagged for name, agent in self._agents.items() if agent.flagged}
        """By agent, the names under which it has been enforced."""
        self.modes = {name: agent.mode for name, agent in self._agents.items()}
        """Of every agent that has a grant or has been enforced."""
        self.admits_anonymous = not self.default_ended and "enforced" not in self.modes.values()
        """Whether calls without AGENT_SUB still pass."""

    def mode(self, agent: str) -> Mode:
        return self.modes.get(agent) or mode_of((), {}, self.now, default_ended=self.default_ended)

    def grants(self, agent: str) -> list[StoredGrant]:
        found = self._agents.get(agent)
        return [StoredGrant(grant, found) for grant in found.grants] if found else []

    def editable(self, agent: str) -> list[StoredGrant]:
        """The grants that are live or could be again, the live ones and those bound to no key first."""
        usable = (it for it in self.grants(agent) if it.grant.state(self.now) not in ("revoked", "unreadable"))
        return sorted(usable, key=lambda it: (it.grant.state(self.now) != "active", bool(it.grant.match_thumbprint)))

    def stopped(self, agent: str) -> str | None:
        """The state of the agent's grant, if that denies all of its calls."""
        states = [it.grant.state(self.now) for it in self.grants(agent)]
        return states[0] if states and "active" not in states else None

    def holdings(self, agent: str) -> Holdings:
        """Of its editable grants, with their roles."""
        return holdings_of([it.grant for it in self.editable(agent)], [], self.roles)

    def has_denies(self, agent: str) -> bool:
        """Or `subagents`. Both bind a permissive agent, and shadow only rehearses them."""
        held = holdings_of([it.grant for it in self.grants(agent)], [], self.roles)
        denies = any(it.capability.expires_at > self.now for it in held.denials.entries)
        return denies or held.denies_files or bool(held.subagents)

    def decider(self, identity: Identity, mode: Mode = "enforced") -> Decider:
        """Decides by the policy of now, as if the agent were in that mode."""
        policy, is_enforced = self._policies.read(identity), mode == "enforced"
        # A record names no issuer, and the gate has checked it.
        grants = [replace(grant, enforcement=mode, match_iss=None) for grant in policy.grants]
        policy = replace(policy, grants=grants, was_enforced=is_enforced, anyone_enforced=True, default_ended=False)
        decider = Decider(policy, self.now, resolve_path)
        if decider.blocked and identity.subject:
            # The agent is stopped in every mode. What counts is how its calls fare once it runs again.
            return decider_over([it for it in grants if it.status != "revoked"], identity.subject, policy.roles)
        return decider

    def call_to(self, kind: Any, server: Any, name: Any) -> Call:
        """From a record's fields, without arguments. Records hold no schema, so a pin stands in where there is one."""
        if kind not in KINDS and kind != "network":
            kind = "builtin" if server == BUILTIN else "tool"
        name = current_name(str(name or "")) if kind == "builtin" else str(name or "")
        call = Call(str(server or ""), name, {}, kind=kind)
        if definition := self.pinned_definition(call):
            call.tool = ToolInfo.from_definition(definition)
        return call

    def pinned_definition(self, call: Call) -> Mapping[str, Any]:
        pin = self._pins.get(call.server) if call.kind == "tool" else None
        return (pin and pin.definition(call.name)) or {}

    def find(self, name: str) -> str:
        """Refuses a name that has neither a grant nor a record: it is most likely a slip."""
        name = name.strip()
        if name not in self.modes and not has_calls(self.store, name):
            hint = suggestion(name, self.modes)
            raise InputError(f"`{name}` has no grant and no recorded call{hint}; see `grantgate migrate status`")
        return name


@contextmanager
def read_fleet(store: EntityStore) -> Iterator[Fleet]:
    with closing(EntityTable(store.location)) as table:
        yield Fleet(store, table)
