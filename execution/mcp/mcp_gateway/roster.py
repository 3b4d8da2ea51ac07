"""Every agent that has a grant or has been enforced, kept parsed. Parsing 10,000 again would take most of a second."""

import threading
from contextlib import closing

from daemon_runtime.gate.agents import Agent, read_agents
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import ENFORCED_FLAG, GRANT, KEY, ROLE, SETTING

# A change of one of these concerns its holder alone, and one of those any agent.
_OWN, _SHARED = (GRANT, ENFORCED_FLAG), (ROLE, KEY, SETTING)
_STORED = "SELECT entity_type, holder, entity_id, snapshot FROM entities WHERE entity_type IN (?, ?, ?, ?, ?)"


class Roster:
    def __init__(self, location: StoreLocation) -> None:
        self._location = location
        self._lock = threading.Lock()
        self._version = None
        self._stored: set[tuple[str, ...]] = set()
        self._agents: dict[str, Agent] = {}

    def agents(self) -> dict[str, Agent]:
        """In order of name, as the home has them now."""
        with self._lock, closing(EntityTable(self._location)) as table, table.database.snapshot():
            if (version := table.state()["policy_version"]) != self._version:
                stored = set(table.query(_STORED, (*_OWN, *_SHARED)))
                agents = self._read_again(table, stored ^ self._stored)
                self._agents = {name: it for name, it in sorted(agents.items()) if it.grants or it.flagged}
                self._version, self._stored = version, stored
            return self._agents

    def _read_again(self, table: EntityTable, changed: set[tuple[str, ...]]) -> dict[str, Agent]:
        if any(entity_type in _SHARED for entity_type, *_ in changed):
            return read_agents(table)
        return self._agents | read_agents(table, {holder for _, holder, *_ in changed})
