"""Reads entities: whole, by exact type or id, and never by `search`."""

import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from daemon_runtime.base.errors import StoreUnavailable
from daemon_runtime.store.neotoma.client import Client
from daemon_runtime.store.neotoma.replies import ObservationReply, Observations, Page, Row

PAGE = 500
MOST_OFFSET = 2000
# So many of the latest changes are asked for, in place of a long listing.
_LATEST = 100
# A long listing is read whole this often even so: a deletion and a restoration together leave its count as it was.
_TRUSTED_SECONDS = 300


def entity_path(entity_id: str) -> str:
    return f"/entities/{quote(entity_id, safe='')}"


def query(client: Client, entity_type: str, **terms: Any) -> Page:
    return client.post("/entities/query", {"entity_type": entity_type, "limit": PAGE, **terms}, Page)


def matching(client: Client, entity_type: str, filters: Mapping[str, object]) -> list[Row] | None:
    """None if there are more than Neotoma lists. It ignores a filter that it does not understand, so check the rows."""
    found: list[Row] = []
    for offset in range(0, MOST_OFFSET + 1, PAGE):
        rows = query(client, entity_type, snapshot_filters=filters, offset=offset).entities
        found += (row for row in rows if row.entity_type == entity_type)
        if len(rows) < PAGE:
            return found
    return None


def row_of(client: Client, entity_id: str) -> Row | None:
    """For an id that was merged away, Neotoma answers with the survivor, which is another entity."""
    row = client.find(entity_path(entity_id), Row)
    return row if row and row.entity_id == entity_id else None


def type_of(client: Client, entity_id: str) -> str | None:
    """Also of an entity that was deleted or merged away."""
    if row := client.find(entity_path(entity_id), Row):
        return row.entity_type
    # The oldest: a later one has whatever type its writer claimed.
    return next((observed.entity_type for observed in observations(client, entity_id)), None)


def observations(client: Client, entity_id: str) -> list[ObservationReply]:
    """Oldest first."""
    found: list[ObservationReply] = []
    while page := client.find(f"{entity_path(entity_id)}/observations?limit={PAGE}&offset={len(found)}", Observations):
        found += page.observations
        if not page.observations or len(found) >= page.total:
            break
    return found[::-1]


class _Listing(Struct):
    rows: dict[str, Row]
    changed_at: str
    """Every change before this, by the server's clock, is in `rows`."""
    read_at: float


class Listings:
    """A type that fits one page is simply read. A longer one is kept, and brought up to date by its latest changes."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._long: dict[str, _Listing] = {}

    def rows(self, entity_type: str) -> list[Row]:
        known = self._long.get(entity_type)
        if known is None and not (first := query(self._client, entity_type)).next_cursor:
            rows = first.entities
        else:
            rows = list(self._update(entity_type, known).rows.values())
        return [row for row in rows if row.entity_type == entity_type]

    def _update(self, entity_type: str, known: _Listing | None) -> _Listing:
        # Not `updated_since`, which misses corrections, and so revocations.
        latest = query(self._client, entity_type, limit=_LATEST, sort_by="last_observation_at", sort_order="desc")
        times = [row.last_observation_at or "" for row in latest.entities] or [""]
        if known and times[-1] < known.changed_at and time.monotonic() - known.read_at < _TRUSTED_SECONDS:
            known.rows.update((row.entity_id, row) for row in latest.entities)
            known.changed_at = times[0]
            if len(known.rows) == latest.total:
                return known
        self._long.pop(entity_type, None)
        listing = _Listing(self._read_all(entity_type), times[0], time.monotonic())
        if len(listing.rows) >= PAGE:
            self._long[entity_type] = listing
        return listing

    def _read_all(self, entity_type: str) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        cursor: dict[str, str] = {}
        while True:
            page, before = query(self._client, entity_type, **cursor), len(rows)
            rows.update((row.entity_id, row) for row in page.entities)
            if not page.next_cursor:
                return rows
            if len(rows) == before:
                raise StoreUnavailable(f"{self._client.url} repeats a page of {entity_type}; upgrade Neotoma to 0.22")
            cursor = {"cursor": page.next_cursor}
