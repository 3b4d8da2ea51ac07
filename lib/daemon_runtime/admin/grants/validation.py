"""What our own writers accept. They refuse every key that they do not know, so that a slip cannot lift a limit."""

from collections.abc import Mapping, Sequence
from typing import Any

from daemon_runtime.base.spelling import near_miss, suggestion
from daemon_runtime.base.terminal import printable
from daemon_runtime.policy.entry_checks import GrantError, clean_entry, time_text
from daemon_runtime.policy.grant import FORMAT_KEY, AgentGrant
from daemon_runtime.policy.role import POLICY_FIELDS, Permissions, Role, Subagent
from daemon_runtime.policy.subject import subject_problem
from daemon_runtime.store.schemas import name_digest

_TEXT_KEYS = ("match_sub", "aauth_sub", "match_iss", "match_thumbprint", "label", "notes", "status_reason", "role")
GRANT_KEYS = (*_TEXT_KEYS[:-1], "status", "enforcement", "expires_at", "roles", *POLICY_FIELDS)
ROLE_KEYS = ("role", "label", "notes", *POLICY_FIELDS)
# What a store adds, so that a grant or role that was read from one can be applied again.
_STORED_KEYS = ("tool_capabilities", FORMAT_KEY, "role_id", "rule_id")
_MAY_BE_NULL = (*_TEXT_KEYS, "expires_at", "recipients", "tool_capabilities")


def is_role(fields: Mapping[str, Any]) -> bool:
    return "role" in fields and not fields.keys() & {"match_sub", "aauth_sub", "match_thumbprint"}


def clean_grant(raw: object) -> dict[str, Any]:
    """A grant or a role in the one shape that we store. A grant has `status` and `capabilities` only if `raw` has."""
    if not isinstance(raw, Mapping):
        raise GrantError('a grant must be an object; write it as {"match_sub": "...", "capabilities": [...]}')
    fields = _clean_role(raw) if is_role(raw) else _clean_grant(raw)
    return {key: value for key, value in fields.items() if value is not None}


def check_keys(raw: Mapping[str, Any], what: str, keys: Sequence[str]) -> None:
    for key, value in raw.items():
        if key == "temporary":
            raise GrantError("`temporary` belongs in no file; use `grantgate grant allow`, or `expires_at`", key)
        if key not in keys and key not in _STORED_KEYS:
            meant = near_miss(str(key), keys)
            hint = f" (did you mean `{meant}`?)" if meant else suggestion(str(key), keys)
            raise GrantError(f"unknown key `{key}`{hint}; a {what} takes {', '.join(keys)}", key)
        if key in _TEXT_KEYS and not isinstance(value, str | None):
            raise GrantError(f"`{key}` must be text; put it in quotes", key)
        if value is None and key not in _MAY_BE_NULL:
            raise GrantError(f"`{key}` has no value; give it one, or remove it", key)


def _unreadable(problem: str) -> GrantError:
    """Messages quote the key at fault first."""
    quoted = problem.split("`")[1].split(".") if "`" in problem else []
    if quoted and quoted[0] in (*GRANT_KEYS, *ROLE_KEYS):
        return GrantError(problem, *quoted)
    return GrantError(problem, "expires_at" if "time" in problem else "capabilities")


def _clean_role(raw: Mapping[str, Any]) -> dict[str, Any]:
    if "roles" in raw:
        raise GrantError("roles do not nest; list each of them in the grant's `roles`", "roles")
    check_keys(raw, "role", ROLE_KEYS)
    role = Role.from_fields("", raw)
    if not role.name or printable(role.name) != role.name:
        raise GrantError("`role` must be a name without invisible characters; type it again", "role")
    if role.problem:
        raise _unreadable(role.problem)
    about = {"role_id": name_digest(role.name), "role": role.name, "label": raw.get("label"), "notes": raw.get("notes")}
    return about | clean_permissions(raw, role.permissions)


def _clean_grant(raw: Mapping[str, Any]) -> dict[str, Any]:
    check_keys(raw, "grant", GRANT_KEYS)
    grant = AgentGrant.from_entity(raw)
    if not (grant.match_sub or grant.match_thumbprint):
        raise GrantError("the grant names nobody; add `match_sub`")
    # Pasted text may carry an invisible character, and the grant would then bind nobody.
    if problem := subject_problem(grant.holder):
        raise GrantError(problem, "match_sub")
    if raw.get("aauth_sub") and raw["aauth_sub"].strip() != grant.match_sub:
        raise GrantError("`aauth_sub` and `match_sub` differ; keep `match_sub`", "aauth_sub")
    if grant.problem:
        raise _unreadable(grant.problem)
    fields = clean_permissions(raw, grant.permissions)
    declares = "capabilities" in raw or "tool_capabilities" in raw
    return fields | {
        "match_sub": grant.match_sub,
        "match_iss": grant.match_iss,
        "match_thumbprint": grant.match_thumbprint,
        "label": grant.label or None,
        "notes": raw.get("notes"),
        "status": grant.status if "status" in raw else None,
        "status_reason": raw.get("status_reason") if grant.status != "active" else None,
        # An empty list would otherwise read as an agent that is not migrated yet.
        "enforcement": grant.enforcement or ("enforced" if declares and not grant.capabilities else None),
        "expires_at": None if grant.expires_at is None else time_text(grant.expires_at),
        "roles": list(grant.roles) if "roles" in raw else None,
        "capabilities": fields["capabilities"] if declares else None,
    }


def clean_permissions(raw: Mapping[str, Any], permissions: Permissions) -> dict[str, Any]:
    """The fields that grants and roles share. None for one that is not stated."""
    return {
        "capabilities": [clean_entry(entry, "capabilities", at) for at, entry in enumerate(permissions.capabilities)],
        "deny": [clean_entry(entry, "deny", at) for at, entry in enumerate(permissions.deny)] or None,
        "recipients": list(permissions.recipients) if raw.get("recipients") is not None else None,
        **{key: raw.get(key) for key in ("files", "hosts", "env")},
        "subagents": None
        if permissions.subagents is None
        else _clean_subagents(raw["subagents"], permissions.subagents),
    }


def _clean_subagents(raw: Mapping[str, Any], subagents: Mapping[str, Subagent]) -> dict[str, Any]:
    """As written, once every entry has been checked."""
    for name, subagent in subagents.items():
        for entry in (*subagent.permissions.capabilities, *subagent.permissions.deny):
            clean_entry(entry, "subagents", name)
    return dict(raw)
