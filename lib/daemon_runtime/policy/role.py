"""The fields that say what an agent may do, which a grant and an `agent_role` have in common."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import near_miss
from daemon_runtime.policy.capability import Capability, entries_of, parse_capability, parse_denial
from daemon_runtime.policy.reach import Reach, parse_reach

POLICY_FIELDS = ("capabilities", "deny", "files", "hosts", "env", "recipients")
_OTHER_NAMES = {
    "expires": "expires_at", "expiry": "expires_at", "expiration": "expires_at", "denied": "deny", "denies": "deny",
    "forbid": "deny", "forbidden": "deny",
}  # fmt: skip


class Permissions(Struct, frozen=True):
    capabilities: tuple[Capability, ...] = ()
    deny: tuple[Capability, ...] = ()
    reach: Reach = Reach()
    recipients: tuple[str, ...] = ()

    @property
    def grants_anything(self) -> bool:
        """Whether it has a capability of ours, also one that has expired."""
        return any(capability.kind for capability in self.capabilities)


def parse_permissions(fields: Mapping[str, Any], role: str = "", recipients: Iterable[str] = ()) -> Permissions:
    """Raises InputError. `recipients` stand in where the fields have none."""
    listed = fields.get("recipients", list(recipients))
    if not isinstance(listed, list) or not all(isinstance(item, str) for item in listed):
        raise InputError('`recipients` must be a list of strings, as in ["bc1qalice"]')
    payees = tuple(listed)
    parsed = [parse_capability(entry, payees, role) for entry in entries_of(fields.get("capabilities", []))]
    if "tool_capabilities" in fields:
        parsed = [capability for capability in parsed if capability.kind is None]
        parsed += [parse_capability(entry, payees, role) for entry in entries_of(fields["tool_capabilities"])]
    denials = [parse_denial(entry, payees) for entry in entries_of(fields["deny"], "deny")] if "deny" in fields else ()
    return Permissions(tuple(parsed), tuple(denials), parse_reach(fields), payees)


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
            if stray := fields.keys() & {"status", "enforcement", "expires_at"}:
                raise InputError(f"`{min(stray)}` has no meaning in a role; set it in the grants that name the role")
            refuse_near_misses(fields.keys() - {*POLICY_FIELDS, "role", "role_id", "label", "notes"}, POLICY_FIELDS)
            return cls(name, parse_permissions(fields, name), "", fields, entity_id)
        except InputError as error:
            return cls(name, Permissions(), str(error), fields, entity_id)

    def permissions_for(self, recipients: tuple[str, ...]) -> Permissions:
        """A role without `recipients` takes those of the grant that names it."""
        if self.problem or not recipients or "recipients" in self.fields:
            return self.permissions
        return parse_permissions(self.fields, self.name, recipients)
