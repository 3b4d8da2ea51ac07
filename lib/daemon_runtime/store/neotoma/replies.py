"""The parts of Neotoma's replies that we rely on. A reply that lacks one is a fault, and never an empty result."""

from typing import Any

from msgspec import Struct, field

# Set in place of a deletion: Neotoma hides a deleted entity for good, and cannot delete a restored one again.
REMOVED = "grantgate_removed"


class Row(Struct, frozen=True):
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


class Page(Struct, frozen=True):
    entities: list[Row]
    total: int
    next_cursor: str | None = None


class ObservationReply(Struct, frozen=True):
    entity_type: str
    fields: dict[str, Any]
    observed_at: str


class Observations(Struct, frozen=True):
    observations: list[ObservationReply]
    total: int


class Written(Struct, frozen=True):
    entity_id: str
    identity_basis: str | None = None


class Stored(Struct, frozen=True):
    entities: list[Written]
    replayed: bool = False


class Done(Struct, frozen=True):
    success: bool


class ActiveSchema(Struct, frozen=True):
    entity_type: str
    schema_version: str
    schema_definition: dict[str, Any]
    reducer_config: dict[str, Any] = field(default_factory=lambda: {"merge_policies": {}})
    scope: str | None = None


class Subscription(Struct, frozen=True):
    subscription_id: str
    delivery_method: str = "sse"
    active: bool = True
    watch_entity_types: list[str] | None = None
    watch_entity_ids: list[str] | None = None
    watch_event_types: list[str] | None = None


class Subscriptions(Struct, frozen=True):
    subscriptions: list[Subscription]
