"""What the routes share. Every method blocks, and may be called from any thread."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any

from daemon_runtime.admin.grants.registry import StoredGrant
from daemon_runtime.admin.operators import Operators
from daemon_runtime.base.errors import InputError
from daemon_runtime.consent.broker import Broker
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import EntityStore
from mcp_gateway.roster import Roster


class Services:
    def __init__(self, location: StoreLocation) -> None:
        self.location = location
        self.operators = Operators(location.home)
        self._idle_stores: list[EntityStore] = []
        self.roster = Roster(location)

    @cached_property
    def broker(self) -> Broker:
        """Opened on first use, so that the server starts while a shared database is down."""
        return Broker.open(self.location)

    @contextmanager
    def store(self) -> Iterator[EntityStore]:
        """One of the caller's own, so that a long read never delays a revocation. One that failed is not reused."""
        store = None
        with suppress(IndexError):
            store = self._idle_stores.pop()
        store = store or open_location(self.location)
        try:
            yield store
        except InputError:
            self._idle_stores.append(store)
            raise
        except BaseException:
            store.close()
            raise
        self._idle_stores.append(store)

    def policy_state(self) -> dict[str, Any]:
        with closing(EntityTable(self.location)) as table:
            return table.state()

    def grants(self) -> dict[str, list[StoredGrant]]:
        """By agent, in order of name."""
        return {
            name: [StoredGrant(it, agent) for it in agent.grants]
            for name, agent in self.roster.agents().items()
            if agent.grants
        }

    def grants_of(self, subject: str) -> list[StoredGrant]:
        agent = self.roster.agents().get(subject)
        return [StoredGrant(it, agent) for it in agent.grants] if agent else []

    def close(self) -> None:
        if broker := self.__dict__.pop("broker", None):
            broker.close()
        self.operators.close()
        while self._idle_stores:
            self._idle_stores.pop().close()
