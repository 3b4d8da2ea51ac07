"""Writes this home's `budget_tally` entities, and reads those of all homes."""

import os

from msgspec import Struct

from daemon_runtime.base.errors import StoreError
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.neotoma import schema_registry
from daemon_runtime.store.neotoma.client import CALL_PATIENCE_SECONDS, Client
from daemon_runtime.store.neotoma.reading import matching
from daemon_runtime.store.neotoma.writing import correct
from daemon_runtime.store.schemas import our_schemas

TALLY = "budget_tally"


class StoredTally(Struct, frozen=True):
    entity_id: str
    holder: str
    spending: str


class Tallies:
    def __init__(self, location: StoreLocation) -> None:
        location.require_credentials()
        self._client = Client(location, CALL_PATIENCE_SECONDS)

    def create(self, holder: str, spender: str, spending: str, counts_until: str) -> str:
        schema_registry.extend(self._client, our_schemas()[TALLY])
        identity = {"entity_type": TALLY, "tally_id": os.urandom(16).hex(), "holder": holder, "spender": spender}
        entity = identity | {"spending": spending, "counts_until": counts_until}
        return self._client.store([entity], throttle=False)[0].entity_id

    def amend(self, entity_id: str, spending: str, counts_until: str) -> None:
        """By a correction, which has no rate limit."""
        correct(self._client, entity_id, {"spending": spending, "counts_until": counts_until})

    def retire(self, entity_id: str) -> None:
        correct(self._client, entity_id, {"counts_until": "0"})

    def read(self, spenders: list[str] | None, now: str) -> list[StoredTally]:
        """Those that still count; with None, of every spender."""
        filters: dict[str, object] = {"counts_until": {"op": "gt", "value": now}}
        filters |= {"spender": {"op": "in", "value": spenders}} if spenders else {}
        if (rows := matching(self._client, TALLY, filters)) is None:
            raise StoreError(
                "more homes have spent of this budget than Neotoma lists;"
                " keep each host's home between runs, or use PostgreSQL"
            )
        return [
            StoredTally(row.entity_id, str(row.fields.get("holder")), str(row.fields.get("spending")))
            for row in rows
            if not spenders or row.fields.get("spender") in spenders
        ]

    def close(self) -> None:
        self._client.close()
