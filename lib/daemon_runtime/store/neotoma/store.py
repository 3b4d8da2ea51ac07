"""The `EntityStore` that Neotoma is."""

import threading
from collections.abc import Iterator, Sequence

from daemon_runtime.base.errors import StoreError
from daemon_runtime.base.findings import Finding
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.neotoma import diagnosis, events, grant_shape, reading, schema_registry
from daemon_runtime.store.neotoma.client import ATTEMPTS, Client
from daemon_runtime.store.neotoma.delivery import Delivery
from daemon_runtime.store.neotoma.records import record_rows
from daemon_runtime.store.neotoma.replies import REMOVED, Done, Row
from daemon_runtime.store.neotoma.writing import Writer, correct
from daemon_runtime.store.protocol import GRANT, RECORD, Change, Entity, Observation, Record, RecordQuery, Schema
from daemon_runtime.store.schemas import our_schemas

# A batch holds up the whole server, and a revocation may have to wait behind one. So batches are sized to take about
# this long, within bounds that keep the records flowing under the rate limit.
_BATCH_SECONDS = 0.4
_SMALLEST_BATCH, _FIRST_BATCH, _LARGEST_BATCH = 25, 50, 100


def _entity(row: Row) -> Entity:
    fields = grant_shape.plain(row.fields) if row.entity_type == GRANT else row.fields
    return Entity(row.entity_id, row.entity_type, fields)


class NeotomaStore:
    def __init__(self, location: StoreLocation) -> None:
        self.location = location
        self.batch_size = _FIRST_BATCH
        self._client = Client(location)
        self._listings = reading.Listings(self._client)
        self._has_record_schema = False

    def entities(self, entity_type: str) -> list[Entity]:
        return [_entity(row) for row in self._listings.rows(entity_type) if row.exists]

    def get(self, entity_id: str) -> Entity | None:
        row = reading.row_of(self._client, entity_id)
        return _entity(row) if row and row.exists else None

    def write(self, changes: Sequence[Change]) -> list[Entity]:
        """Neotoma has no transactions. If it fails midway, the same write again completes it."""
        schemas = {kind: self._writable(kind) for kind in {change.entity_type for change in changes}}
        return [*map(_entity, Writer(self._client, self._listings, schemas).write(changes))]

    def _writable(self, entity_type: str) -> Schema:
        """Neotoma drops undeclared fields, and guesses at identities that no rule gives, both with a 200."""
        ours = our_schemas().get(entity_type)
        schema = schema_registry.extend(self._client, ours) if ours else self.schema(entity_type)
        if schema is None or entity_type == RECORD:
            raise StoreError(f"cannot write a {entity_type}; register its schema, or use `deliver` for records")
        return schema

    def delete(self, entity_id: str) -> None:
        if entity := self.get(entity_id):
            self.extend_schema(Schema(entity.entity_type, "1.0.0", {REMOVED: {"type": "boolean"}}, []))
            # Neotoma's own admission reads only the status.
            revoked = {"status": "revoked"} if entity.entity_type == GRANT else {}
            correct(self._client, entity_id, {REMOVED: True, **revoked})
            if self.get(entity_id):
                raise StoreError(f"{self.location.url} still shows {entity_id}; see Neotoma's log")

    def history(self, entity_id: str) -> list[Observation]:
        return [Observation(it.fields, it.observed_at) for it in reading.observations(self._client, entity_id)]

    def entity_types(self) -> list[str]:
        """Neotoma does not tell its users' types from its own."""
        return []

    def schema(self, entity_type: str) -> Schema | None:
        active = schema_registry.active_schema(self._client, entity_type)
        return schema_registry.as_schema(entity_type, active) if active else None

    def extend_schema(self, schema: Schema) -> None:
        schema_registry.extend(self._client, schema)

    def deliver(self, records: Sequence[Record]) -> dict[str, str]:
        if not self._has_record_schema:
            self.extend_schema(our_schemas()[RECORD])
            self._has_record_schema = True
        delivery = Delivery(self._client)
        delivery.deliver(list(records), ATTEMPTS)
        if len(records) >= self.batch_size:
            fitting = int(_BATCH_SECONDS / max(self._client.seconds_per_entity, 1e-6))
            self.batch_size = max(min(fitting, _LARGEST_BATCH), _SMALLEST_BATCH)
        return delivery.refused

    def records(self, query: RecordQuery) -> Iterator[Record]:
        return (row.fields for row in record_rows(self._client, query))

    def prune(self, before: str) -> int:
        count = 0
        for row in record_rows(self._client, RecordQuery(until=before)):
            self._client.post("/delete_entity", {"entity_id": row.entity_id, "entity_type": RECORD}, Done)
            count += 1
        return count

    def policy_stamp(self) -> None:
        return None

    def watch(self, stop: threading.Event) -> Iterator[None]:
        return events.watch(self._client, stop)

    def diagnose(self) -> Iterator[Finding]:
        return diagnosis.diagnose(self._client, self.entities(GRANT))

    def close(self) -> None:
        self._client.close()
