"""The calls to Neotoma 0.22's MCP tools that cannot change our entities, nor how Neotoma treats them.

Neotoma finds the entity to write by its id, or by a hash of `<type>:<name>`. So a write is harmless if each id in it
is that of someone else's entity, and each type in it is someone else's and cannot be turned into another.
"""

import re
import time
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from daemon_runtime.base import environment
from daemon_runtime.base.errors import StoreError
from daemon_runtime.base.redaction import shorten
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import GRANT
from daemon_runtime.store.schemas import our_schemas

if TYPE_CHECKING:
    from daemon_runtime.store.neotoma.client import Client

# These decide which writes Neotoma refuses, who else may write to it, and whom it tells of changes.
_NEOTOMA_SETTINGS = ("instance_policy", "peer_config", "submission_config", "subscription")
_ALIASES = {"data_policy": "instance_policy", "store_policy": "instance_policy"}
# No colon, which could shift the border between type and name. No more than Neotoma keeps, and nothing that it folds.
_TYPE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_ -]{0,63}")
_ENTITY_ID = re.compile(r"ent_[0-9a-f]{24}")
# An interpretation gives an object of these types, or of one with no schema, any type of which it has two required
# fields.
_VAGUE_TYPES = ("note", "generic")
# Neotoma falls back on its built-in schema where none is registered.
_BUILT_IN_REQUIRED = {GRANT: frozenset(["label", "capabilities", "status"])}
_LOOKUP_SECONDS = 3.0
_MOST_REMEMBERED = 100_000
_ASK = "ask an operator to make that change"


class _Doubt(Exception):
    """Says why a call is not known to be harmless, and what to do."""


class _Touched(Struct):
    """What a call names, and only the store can judge."""

    ids: set[str] = set()
    subscriptions: set[str] = set()
    entities: list[tuple[str, frozenset[str]]] = []
    """The type and the field names of each."""
    is_interpreted: bool = False


# Raises `_Doubt`, or notes what the value touches.
_Shape = Callable[[Any, _Touched], None]


def _quote(value: object) -> str:
    return f"`{shorten(str(value), 80)}`"


def _stem(entity_type: str) -> str:
    """Neotoma takes another case, other separators or a plural for the same type."""
    return re.sub("[^a-z0-9]", "", entity_type.lower()).rstrip("eisy")


@cache
def _protected() -> dict[str, str]:
    names = {name: name for name in (*our_schemas(), *_NEOTOMA_SETTINGS)} | _ALIASES
    return {_stem(spelling): name for spelling, name in names.items()}


def _anything(value: Any, touched: _Touched) -> None:
    pass


def _type(value: Any, touched: _Touched) -> None:
    if not (isinstance(value, str) and _TYPE_NAME.fullmatch(value)):
        raise _Doubt(f"{_quote(value)} is not a plain `entity_type`; give one of up to 64 letters, digits and `_`")
    if protected := _protected().get(_stem(value)):
        raise _Doubt(f"it writes the entity type {protected}; {_ASK}")


def _id(value: Any, touched: _Touched) -> None:
    if not (isinstance(value, str) and _ENTITY_ID.fullmatch(value)):
        raise _Doubt(f"{_quote(value)} is not an entity's id; give it as Neotoma does")
    touched.ids.add(value)


def _subscription(value: Any, touched: _Touched) -> None:
    touched.subscriptions.add(str(value))


def _entity(value: Any, touched: _Touched) -> None:
    if not isinstance(value, Mapping) or "__proto__" in value:
        raise _Doubt("an entity is not a plain object; send one with an `entity_type` and its fields")
    entity_type = value.get("entity_type", value.get("type"))
    _type(entity_type, touched)
    if value.get("target_id") is not None:
        _id(value["target_id"], touched)
    touched.entities.append((entity_type, frozenset(name.replace("\ufeff", " ").strip().lower() for name in value)))


def _submitted(value: Any, touched: _Touched) -> None:
    """Neotoma lays these fields over the submission's type, which is checked by itself."""
    _entity({"entity_type": "submission", **value} if isinstance(value, Mapping) else value, touched)


def _interpretation(value: Any, touched: _Touched) -> None:
    touched.is_interpreted = True


def _file_path(value: Any, touched: _Touched) -> None:
    """Any other file is kept as it is."""
    if not isinstance(value, str) or value.lower().endswith(".parquet"):
        raise _Doubt("the rows of a Parquet file become entities unchecked; send them as `entities`")


def _bundle_action(value: Any, touched: _Touched) -> None:
    if value not in ("list", "info"):
        raise _Doubt(f"it changes which types Neotoma takes; {_ASK}")


def _from_peer(value: Any, touched: _Touched) -> None:
    raise _Doubt(f"it lets another server write entities of any type; {_ASK}")


def _each(shape: _Shape) -> _Shape:
    def check(value: Any, touched: _Touched) -> None:
        if not isinstance(value, list | tuple):
            raise _Doubt(f"{_quote(value)} is not a list; send a JSON array")
        for item in value:
            shape(item, touched)

    return check


def _object(free: str, **checked: _Shape) -> _Shape:
    """`free` names the fields that may hold anything. A field that is not named may be one of a later Neotoma."""
    shapes = dict.fromkeys([*free.split(), "user_id", "idempotency_key"], _anything) | checked

    def check(value: Any, touched: _Touched) -> None:
        if not isinstance(value, Mapping):
            raise _Doubt(f"{_quote(value)} is not an object; send a JSON object")
        for name, item in value.items():
            if name not in shapes:
                raise _Doubt(f"{_quote(name)} is not known to be harmless; leave it out")
            if item is not None:
                shapes[name](item, touched)

    return check


_RELATIONSHIP = _object(
    "relationship_type source_index target_index source_id metadata reason", source_entity_id=_id, target_entity_id=_id
)
_STORE = _object(
    "file_idempotency_key file_content mime_type original_filename source_storage source_priority observation_source"
    " commit strict intake external_actor source_peer_id",
    entities=_each(_entity),
    relationships=_each(_RELATIONSHIP),
    interpretation=_interpretation,
    file_path=_file_path,
)
# Not `aliases` and `derived_entities`, by which one type's writes become another's.
_SCHEMA = _object(
    "fields canonical_name_fields canonical_name_strict identity_opt_out identity_search_fields name_collision_policy"
    " temporal_fields reference_fields query_synonyms person_data lawful_basis_field provenance_field content_field"
    " constraint_violation_policy duplicate_detection_fields duplicate_detection_threshold agent_instructions"
    " store_warnings"
)
_REPORTER = "reporter_git_sha reporter_git_ref reporter_channel reporter_app_version"
# Neotoma marks few of these as read-only.
_READS = """
    analyze_schema_candidates audit_undeclared_fragments describe_entity_type describe_instance_policy
    get_authenticated_user get_entity_submission_status get_entity_type_counts get_issue_status get_peer_status
    get_relationship_snapshot get_schema_recommendations get_session_identity get_subscription_status
    identify_entity_by_signals list_entity_submissions list_entity_types list_interpretations list_observations
    list_peers list_potential_duplicates list_recent_changes list_relationships list_subscriptions list_timeline_events
    neotoma_turn_summary npm_check_update parse_file query_contacts_at_company retrieve_entities
    retrieve_entity_by_identifier retrieve_entity_snapshot retrieve_field_provenance retrieve_file_url
    retrieve_graph_neighborhood retrieve_related_entities
"""

TOOLS: dict[str, _Shape] = {
    **dict.fromkeys(_READS.split(), _anything),
    **dict.fromkeys(["store", "store_structured", "store_unstructured"], _STORE),
    **dict.fromkeys(["create_relationship", "delete_relationship", "restore_relationship"], _RELATIONSHIP),
    **dict.fromkeys(["delete_entity", "restore_entity"], _object("reason", entity_id=_id, entity_type=_type)),
    **dict.fromkeys(["add_peer", "sync_peer", "resolve_sync_conflict"], _from_peer),
    "create_relationships": _object("source_id", relationships=_each(_RELATIONSHIP)),
    "create_interpretation": _object(
        "interpretation_config", source_id=_interpretation, entities=_each(_entity), relationships=_each(_RELATIONSHIP)
    ),
    "correct": _object("field value", entity_id=_id, entity_type=_type),
    "merge_entities": _object("merge_reason", from_entity_id=_id, to_entity_id=_id),
    "split_entity": _object(
        "predicate reason",
        source_entity_id=_id,
        new_entity=_object("canonical_name", entity_type=_type, target_entity_id=_id),
    ),
    "register_schema": _object(
        "reducer_config schema_version user_specific activate force", entity_type=_type, schema_definition=_SCHEMA
    ),
    "update_schema_incremental": _object(
        "fields_to_add fields_to_remove canonical_name_fields schema_version user_specific activate migrate_existing"
        " force",
        entity_type=_type,
    ),
    "submit_entity": _object("initial_message", entity_type=_type, fields=_submitted),
    "add_entity_message": _object("message", entity_id=_id),
    "sync_entity_submissions": _object("entity_type"),
    "submit_issue": _object(
        f"title body labels visibility target_repo reporter_ci_run_id reporter_patch_source_id {_REPORTER}",
        entity_ids_to_link=_each(_id),
        conversation_turn_id=_id,
    ),
    "add_issue_message": _object(
        f"issue_number body guest_access_token {_REPORTER}", entity_id=_id, entity_ids_to_link=_each(_id)
    ),
    "sync_issues": _object("state labels since push"),
    "publish_rendered_page": _object("title html_body custom_css meta_description", entity_id=_id),
    "subscribe": _object("entity_types entity_ids event_types delivery_method webhook_url webhook_secret max_failures"),
    "unsubscribe": _object("", subscription_id=_subscription),
    "remove_peer": _object("peer_id"),
    "health_check_snapshots": _object("auto_fix"),
    "manage_bundles": _object("bundle", action=_bundle_action),
}


class NeotomaCalls:
    """Asks the store what the arguments cannot tell. The call is bound for it anyway."""

    def __init__(self, location: StoreLocation) -> None:
        self._location = location
        self._foreign_ids: set[str] = set()

    def doubt(self, tool: str, arguments: Mapping[str, Any]) -> str | None:
        touched = _Touched()
        try:
            TOOLS[tool](arguments, touched)
            if unknown := touched.ids - self._foreign_ids:
                self._check_ids(unknown)
            if touched.is_interpreted:
                self._check_interpreted(set(touched.entities))
            if touched.subscriptions:
                self._check_subscriptions(touched.subscriptions)
        except _Doubt as doubt:
            return str(doubt)
        return None

    def _check_ids(self, ids: set[str]) -> None:
        from daemon_runtime.store.neotoma.reading import type_of

        client = self._client
        deadline = time.monotonic() + _LOOKUP_SECONDS
        if len(self._foreign_ids) > _MOST_REMEMBERED:
            self._foreign_ids.clear()
        for entity_id in sorted(ids):
            if time.monotonic() > deadline:
                raise StoreError("it names too many entities; send it again, or fewer in one call")
            entity_type = type_of(client, entity_id)
            if entity_type is None:
                # Ids can be worked out in advance, so this may be the id of a row or a record that is yet to come.
                raise _Doubt(f"there is no entity {entity_id}; retrieve the entity to find its id")
            if _stem(entity_type.partition(":")[0]) in _protected():
                raise _Doubt(f"{entity_id} is of the type {entity_type}; {_ASK}")
            self._foreign_ids.add(entity_id)

    def _check_interpreted(self, entities: set[tuple[str, frozenset[str]]]) -> None:
        from daemon_runtime.store.neotoma.schema_registry import active_schema

        @cache
        def keeps_type(name: str) -> bool:
            # Asked for `Note`, Neotoma answers with the schema of `note`.
            schema = active_schema(self._client, name)
            return schema is not None and schema.entity_type == name and name not in _VAGUE_TYPES

        for entity_type, names in entities:
            for protected, required in self._required_fields.items():
                if len(shared := sorted(names & required)) >= 2 and not keeps_type(entity_type):
                    raise _Doubt(
                        f"an interpretation may take an object with `{shared[0]}` and `{shared[1]}` for the type"
                        f" {protected}; store it without one"
                    )

    @cached_property
    def _required_fields(self) -> dict[str, frozenset[str]]:
        """As this store defines them, which may be as another program did."""
        from daemon_runtime.store.neotoma.schema_registry import active_schema

        schemas = {name: active_schema(self._client, name) for name in _protected().values()}
        return _BUILT_IN_REQUIRED | {
            name: frozenset(
                field.lower() for field, spec in schema.schema_definition["fields"].items() if spec.get("required")
            )
            for name, schema in schemas.items()
            if schema
        }

    def _check_subscriptions(self, ids: set[str]) -> None:
        from daemon_runtime.store.neotoma.events import subscriptions

        for subscription in subscriptions(self._client):
            if subscription.subscription_id in ids and our_schemas().keys() & (subscription.watch_entity_types or ()):
                raise _Doubt(f"that subscription may bring revocations to a host; {_ASK}")

    @cached_property
    def _client(self) -> "Client":
        from daemon_runtime.store.neotoma.client import Client

        if not self._location.has_credentials:
            raise StoreError(
                f"the proxy cannot ask the store; give it {environment.NEOTOMA_URL} and {environment.NEOTOMA_TOKEN}"
            )
        return Client(self._location, patience=_LOOKUP_SECONDS)
