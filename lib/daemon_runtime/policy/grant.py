"""An `agent_grant` entity, read leniently in shape and strictly in meaning."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Protocol, TypeVar

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.timestamps import parse_time
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.role import (
    POLICY_FIELDS,
    Permissions,
    Role,
    parse_permissions,
    parse_role_names,
    refuse_near_misses,
)

Mode = Literal["permissive", "shadow", "enforced"]
Status = Literal["active", "suspended", "revoked"]
MODES: tuple[Mode, ...] = ("permissive", "shadow", "enforced")  # loosest first
STATUSES: tuple[Status, ...] = ("active", "suspended", "revoked")

# A `match_thumbprint` that starts with this names no key. It keeps Neotoma from admitting the agent.
NO_KEY = "no-key:"
# Stored in a grant that has what the first release would ignore, such as `deny`. To that release the key is a slip
# for `capabilities`, so it finds the grant unreadable and denies, rather than reading it as wider than it is.
FORMAT_KEY, FORMAT = "capabilities_v", 2
# Misspelling one of these would lift a restriction, so a near miss makes the grant unreadable.
_RESTRICTING = ("status", "enforcement", "expires_at", "tool_capabilities", "match_thumbprint", "roles", *POLICY_FIELDS)
_HARMLESS = (
    "bound_thumbprint",
    "match_sub",
    "match_iss",
    "aauth_sub",
    "label",
    "notes",
    "status_reason",
    "temporary",
    FORMAT_KEY,
)
_KNOWN = frozenset([*_RESTRICTING, *_HARMLESS])

_Allowed = TypeVar("_Allowed", bound=str)


class HasSnapshot(Protocol):
    @property
    def entity_id(self) -> str: ...
    @property
    def snapshot(self) -> Mapping[str, Any]: ...


def _text(value: object) -> str | None:
    return value.strip() or None if isinstance(value, str) else None


def subject_of(fields: Mapping[str, Any]) -> str | None:
    return _text(fields.get("match_sub")) or _text(fields.get("aauth_sub"))


def thumbprint_of(fields: Mapping[str, Any]) -> str | None:
    thumbprint = _text(fields.get("match_thumbprint"))
    # In Neotoma a real `match_thumbprint` would admit the key there too, so it may stand beside a placeholder.
    return _text(fields.get("bound_thumbprint")) if thumbprint is None or thumbprint.startswith(NO_KEY) else thumbprint


def identity_of(fields: Mapping[str, Any]) -> tuple[str | None, ...]:
    """What `grant apply` upserts by: the key, or else the subject with its issuer."""
    thumbprint = thumbprint_of(fields)
    return (thumbprint,) if thumbprint else (subject_of(fields), _text(fields.get("match_iss")))


class AgentGrant(Struct, frozen=True):
    grant_id: str
    match_sub: str | None = None
    match_iss: str | None = None
    match_thumbprint: str | None = None
    label: str = ""
    status: Status = "active"
    enforcement: Mode | None = None
    expires_at: float | None = None
    permissions: Permissions = Permissions()
    """Its own, without its roles'."""
    roles: tuple[str, ...] = ()
    problem: str = ""
    """Why the grant is unreadable. It then denies every call of its agent."""
    fields: Mapping[str, Any] = {}
    """As stored."""

    @classmethod
    def from_entity(
        cls,
        entity: HasSnapshot | Mapping[str, Any],
        parse: Callable[[Mapping[str, Any]], Permissions] = parse_permissions,
    ) -> "AgentGrant":
        """Takes a store's entity, its JSON form, or bare fields. Never raises: see `problem`."""
        if isinstance(entity, Mapping):
            grant_id, fields = str(entity.get("entity_id", "")), entity.get("snapshot", entity)
        else:
            grant_id, fields = entity.entity_id, entity.snapshot
        if not isinstance(fields, Mapping):
            return cls(grant_id, problem="it has no fields; apply the grant again")
        fields = {key: value for key, value in fields.items() if value is not None}
        identity = (grant_id, subject_of(fields), _text(fields.get("match_iss")), thumbprint_of(fields))
        label = _text(fields.get("label")) or ""
        status: Status = "active"
        try:
            status = _choice(fields, "status", STATUSES) or "active"
            refuse_near_misses(fields.keys() - _KNOWN, _RESTRICTING)
            if fields.get(FORMAT_KEY, FORMAT) != FORMAT:
                raise InputError("a later grantgate wrote it; upgrade this host")
            if is_pattern(identity[1] or ""):
                raise InputError(
                    "`match_sub` could be one agent with that very name, or a pattern for many, which it never is;"
                    " give each agent a grant, and put what they share in a role"
                )
            expires_at = parse_time(fields["expires_at"]) if fields.get("expires_at", "") != "" else None
            enforcement, permissions = _choice(fields, "enforcement", MODES), parse(fields)
            return cls(
                *identity,
                label,
                status,
                enforcement,
                expires_at,
                permissions,
                parse_role_names(fields.get("roles", [])),
                fields=fields,
            )
        except InputError as error:
            return cls(*identity, label, status, problem=str(error), fields=fields)

    @property
    def capabilities(self) -> tuple[Capability, ...]:
        return self.permissions.capabilities

    @property
    def recipients(self) -> tuple[str, ...]:
        return self.permissions.recipients

    @property
    def named_roles(self) -> list[str]:
        """Its own, and its sub-agents'."""
        return [*self.roles, *(name for it in (self.permissions.subagents or {}).values() for name in it.roles)]

    def mode(self, roles: Mapping[str, Role]) -> Mode | None:
        """None where it says nothing of the mode. What cannot be read may have had capabilities."""
        if self.enforcement:
            return self.enforcement
        named = (roles.get(name) for name in self.roles)
        by_role = any(role is None or role.problem or role.permissions.grants_anything for role in named)
        return "enforced" if self.problem or self.permissions.grants_anything or by_role else None

    @property
    def holder(self) -> str:
        """The subject, or `key:<thumbprint>` for a grant that names only a key."""
        return self.match_sub or key_holder(self.match_thumbprint or "")

    def state(self, now: float) -> str:
        """`active` exactly when the grant is live; else suspended, revoked, unreadable or expired."""
        if self.status != "active":
            return self.status
        if self.problem:
            return "unreadable"
        return "expired" if self.expires_at is not None and now >= self.expires_at else "active"

    @property
    def entity_id(self) -> str:
        return self.grant_id

    @property
    def aauth_sub(self) -> str:
        return self.match_sub or ""

    @property
    def is_active(self) -> bool:
        """By its status. It may still have expired: see `state`."""
        return self.status == "active" and not self.problem

    @property
    def is_suspended(self) -> bool:
        return self.status == "suspended"

    @property
    def is_revoked(self) -> bool:
        return self.status == "revoked"

    def has_capability(self, op: str) -> bool:
        """Whether it lists exactly this op. What a call may do is `Gate`'s to say."""
        return op in self.ops

    @property
    def ops(self) -> set[str]:
        return {capability.op for capability in self.capabilities}

    @property
    def tool_grants(self) -> dict[str, dict[str, Any]]:
        """Constraints by `<server>:<tool>`; of several entries for one tool, the first."""
        return {
            capability.op.removeprefix("tool:"): dict(capability.entry.get("param_constraints") or {})
            for capability in reversed(self.capabilities)
            if capability.kind == "tool" and not capability.problem
        }

    def tool_constraints(self, server: str, tool: str) -> dict[str, Any] | None:
        """The constraints of the most specific entry: `{}` is unconstrained, None is not granted."""
        ops, granted = self.ops, self.tool_grants
        key = next((key for key in (f"{server}:{tool}", f"{server}:*", "*") if f"tool:{key}" in ops), "")
        return granted.get(key)


def is_pattern(subject: str) -> bool:
    return "*" in subject


def key_holder(thumbprint: str) -> str:
    return f"key:{thumbprint}"


def mode_of(
    grants: Iterable[AgentGrant], roles: Mapping[str, Role], now: float, *,
    was_enforced: bool = False, default_ended: bool = False,
) -> Mode:  # fmt: skip
    """The strictest of an agent's live grants counts, and an ended grant can only make that stricter."""
    live: list[Mode] = []
    ended: list[Mode] = []
    for grant in grants:
        if mode := grant.mode(roles):
            (live if grant.state(now) == "active" else ended).append(mode)
    mode = max(live, key=MODES.index) if live else "enforced" if was_enforced else "permissive"
    return "enforced" if mode == "permissive" and default_ended else max([mode, *ended], key=MODES.index)


def _choice(fields: Mapping[str, Any], key: str, choices: tuple[_Allowed, ...]) -> _Allowed | None:
    if key not in fields:
        return None
    for choice in choices:
        if str(fields[key]).strip().lower() == choice:
            return choice
    raise InputError(f"`{key}` cannot be {fields[key]!r}; write {', '.join(choices[:-1])} or {choices[-1]}")
