"""Lists, adds and removes the ACL's rows in a store. Each change binds this host's next call."""

import time
from collections.abc import Iterable, Mapping
from contextlib import closing

from msgspec import Struct

from daemon_runtime.admin.history.writing import changing, commit_policy
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import snake_case, suggestion
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.acl import EFFECTS, AclRow, Effect, ToolPattern, escape_glob, listed
from daemon_runtime.policy.builtins import MCP_PREFIX
from daemon_runtime.policy.calls import split_label
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import ACL, Change, Entity, EntityStore
from daemon_runtime.store.schemas import name_digest
from daemon_runtime.sync.refresh import refresh

LONGEST_PATTERN = 1024
PARTS = ("operator", "agent", "tool", "effect")
ANSWERED = "answered"


class NoSuchRow(InputError):
    pass


class StoredRow(Struct, frozen=True):
    """A row as the gate reads it, and where it came from."""

    id: str
    operator: str
    agent: str
    tool: str
    effect: Effect
    created_by: str | None
    created_at: str | None
    problem: str | None = None
    """Why the row does not mean what it says."""

    @classmethod
    def from_entity(cls, entity: Entity) -> "StoredRow":
        fields = entity.snapshot
        row = AclRow.from_fields(entity.entity_id, fields)
        return cls(
            row.entity_id,
            row.operator,
            row.agent,
            row.tool,
            row.effect,
            fields.get("created_by"),
            fields.get("created_at"),
            row.problem or None,
        )


def exactly(text: str) -> str:
    """A pattern that matches `text` alone, also after it is trimmed and printed."""
    return "".join(
        escape_glob(character) if character.isprintable() and not character.isspace() else f"[{character}]"
        for character in text
    )


def checked_pattern(part: str, text: str) -> str:
    text = text.strip()
    if not text:
        raise InputError(f"the {part} is empty; give a name, a glob, or * for all")
    if len(text) > LONGEST_PATTERN or text != text.encode(errors="replace").decode():
        raise InputError(f"the {part} must be UTF-8 text of at most {LONGEST_PATTERN} characters; shorten it with a *")
    return text


def _tool_pattern(text: str) -> str:
    """Refuses what can match nothing: such a deny would look as if it held."""
    tools = listed(checked_pattern("tool", text))
    for tool in tools or [""]:
        if problem := ToolPattern.parse(tool).problem if tool else "the tool is only commas; give a name or a glob":
            raise InputError(problem)
        if ":" not in tool and tool.startswith(MCP_PREFIX):
            pattern = ToolPattern.parse(tool)
            raise InputError(f"`{tool}` is Claude's name for a tool; write `{pattern.server}:{pattern.name}`")
    return ",".join(":".join(split_label(tool)) if ":" in tool else tool for tool in tools)


def _effect(text: str) -> Effect:
    for effect in EFFECTS:
        if effect == snake_case(text):
            return effect
    raise InputError(
        f"there is no effect `{text[:40]}`{suggestion(text[:40], EFFECTS)}; use deny, pre_approve or allow"
    )


def is_freeze(entity: Entity) -> bool:
    return bool(AclRow.from_fields("", entity.snapshot).freeze)


def list_rows(store: EntityStore) -> list[StoredRow]:
    """Without those of freezes, which only `unfreeze` removes."""
    refresh(store)
    with closing(EntityTable(store.location)) as table:
        return [StoredRow.from_entity(entity) for entity in table.of_type(ACL) if not is_freeze(entity)]


def row_fields(operator: str, agent: str, tool: str, effect: str) -> dict[str, str]:
    """From the parts as a person wrote them."""
    return _identified(
        checked_pattern("operator", operator), checked_pattern("agent", agent), _tool_pattern(tool), _effect(effect)
    )


def _identified(*parts: str) -> dict[str, str]:
    """The row's identity is its four parts, so that two writers at once still make one row."""
    return {"rule_id": name_digest(*parts), **dict(zip(PARTS, parts, strict=True))}


def new_row(fields: Mapping[str, object], by: str) -> Change:
    return Change(ACL, {**fields, "created_by": by, "created_at": format_time(time.time())})


def add_row(
    store: EntityStore, operator: str, agent: str, tool: str, effect: str, by: str, reason: str = ""
) -> tuple[StoredRow, bool]:
    """Takes the parts as a person wrote them. Returns the row, and whether it is new."""
    return _put(store, row_fields(operator, agent, tool, effect), by, "acl add", reason)


def put_row(
    store: EntityStore, operator: str, agent: str, tool: str, effect: Effect, by: str
) -> tuple[StoredRow, bool]:
    """For a person's lasting answer to a prompt. No file names such a row, and `--prune` leaves it."""
    return _put(store, {**_identified(operator, agent, tool, effect), ANSWERED: True}, by, "consent", "")


def _put(store: EntityStore, fields: Mapping[str, object], by: str, action: str, reason: str) -> tuple[StoredRow, bool]:
    for row in list_rows(store):
        if all(getattr(row, part) == fields[part] for part in PARTS):
            return row, False
    return StoredRow.from_entity(commit_policy(store, [new_row(fields, by)], action, reason)[0]), True


def find_rows(store: EntityStore, ids: Iterable[str]) -> list[StoredRow]:
    rows = {row.id: row for row in list_rows(store)}
    try:
        return [rows[row_id] for row_id in dict.fromkeys(map(str.strip, ids))]
    except KeyError as error:
        with closing(EntityTable(store.location)) as table:
            if (entity := table.get(error.args[0])) and entity.entity_type == ACL:
                raise InputError(f"{entity.entity_id} is a freeze; lift it with `grantgate unfreeze`") from None
        raise NoSuchRow(f"no ACL row has the id `{error.args[0][:80]}`; see `grantgate acl list`") from None


def remove_rows(store: EntityStore, rows: Iterable[StoredRow], reason: str = "") -> None:
    with changing(store):
        commit_policy(store, [], "acl remove", reason, removed=[it for row in rows if (it := store.get(row.id))])
