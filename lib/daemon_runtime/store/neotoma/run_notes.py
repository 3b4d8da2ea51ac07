"""The `run_note` entities, by which gateways share their runs' marks."""

from collections.abc import Mapping, Sequence

from daemon_runtime.base.errors import StoreError
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.neotoma import schema_registry
from daemon_runtime.store.neotoma.client import CALL_PATIENCE_SECONDS, Client
from daemon_runtime.store.neotoma.reading import matching
from daemon_runtime.store.schemas import name_digest, our_schemas

RUN_NOTE = "run_note"


class NeotomaRunNotes:
    def __init__(self, location: StoreLocation) -> None:
        location.require_credentials()
        self._client = Client(location, CALL_PATIENCE_SECONDS)

    def add(self, topic: str, notes: Mapping[str, str]) -> None:
        schema_registry.extend(self._client, our_schemas()[RUN_NOTE])
        entity = {"entity_type": RUN_NOTE, "topic": topic}
        self._client.store(
            [entity | {"note_id": name_digest(topic, it), "note_name": it, "note_text": notes[it]} for it in notes],
            throttle=False,
        )

    def read(self, topics: Sequence[str]) -> dict[str, str]:
        if (rows := matching(self._client, RUN_NOTE, {"topic": {"op": "in", "value": list(topics)}})) is None:
            raise StoreError("this conversation has more runs or marks than Neotoma lists; start a new one")
        notes = (row.fields for row in rows if row.fields.get("topic") in topics)
        return {str(it.get("note_name")): str(it.get("note_text")) for it in notes}

    def close(self) -> None:
        self._client.close()
