"""An `agent_grant` entity, read leniently in shape and strictly in meaning."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Protocol, TypeVar

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import near_miss
from daemon_runtime.base.timestamps import parse_time
from daemon_runtime.policy.capability import Capability, entries_of, parse_capability

Mode = Literal["permissive", "shadow", "enforced"]
Status = Literal["active", "suspended", "revoked"]
MODES: tuple[Mode, ...] = ("permissive", "shadow", "enforced")  # loosest first
STATUSES: tuple[Status, ...] = ("active", "suspended", "revoked")

# A `match_thumbprint` that starts with this names no key. It keeps Neotoma from admitting the agent.
NO_KEY = "no-key:"
# Misspelling one of these would lift a restriction, so a near miss makes the grant unreadable.
_RESTRICTING = ("status", "enforcement", "expires_at", "capabilities", "tool_capabilities", "match_thumbprint")
_HARMLESS = frozenset(
    ["bound_thumbprint", "match_sub", "match_iss", "aauth_sub", "label", "notes", "recipients", "status_reason"]
)
_OTHER_NAMES = {"expires": "expires_at", "expiry": "expires_at", "expiration": "expires_at"}

_Word = TypeVar("_Word", bound=str)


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
    recipients: tuple[str, ...] = ()
    capabilities: tuple[Capability, ...] = ()
    problem: str = ""
    """Why the grant is unreadable. It is then not live, and counts as declaring capabilities."""
    fields: Mapping[str, Any] = {}
    """As stored."""

    @classmethod
    def from_entity(cls, entity: HasSnapshot | Mapping[str, Any]) -> "AgentGrant":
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
            for key in map(str, fields.keys() - _RESTRICTING - _HARMLESS):
                if meant := _OTHER_NAMES.get(key.lower()) or near_miss(key, _RESTRICTING):
                    raise InputError(f"unknown key `{key}`; write `{meant}`")
            expires_at = parse_time(fields["expires_at"]) if fields.get("expires_at", "") != "" else None
            enforcement, recipients = _choice(fields, "enforcement", MODES), _recipients(fields)
            return cls(
                *identity,
                label,
                status,
                enforcement,
                expires_at,
                recipients,
                _capabilities(fields, recipients),
                fields=fields,
            )
        except InputError as error:
            return cls(*identity, label, status, problem=str(error), fields=fields)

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


def key_holder(thumbprint: str) -> str:
    return f"key:{thumbprint}"


def mode_of(grants: Iterable[AgentGrant], *, was_enforced: bool = False, default_ended: bool = False) -> Mode:
    """Step 5, over all of a subject's grants, live or not."""
    grants = list(grants)
    if explicit := [grant.enforcement for grant in grants if grant.enforcement]:
        mode = max(explicit, key=MODES.index)
    elif was_enforced or any(grant.problem or any(entry.kind for entry in grant.capabilities) for grant in grants):
        mode = "enforced"
    else:
        mode = "permissive"
    return "enforced" if mode == "permissive" and default_ended else mode


def _choice(fields: Mapping[str, Any], key: str, choices: tuple[_Word, ...]) -> _Word | None:
    if key not in fields:
        return None
    for choice in choices:
        if str(fields[key]).strip().lower() == choice:
            return choice
    raise InputError(f"`{key}` cannot be {fields[key]!r}; write {', '.join(choices[:-1])} or {choices[-1]}")


def _recipients(fields: Mapping[str, Any]) -> tuple[str, ...]:
    recipients = fields.get("recipients", [])
    if not isinstance(recipients, list) or not all(isinstance(item, str) for item in recipients):
        raise InputError('`recipients` must be a list of strings, as in ["bc1qalice"]')
    return tuple(recipients)


def _capabilities(fields: Mapping[str, Any], recipients: tuple[str, ...]) -> tuple[Capability, ...]:
    parsed = [parse_capability(entry, recipients) for entry in entries_of(fields.get("capabilities", []))]
    if "tool_capabilities" in fields:
        parsed = [capability for capability in parsed if capability.kind is None]
        parsed += [parse_capability(entry, recipients) for entry in entries_of(fields["tool_capabilities"])]
    return tuple(parsed)
