"""The agents of a store, as its policy has them now."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from daemon_runtime.admin.grants.registry import StoredGrant, list_grants
from daemon_runtime.admin.migration.history import has_calls
from daemon_runtime.admin.pins import local_pins
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.gate.live_policy import default_ended
from daemon_runtime.policy.calls import BUILTIN, KINDS, Call, ToolInfo
from daemon_runtime.policy.grant import Mode, key_holder, mode_of
from daemon_runtime.store.entity_table import EntityTable, holder_of, is_raised_flag
from daemon_runtime.store.protocol import ENFORCED_FLAG, KEY, EntityStore


class Fleet:
    """A grant that names only a key counts for the key's subject, or else for `key:<thumbprint>`."""

    def __init__(self, store: EntityStore, table: EntityTable) -> None:
        self.store, self.table = store, table
        stored = list_grants(store)
        self._pins = local_pins(store.location)
        self.now = time.time()
        self.default_ended = default_ended(table)
        self.keys: dict[str, list[str]] = defaultdict(list)
        """Thumbprints, by subject."""
        for key in table.of_type(KEY):
            if subject := holder_of(KEY, key.snapshot):
                self.keys[subject].append(str(key.snapshot.get("thumbprint")))
        owners = {key_holder(key): subject for subject, keys in self.keys.items() for key in keys}
        self._grants: dict[str, list[StoredGrant]] = defaultdict(list)
        for it in stored:
            self._grants[owners.get(it.grant.holder, it.grant.holder)].append(it)
        self.flags: dict[str, list[str]] = defaultdict(list)
        """By agent, the names under which it is marked as once enforced."""
        for holder in (
            holder_of(ENFORCED_FLAG, mark.snapshot) for mark in table.of_type(ENFORCED_FLAG) if is_raised_flag(mark)
        ):
            self.flags[owners.get(holder, holder)].append(holder)
        self.modes = {
            agent: mode_of(
                (it.grant for it in self.grants(agent)),
                was_enforced=agent in self.flags,
                default_ended=self.default_ended,
            )
            for agent in {*self._grants, *self.flags}
        }
        """Of every agent that has a grant or has been enforced."""
        self.admits_anonymous = not self.default_ended and "enforced" not in self.modes.values()
        """Whether calls without AGENT_SUB still pass."""

    def mode(self, agent: str) -> Mode:
        return self.modes.get(agent) or mode_of((), default_ended=self.default_ended)

    def grants(self, agent: str) -> list[StoredGrant]:
        return self._grants.get(agent, [])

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
