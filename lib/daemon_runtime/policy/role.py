"""The fields that say what an agent may do, which a grant and an `agent_role` have in common."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import near_miss, suggestion
from daemon_runtime.policy.builtins import BUILTINS
from daemon_runtime.policy.capability import Capability, entries_of, parse_capability, parse_denial
from daemon_runtime.policy.limits import OWN, Purse
from daemon_runtime.policy.reach import Reach, parse_reach
from daemon_runtime.policy.renames import FORMER_OPS, renames_in, with_former_ops

POLICY_FIELDS = ("capabilities", "deny", "files", "hosts", "env", "subagents", "recipients")
_OTHER_NAMES = {
    "expires": "expires_at", "expiry": "expires_at", "expiration": "expires_at", "denied": "deny", "denies": "deny",
    "forbid": "deny", "forbidden": "deny",
}  # fmt: skip


class Permissions(Struct, frozen=True):
    capabilities: tuple[Capability, ...] = ()
    deny: tuple[Capability, ...] = ()
    reach: Reach = Reach()
    recipients: tuple[str, ...] = ()
    subagents: "Mapping[str, Subagent] | None" = None
    """By type. None where the field is not stated, which leaves sub-agents all that their parent has."""
    temporary: tuple[Capability, ...] = ()
    """From `grant allow`. They permit as `capabilities` do, and set no mode."""

    @property
    def grants_anything(self) -> bool:
        """Whether it has a capability of ours, also one that has expired."""
        return any(capability.kind for capability in self.capabilities)


class Subagent(Struct, frozen=True):
    permissions: Permissions
    roles: tuple[str, ...]


def parse_permissions(fields: Mapping[str, Any], purse: Purse = OWN, recipients: Iterable[str] = ()) -> Permissions:
    """Raises InputError. `recipients` stand in where the fields have none."""
    listed = fields.get("recipients", list(recipients))
    if not isinstance(listed, list) or not all(isinstance(item, str) for item in listed):
        raise InputError('`recipients` must be a list of strings, as in ["bc1qalice"]')
    payees = tuple(listed)
    parsed = [parse_capability(entry, payees, purse) for entry in entries_of(fields.get("capabilities", []))]
    if "tool_capabilities" in fields:
        parsed = [capability for capability in parsed if capability.kind is None]
        parsed += [parse_capability(entry, payees, purse) for entry in entries_of(fields["tool_capabilities"])]
    if FORMER_OPS in fields:
        parsed = with_former_ops(parsed, renames_in(fields))
    denials = [parse_denial(entry, payees) for entry in entries_of(fields["deny"], "deny")] if "deny" in fields else ()
    subagents = _subagents(fields["subagents"], payees) if "subagents" in fields else None
    temporary = [parse_capability(entry, payees) for entry in entries_of(fields.get("temporary", []), "temporary")]
    return Permissions(tuple(parsed), tuple(denials), parse_reach(fields), payees, subagents, tuple(temporary))


def parse_role_names(raw: object) -> tuple[str, ...]:
    if not isinstance(raw, list) or not all(isinstance(name, str) and name.strip() for name in raw):
        raise InputError('`roles` must be a list of names, as in ["coder"]')
    return tuple(dict.fromkeys(name.strip() for name in raw))


def parse_narrowing(fields: object, part: str, recipients: Iterable[str] = (), *more_keys: str) -> Permissions:
    """The fields of `--only` or of a sub-agent. Nobody else writes these, so every unknown key is refused."""
    keys = ("capabilities", "deny", "files", "hosts", "recipients", *more_keys)
    if not isinstance(fields, Mapping):
        raise InputError('write an object, as in {"capabilities": ["builtin:Read"]}')
    for key, value in fields.items():
        if key not in keys or value is None:
            raise InputError(f"`{key}`{suggestion(str(key), keys)} is unknown or has no value; write {', '.join(keys)}")
    return parse_permissions(fields, Purse(part=part), recipients)


def _subagents(raw: object, recipients: tuple[str, ...]) -> dict[str, Subagent]:
    if not isinstance(raw, Mapping):
        raise InputError('`subagents` must be an object, as in {"reviewer": ["builtin:Read"]}')
    found = {}
    for name, stated in raw.items():
        try:
            if not name.strip() or "*" in name:
                raise InputError("a type is named in full; write each one out")
            fields = _sorted_out(stated) if isinstance(stated, list) else stated
            permissions = parse_narrowing(fields, subagent_part(name.strip()), recipients, "roles")
            found[name.strip()] = Subagent(permissions, parse_role_names(fields.get("roles", [])))
        except InputError as error:
            raise InputError(f"`subagents.{name}`: {error}") from None
    return found


def subagent_part(name: str) -> str:
    return f"subagent {name}"


def _sorted_out(listed: list[Any]) -> dict[str, Any]:
    """In a list, a role is `role:NAME`, `{role: NAME}`, or a name that no op could have."""
    fields: dict[str, list[Any]] = {"capabilities": [], "roles": []}
    for item in listed:
        if isinstance(item, Mapping) and item.keys() == {"role"}:
            fields["roles"].append(item["role"])
        elif item in BUILTINS:
            raise InputError(f"`{item}` could be a tool or a role; write `builtin:{item}` or `role:{item}`")
        elif isinstance(item, str) and (item.startswith("role:") or ":" not in item):
            fields["roles"].append(item.removeprefix("role:"))
        else:
            fields["capabilities"].append(item)
    return fields


def refuse_near_misses(keys: Iterable[object], restricting: Iterable[str]) -> None:
    """Misspelling a key that restricts would lift its restriction."""
    for key in map(str, keys):
        if meant := _OTHER_NAMES.get(key.lower()) or near_miss(key, restricting):
            raise InputError(f"unknown key `{key}`; write `{meant}`")


class Role(Struct, frozen=True):
    name: str
    permissions: Permissions = Permissions()
    problem: str = ""
    """Why it is unreadable. It then denies every call of its agents."""
    fields: Mapping[str, Any] = {}
    """As stored."""
    entity_id: str = ""

    @classmethod
    def from_fields(cls, entity_id: str, stored: Mapping[str, Any]) -> "Role":
        """Never raises: see `problem`."""
        fields = {key: value for key, value in stored.items() if value is not None}
        name = str(fields.get("role", "")).strip()
        try:
            if "roles" in fields:
                raise InputError("roles do not nest; list each of them in the grant's `roles`")
            if stray := fields.keys() & {"status", "enforcement", "expires_at", "temporary"}:
                raise InputError(f"`{min(stray)}` has no meaning in a role; set it in the grants that name the role")
            refuse_near_misses(fields.keys() - {*POLICY_FIELDS, "role", "role_id", "label", "notes"}, POLICY_FIELDS)
            permissions = parse_permissions(fields, Purse(name))
            if any(subagent.roles for subagent in (permissions.subagents or {}).values()):
                raise InputError("`subagents` in a role cannot name roles, which do not nest; list the capabilities")
            return cls(name, permissions, "", fields, entity_id)
        except InputError as error:
            return cls(name, Permissions(), str(error), fields, entity_id)

    def permissions_for(self, recipients: tuple[str, ...], part: str = "") -> Permissions:
        """A role without `recipients` takes those of the grant that names it."""
        if self.problem or not (recipients or part):
            return self.permissions
        return parse_permissions(self.fields, Purse(self.name, part), recipients)
