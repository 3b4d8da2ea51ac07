"""Finds what is ours in a call to a server that can reach the store. The tool names are those of Neotoma 0.22."""

import json
import re
import time
import unicodedata
from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import cache, cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from daemon_runtime.base import environment
from daemon_runtime.base.errors import GrantgateError, StoreError
from daemon_runtime.policy.calls import Call
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import GRANT, RECORD
from daemon_runtime.store.schemas import our_schemas

if TYPE_CHECKING:
    from daemon_runtime.store.neotoma.client import Client

# Neotoma marks few of these as read-only.
READS = frozenset([
    "analyze_schema_candidates", "audit_undeclared_fragments", "describe_entity_type", "describe_instance_policy",
    "get_authenticated_user", "get_entity_submission_status", "get_entity_type_counts", "get_issue_status",
    "get_peer_status", "get_relationship_snapshot", "get_schema_recommendations", "get_session_identity",
    "get_subscription_status", "identify_entity_by_signals", "list_entity_submissions", "list_entity_types",
    "list_interpretations", "list_observations", "list_peers", "list_potential_duplicates", "list_recent_changes",
    "list_relationships", "list_subscriptions", "list_timeline_events", "neotoma_turn_summary", "npm_check_update",
    "parse_file", "query_contacts_at_company", "retrieve_entities", "retrieve_entity_by_identifier",
    "retrieve_entity_snapshot", "retrieve_field_provenance", "retrieve_file_url", "retrieve_graph_neighborhood",
    "retrieve_related_entities",
])  # fmt: skip
# These take a type or an id only as a whole value, so their prose may mention ours. Any other tool's may be a query.
WRITES = frozenset([
    "add_entity_message", "add_issue_message", "add_peer", "correct", "create_interpretation", "create_relationship",
    "create_relationships", "delete_entity", "delete_relationship", "health_check_snapshots", "manage_bundles",
    "merge_entities", "publish_rendered_page", "register_schema", "remove_peer", "resolve_sync_conflict",
    "restore_entity", "restore_relationship", "split_entity", "store", "store_structured", "store_unstructured",
    "submit_entity", "submit_issue", "subscribe", "sync_entity_submissions", "sync_issues", "sync_peer", "unsubscribe",
    "update_schema_incremental",
])  # fmt: skip

# An interpretation gives an untyped object the type of which it has two required fields.
_GRANT_REQUIRES = frozenset(["label", "capabilities", "status"])
_GRANT_BINDS = frozenset(["match_sub", "aauth_sub", "match_thumbprint", "bound_thumbprint"])
_ENTITY_ID = re.compile(r"ent_[0-9a-f]{24}")
_CALL_ID = re.compile(r"\b[0-9a-f]{20}-\d")
_OPENS_JSON = re.compile(r'[\s\ufeff]*([\[{"])')
_PUNCTUATION = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_LOOKUP_SECONDS = 3.0
_MOST_REMEMBERED = 100_000


class _Objection(Exception):
    """Says what the call would change."""


def _fold(text: str) -> bytes:
    """Neotoma ignores case, accents and padding in a type's name."""
    return unicodedata.normalize("NFD", text).lower().encode("ascii", "ignore").translate(None, _PUNCTUATION)


@cache
def _spellings() -> dict[bytes, str]:
    return {
        _fold(form): name
        for name in our_schemas()
        for form in (name, f"{name}s", f"{name}es", f"{name.removesuffix('y')}ies")
    }


def _refuse_type(text: str) -> None:
    if entity_type := _spellings().get(_fold(text)):
        raise _Objection(f"it names the entity type {entity_type}")


def _texts(arguments: Mapping[str, Any], is_query: bool) -> Iterator[tuple[str, bool]]:
    """Every key and string, also inside JSON text and attached files, and whether each of its words counts."""
    waiting: list[tuple[Any, bool]] = [(arguments, is_query)]
    while waiting:
        value, is_query = waiting.pop()
        if isinstance(value, Mapping):
            _refuse_hidden_entities(value)
            waiting += [(part, is_query) for pair in value.items() for part in pair]
            if isinstance(content := value.get("file_content"), str):
                with suppress(ValueError):
                    waiting.append((b64decode(content + "==", b"-_").decode(errors="replace"), True))
        elif isinstance(value, list | tuple):
            waiting += [(item, is_query) for item in value]
        elif isinstance(value, str):
            if opening := _OPENS_JSON.match(value):
                try:
                    waiting.append((json.loads(value[opening.start(1) :], strict=False, parse_int=float), is_query))
                except ValueError:
                    is_query = is_query or opening[1] == "{"
                except RecursionError:
                    raise _Objection("it holds JSON that is nested too deeply to check") from None
            yield value, is_query


def _refuse_hidden_entities(fields: Mapping[str, Any]) -> None:
    keys = {key.strip().lower() for key in fields}
    if keys & _GRANT_BINDS and len(keys & _GRANT_REQUIRES) >= 2:
        raise _Objection(f"it holds the fields of an {GRANT}")
    for key in ("file_path", "original_filename"):
        if isinstance(path := fields.get(key), str):
            _refuse_type(PurePosixPath(path).stem)
            if key == "file_path" and path.strip().lower().endswith(".parquet"):
                raise _Objection("the rows of a Parquet file become entities unchecked (send them as `entities`)")


class StoreGuard:
    def __init__(self, location: StoreLocation) -> None:
        self._location = location
        # Beside the types: the routes of Neotoma's grants, or the prefix of our tables.
        self._other_name = "agents/grants" if self._location.is_neotoma else "grantgate"
        self._foreign: set[str] = set()

    def objection(self, call: Call) -> str | None:
        if call.kind != "tool" or call.name in READS or (call.tool and call.tool.read_only and call.name not in WRITES):
            return None
        try:
            self._refuse_ids(self._named_ids(call) - self._foreign)
        except _Objection as objection:
            return f"{call.label} could change grantgate's own data: {objection}; ask an operator to make that change"
        except (GrantgateError, OSError) as error:
            return f"{call.label} names an entity that may be grantgate's own, and that cannot be checked: {error}"
        return None

    def _named_ids(self, call: Call) -> set[str]:
        ids: set[str] = set()
        for text, is_query in _texts(call.arguments, call.name not in WRITES or not self._location.is_neotoma):
            _refuse_type(text)
            if is_query:
                words = unquote(text).lower()
                if name := next((name for name in (*our_schemas(), self._other_name) if name in words), None):
                    raise _Objection(f"it names {name}")
                if not self._location.is_neotoma and _CALL_ID.search(words):
                    raise _Objection(f"it names the id of a {RECORD}")
                ids.update(_ENTITY_ID.findall(words))
            elif _ENTITY_ID.fullmatch(word := text.strip().lower()):
                ids.add(word)
        return ids

    def _refuse_ids(self, ids: set[str]) -> None:
        if not ids:
            return
        with closing(EntityTable(self._location)) as table:
            for entity in filter(None, map(table.get, ids)):
                raise _Objection(f"{entity.entity_id} is of the type {entity.entity_type}")
        if self._location.is_neotoma:
            self._ask_store(ids)

    def _ask_store(self, ids: set[str]) -> None:
        """Only the store knows the ids of records, and of what was deleted. The call is bound for it anyway."""
        from daemon_runtime.store.neotoma.reading import type_of

        deadline = time.monotonic() + _LOOKUP_SECONDS
        if len(self._foreign) > _MOST_REMEMBERED:
            self._foreign.clear()
        for entity_id in sorted(ids):
            if time.monotonic() > deadline:
                raise StoreError("it names too many entities; send fewer in one call")
            if (entity_type := type_of(self._client, entity_id)) in our_schemas():
                raise _Objection(f"{entity_id} is of the type {entity_type}")
            if entity_type:
                self._foreign.add(entity_id)

    @cached_property
    def _client(self) -> "Client":
        from daemon_runtime.store.neotoma.client import Client

        if not self._location.has_credentials:
            raise StoreError(
                f"the proxy cannot ask the store; give it {environment.NEOTOMA_URL} and {environment.NEOTOMA_TOKEN}"
            )
        return Client(self._location, patience=_LOOKUP_SECONDS)
