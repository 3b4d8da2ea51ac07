"""Records what a server says of its tools. The gate denies a tool of a pinned server that differs from its record."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import Struct

from daemon_runtime.admin.history.writing import commit_policy
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.findings import Finding
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.mcp.pin_changes import seen_changes
from daemon_runtime.policy.calls import ToolInfo, pinned_part
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import PIN, Change, Entity, EntityStore
from daemon_runtime.store.schemas import name_digest
from daemon_runtime.sync.refresh import refresh

Definition = Mapping[str, Any]

# Every gate reads every pin, and Neotoma takes no request above 10 MiB.
_MOST_BYTES = 4 << 20
# Past this, finding the shortest diff takes too long, and both versions are shown whole.
_MOST_COMPARED_LINES = 2000


def _digest(definition: Definition) -> str:
    return ToolInfo.from_definition(definition).digest


class Pin(Struct, frozen=True, dict=True):
    entity: Entity
    server: str
    digests: Mapping[str, str]
    """What the gate goes by."""

    @classmethod
    def from_entity(cls, entity: Entity) -> "Pin":
        digests = entity.snapshot.get("digests")
        return cls(entity, str(entity.snapshot.get("mcp_server")), digests if isinstance(digests, dict) else {})

    @cached_property
    def _stored(self) -> dict[str, dict[str, Any]]:
        with suppress(TypeError, *exact_json.DECODE_ERRORS):
            return msgspec.convert(
                exact_json.decode(self.entity.snapshot.get("definitions", "")), dict[str, dict[str, Any]]
            )
        return {}

    def definition(self, tool: str) -> Definition | None:
        """Only if it fits its digest: an edited one would hide a change from the diff."""
        stored = self._stored.get(tool)
        return stored if stored is not None and _digest(stored) == self.digests.get(tool) else None


class ToolChange(Struct, frozen=True):
    tool: str
    change: Literal["added", "changed", "removed"]
    before: Definition | None
    after: Definition | None

    def diff(self) -> Iterator[str]:
        """Lines that start with `-`, `+`, a space or `@@`."""
        from difflib import unified_diff

        before, after = _lines(self.before), _lines(self.after)
        if max(len(before), len(after)) > _MOST_COMPARED_LINES:
            yield from (*(f"-{line}" for line in before), *(f"+{line}" for line in after))
        else:
            yield from list(unified_diff(before, after, lineterm=""))[2:]


def _lines(definition: Definition | None) -> list[str]:
    if definition is None:
        return []
    return msgspec.json.format(exact_json.canonical(exact_json.by_value(definition))).decode().split("\n")


class PinReview(Struct, frozen=True):
    """A server's tools as they are now, against its pin."""

    server: str
    definitions: Mapping[str, Definition]
    pin: Pin | None
    changes: Sequence[ToolChange]

    @property
    def needs_approval(self) -> bool:
        return self.pin is not None and bool(self.changes)


def local_pins(location: StoreLocation) -> dict[str, Pin]:
    """By server, as the home last saw them."""
    with closing(EntityTable(location)) as table:
        return {pin.server: pin for pin in map(Pin.from_entity, table.of_type(PIN))}


def examine_pins(location: StoreLocation) -> Iterator[Finding]:
    """The changes that this home's proxies have met, and that nobody has approved since."""
    if not (changes := list(seen_changes(location.home))):
        return
    pinned = local_pins(location)
    for it in changes:
        if it.server in pinned and pinned[it.server].digests.get(it.tool) == it.pinned:
            detail = f"{it.server}:{it.tool} was denied, since its {it.summary}"
            yield Finding("pins", "warn", f"{detail}; review it with `grantgate pin --mcp-config FILE`")


def list_pins(store: EntityStore) -> dict[str, Pin]:
    refresh(store)
    return local_pins(store.location)


def review(server: str, listed: Iterable[Definition], pin: Pin | None) -> PinReview:
    """`listed` is what the server answered to `tools/list`."""
    definitions: dict[str, Definition] = {}
    for definition in listed:
        part = pinned_part(definition)
        if definitions.setdefault(definition["name"], part) != part:
            raise InputError(f"`{server}` lists two different tools as `{definition['name']}`; mend the server")
    if len(exact_json.encode(definitions)) > _MOST_BYTES:
        raise InputError(f"the tools of `{server}` take more than {_MOST_BYTES >> 20} MiB; have it offer fewer")
    digests = pin.digests if pin else {}
    changes = [
        ToolChange(tool, "changed" if tool in digests else "added", pin.definition(tool) if pin else None, definition)
        for tool, definition in definitions.items()
        if digests.get(tool) != _digest(definition)
    ]
    changes += [
        ToolChange(tool, "removed", pin.definition(tool) if pin else None, None)
        for tool in digests
        if tool not in definitions
    ]
    return PinReview(server, definitions, pin, changes)


def approval_code(reviews: Iterable[PinReview]) -> str:
    """Names these very changes, so that approving them later cannot approve what a server has said since."""
    changes = {
        it.server: {change.tool: change.after and _digest(change.after) for change in it.changes} for it in reviews
    }
    return exact_json.digest(changes)[:32]


def store_pins(store: EntityStore, reviews: Sequence[PinReview], by: str) -> None:
    changes = [
        Change(
            PIN,
            {
                "pin_id": name_digest(it.server),
                "mcp_server": it.server,
                "digests": {tool: _digest(definition) for tool, definition in it.definitions.items()},
                "definitions": exact_json.encode(it.definitions).decode(),
                "pinned_by": by,
                "pinned_at": format_time(time.time()),
            },
            it.pin.entity.entity_id if it.pin else None,
        )
        for it in reviews
    ]
    if changes:
        commit_policy(store, changes, "pin")


def remove_pin(store: EntityStore, server: str) -> None:
    pins = [pin for pin in map(Pin.from_entity, store.entities(PIN)) if pin.server == server]
    if not pins:
        raise InputError(f"`{server}` is not pinned{suggestion(server, list_pins(store))}; see `grantgate pin --list`")
    commit_policy(store, [], "pin remove", removed=[pin.entity for pin in pins])
