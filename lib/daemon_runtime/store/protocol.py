"""What a back end must do. contract.py is the same contract as tests."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from daemon_runtime.base.findings import Finding
from daemon_runtime.store.location import StoreLocation

GRANT = "agent_grant"
ROLE = "agent_role"
RECORD = "tool_call_observation"
ACL = "acl_rule"
ENFORCED_FLAG = "enforcement_mark"
SETTING = "gate_setting"
PIN = "tool_pin"
KEY = "agent_key"
REVOCATION = "key_revocation"
# What decisions depend on, and so what every host keeps a copy of.
POLICY_TYPES = (GRANT, ROLE, ACL, ENFORCED_FLAG, SETTING, PIN, KEY, REVOCATION)

# The values of a `gate_setting`'s `setting`. The first says that an agent without a grant is no longer permissive.
DEFAULT_ENDED = "fallback_ended"
PRUNED_BEFORE = "pruned_before"

Record = dict[str, Any]


class Entity(Struct, frozen=True):
    entity_id: str
    entity_type: str
    snapshot: dict[str, Any]


def setting_of(settings: Iterable[Entity], name: str) -> str | None:
    """The value of one `gate_setting` among them, or None if it is off."""
    found = (entity.snapshot for entity in settings if entity.snapshot.get("setting") == name)
    return next((str(fields["value"]) for fields in found if fields.get("value")), None)


class Change(Struct, frozen=True):
    """Sets the given fields and keeps the others. A value of None removes its field."""

    entity_type: str
    fields: Mapping[str, Any]
    entity_id: str | None = None
    """Without it, the schema's identity rule finds the entity, or a new one is made."""


class Observation(Struct, frozen=True):
    fields: dict[str, Any]
    observed_at: str


class Schema(Struct, frozen=True):
    entity_type: str
    version: str
    fields: dict[str, dict[str, Any]]
    identity: list[Any]
    """Alternatives, in order: a field's name, or {"composite": [names]}."""


class RecordQuery(Struct, frozen=True, kw_only=True):
    """Records in the order of (`observed_at`, `call_id`). Times are as `format_time` writes them."""

    agent: str | None = None
    agents: frozenset[str] | None = None
    """Any of these."""
    operator: str | None = None
    call_id: str | None = None
    run: str | None = None
    server: str | None = None
    tool: str | None = None
    result: Literal["allowed", "denied"] | None = None
    since: str | None = None
    """Inclusive."""
    until: str | None = None
    """Exclusive."""
    after: tuple[str, str] | None = None
    """The (`observed_at`, `call_id`) on which the previous page ended."""
    newest_first: bool = False
    limit: int | None = None

    def admits(self, record: Mapping[str, Any]) -> bool:
        place = position(record)
        return (
            self.agent in (None, record.get("agent_sub"))
            and self.operator in (None, record.get("operator"))
            and (self.agents is None or record.get("agent_sub") in self.agents)
            and self.call_id in (None, place[1])
            and self.run in (None, record.get("run_id"))
            and self.server in (None, record.get("mcp_server"))
            and self.tool in (None, record.get("tool_name"))
            and self.result in (None, record.get("result"))
            and (self.since is None or place[0] >= self.since)
            and (self.until is None or place[0] < self.until)
            and (self.after is None or (place < self.after if self.newest_first else place > self.after))
        )


def position(record: Mapping[str, Any]) -> tuple[str, str]:
    return str(record.get("observed_at", "")), str(record.get("call_id", ""))


class EntityStore(Protocol):
    """Methods raise StoreUnavailable for what may pass, and StoreError for what will not."""

    location: StoreLocation
    batch_size: int
    """The most records that `deliver` should get at once."""

    def entities(self, entity_type: str) -> list[Entity]:
        """All of them, or an error; never a part."""

    def get(self, entity_id: str) -> Entity | None: ...

    def write(self, changes: Sequence[Change]) -> list[Entity]:
        """All or none. Returns each entity as it now is."""

    def delete(self, entity_id: str) -> None:
        """Writing the same identity again afterwards makes a fresh entity."""

    def history(self, entity_id: str) -> list[Observation]:
        """Oldest first."""

    def entity_types(self) -> list[str]:
        """The types that users registered with this store, as far as it can tell. Ours need not be among them."""

    def schema(self, entity_type: str) -> Schema | None: ...

    def extend_schema(self, schema: Schema) -> None:
        """Registers a new type, or adds the fields and the identity rule that it lacks. Removes nothing."""

    def deliver(self, records: Sequence[Record]) -> dict[str, str]:
        """Merges each record into the entity of its `call_id`; repeating a delivery changes nothing.

        A record may be an amendment that holds only some fields. Returns, by `call_id`, why any was refused
        for good. All others are stored when this returns.
        """

    def records(self, query: RecordQuery) -> Iterator[Record]:
        """Streams, in bounded memory. It may ignore `agents`, `call_id`, `run`, `server`, `tool` and `result`."""

    def prune(self, before: str) -> int:
        """Removes the records observed before that time, and says how many."""

    def policy_stamp(self) -> str | None:
        """A cheap value that differs whenever policy has changed. None where the store cannot tell."""

    def watch(self, stop: threading.Event) -> Iterator[None]:
        """Yields once it is listening and whenever policy may have changed, until `stop` is set or it raises."""

    def diagnose(self) -> Iterator[Finding]:
        """Faults that are particular to this back end, for `doctor`."""

    def close(self) -> None: ...
