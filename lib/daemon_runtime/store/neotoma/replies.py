"""The parts of Neotoma's replies that we rely on. A reply that lacks one is a fault, and never an empty result."""

from typing import Any

from attrs import field, frozen
from cattrs import Converter

structure = Converter(detailed_validation=False).structure

# Set in place of a deletion: Neotoma hides a deleted entity for good, and cannot delete a restored one again.
REMOVED = "grantgate_removed"


@frozen
class Row:
    entity_id: str
    entity_type: str
    snapshot: Any = None
    canonical_name: str | None = None
    last_observation_at: str | None = None

    @property
    def fields(self) -> dict[str, Any]:
        return self.snapshot if isinstance(self.snapshot, dict) else {}

    @property
    def exists(self) -> bool:
        """Neither removed, nor the empty shell that a refused batch leaves."""
        return bool(self.fields) and self.fields.get(REMOVED) is not True


@frozen
class Page:
    entities: list[Row]
    total: int
    next_cursor: str | None = None


@frozen
class ObservationRow:
    entity_type: str
    fields: dict[str, Any]
    observed_at: str


@frozen
class Observations:
    observations: list[ObservationRow]
    total: int


@frozen
class Written:
    entity_id: str
    identity_basis: str | None = None


@frozen
class Stored:
    entities: list[Written]
    replayed: bool = False


@frozen
class Done:
    success: bool


@frozen
class ActiveSchema:
    schema_version: str
    schema_definition: dict[str, Any]
    reducer_config: dict[str, Any] = field(factory=lambda: {"merge_policies": {}})
    scope: str | None = None


@frozen
class Subscription:
    subscription_id: str
    delivery_method: str = "sse"
    active: bool = True
    watch_entity_types: list[str] | None = None
    watch_entity_ids: list[str] | None = None
    watch_event_types: list[str] | None = None


@frozen
class Subscriptions:
    subscriptions: list[Subscription]
