"""The agents of a store, as its policy has them now."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from daemon_runtime.admin.grants.registry import StoredGrant
from daemon_runtime.admin.migration.history import has_calls
from daemon_runtime.admin.pins import local_pins
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.gate.agents import default_ended, read_agents, read_roles
from daemon_runtime.policy.calls import BUILTIN, KINDS, Call, ToolInfo
from daemon_runtime.policy.grant import Mode, mode_of
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import EntityStore
from daemon_runtime.sync.refresh import refresh


class Fleet:
    def __init__(self, store: EntityStore, table: EntityTable) -> None:
        self.store, self.table = store, table
        refresh(store)
        self._agents = read_agents(table)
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

    def call_to(self, kind: Any, server: Any, name: Any) -> Call:
        """From a record's fields, without arguments. Records hold no schema, so a pin stands in where there is one."""
        if kind not in KINDS:
            kind = "builtin" if server == BUILTIN else "tool"
        call = Call(str(server or ""), str(name or ""), {}, kind=kind)
        if kind == "tool" and (pin := self._pins.get(call.server)) and (definition := pin.definition(call.name)):
            call.tool = ToolInfo.from_definition(definition)
        return call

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
