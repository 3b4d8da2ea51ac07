"""The agents of a store, as its policy has them now."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager

from daemon_runtime.errors import InputError
from daemon_runtime.grants.registry import StoredGrant, list_grants
from daemon_runtime.live_policy import modes, setting
from daemon_runtime.migration.history import has_calls
from daemon_runtime.policy.grant import Mode, mode_of
from daemon_runtime.policy.spelling import suggestion
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import FALLBACK_ENDED, EntityStore


class Fleet:
    """An agent is named by its subject, or by `key:<thumbprint>` where its grant names only a key."""

    def __init__(self, store: EntityStore, table: EntityTable) -> None:
        self.store, self.table = store, table
        self._grants: dict[str, list[StoredGrant]] = defaultdict(list)
        stored = list_grants(store)
        for it in stored:
            self._grants[it.grant.holder].append(it)
        self.now = time.time()
        self.modes = modes(table, [it.grant for it in stored])
        """Of every agent that has a grant or has been enforced."""
        self.fallback_ended = setting(table, FALLBACK_ENDED) is not None
        self.admits_anonymous = not self.fallback_ended and "enforced" not in self.modes.values()
        """Whether calls without AGENT_SUB still pass."""

    def mode(self, agent: str) -> Mode:
        return self.modes.get(agent) or mode_of((), fallback_ended=self.fallback_ended)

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
