"""What our own writers accept. They refuse every key that they do not know, so that a slip cannot lift a limit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from daemon_runtime.base.documents import Document, Place
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import near_miss, suggestion
from daemon_runtime.base.terminal import printable
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.builtins import BUILTINS
from daemon_runtime.policy.capability import KEYS as CAPABILITY_KEYS
from daemon_runtime.policy.capability import NEOTOMA_OPS, Capability
from daemon_runtime.policy.constraints import ALIASES, PREFIXES
from daemon_runtime.policy.grant import AgentGrant, identity_of
from daemon_runtime.policy.subject import subject_problem

_TEXT_KEYS = ("match_sub", "aauth_sub", "match_iss", "match_thumbprint", "label", "notes", "status_reason")
_KEYS = (*_TEXT_KEYS, "status", "enforcement", "expires_at", "recipients", "capabilities", "tool_capabilities")
_NEOTOMA_KEYS = ("op", "entity_types", "repos")


class GrantError(InputError):
    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place: Place = place


def read_grants(path: str | Path) -> list[dict[str, Any]]:
    """One grant or a list of them, as JSON or YAML. The first fault is reported with its line."""
    document = Document.read(path)
    found: list[tuple[Place, Any]] = []
    for index, value in enumerate(document.values):
        found += (
            [((index, at), item) for at, item in enumerate(value)] if isinstance(value, list) else [((index,), value)]
        )
    if not found:
        raise InputError(f'{document.name} holds no grant; write one as {{"match_sub": "...", "capabilities": [...]}}')
    grants: dict[object, dict[str, Any]] = {}
    for place, raw in found:
        try:
            fields = clean_grant(raw)
            if grants.setdefault(identity_of(fields), fields) is not fields:
                raise GrantError("an earlier grant has the same identity; merge the two")
        except GrantError as error:
            raise InputError(f"{document.where((*place, *error.place))}: {error}") from None
    return list(grants.values())


def clean_grant(raw: object) -> dict[str, Any]:
    """The grant in the one shape that we store. It has `status` and `capabilities` only if `raw` has."""
    if not isinstance(raw, Mapping):
        raise GrantError('a grant must be an object; write it as {"match_sub": "...", "capabilities": [...]}')
    for key, value in raw.items():
        if key not in _KEYS:
            meant = near_miss(str(key), _KEYS)
            hint = f" (did you mean `{meant}`?)" if meant else suggestion(str(key), _KEYS)
            raise GrantError(f"unknown key `{key}`{hint}; a grant takes {', '.join(_KEYS[:-1])}", key)
        if key in _TEXT_KEYS and not isinstance(value, str | None):
            raise GrantError(f"`{key}` must be text; put it in quotes", key)
        if value is None and key in ("capabilities", "enforcement", "status"):
            raise GrantError(f"`{key}` has no value; give it one, or remove it", key)
    grant = AgentGrant.from_entity(raw)
    if not (grant.match_sub or grant.match_thumbprint):
        raise GrantError("the grant names nobody; add `match_sub`")
    # Pasted text may carry such a character, and the grant would then bind nobody.
    if problem := subject_problem(grant.holder):
        raise GrantError(problem, "match_sub")
    if raw.get("aauth_sub") and raw["aauth_sub"].strip() != grant.match_sub:
        raise GrantError("`aauth_sub` and `match_sub` differ; keep `match_sub`", "aauth_sub")
    if grant.problem:
        raise GrantError(
            grant.problem,
            next(
                (key for key in _KEYS if f"`{key}`" in grant.problem),
                "expires_at" if "time" in grant.problem else "capabilities",
            ),
        )
    declares = "capabilities" in raw or "tool_capabilities" in raw
    fields = {
        "match_sub": grant.match_sub,
        "match_iss": grant.match_iss,
        "match_thumbprint": grant.match_thumbprint,
        "label": grant.label or None,
        "notes": raw.get("notes"),
        "status": grant.status if "status" in raw else None,
        # An empty list would otherwise read as an agent that is not migrated yet.
        "enforcement": grant.enforcement or ("enforced" if declares and not grant.capabilities else None),
        "expires_at": None if grant.expires_at is None else format_time(grant.expires_at).replace(".000000", ""),
        "recipients": list(grant.recipients) if "recipients" in raw else None,
        "capabilities": [_clean_entry(entry, at) for at, entry in enumerate(grant.capabilities)] if declares else None,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _clean_entry(capability: Capability, index: int) -> dict[str, Any]:
    entry, op = capability.entry, capability.op

    def fault(message: str) -> GrantError:
        # Messages quote the key at fault first.
        key = message.split("`")[1] if "`" in message else "op"
        inner = isinstance(entry.get("param_constraints"), Mapping) and key in entry["param_constraints"]
        return GrantError(
            f"in `{op}`: {message}", "capabilities", index, *(["param_constraints"] if inner else []), key
        )

    if capability.problem:
        raise fault(capability.problem)
    for text in (op, *map(str, entry.get("param_constraints") or () if capability.kind else ())):
        if printable(text) != text:
            raise fault(f"`{printable(text)}` holds an invisible character; type it again")
    if op in BUILTINS:
        raise fault(f"unknown op; write `builtin:{op}`")
    if capability.kind is None and op not in NEOTOMA_OPS:
        forms = "tool:<server>:<tool>, builtin:<Name>, resource:<server>:<uri> or prompt:<server>:<name>"
        raise fault(f"unknown op{suggestion(op, NEOTOMA_OPS)}; write {forms}")
    keys = CAPABILITY_KEYS if capability.kind else _NEOTOMA_KEYS
    for key in entry:
        if key not in keys:
            raise fault(f"unknown key `{key}`{suggestion(str(key), keys)}; this op takes {', '.join(keys)}")
    for key in capability.constraints.ignored:
        known = [*ALIASES, *(f"{prefix}_<field>" for prefix in PREFIXES)]
        raise fault(f"unknown constraint `{key}`{suggestion(key, ALIASES)}; write one of {', '.join(known)}")
    if "param_constraints" in entry and entry["param_constraints"] is None:
        raise fault("`param_constraints` has no value; indent the constraints under it, or remove it")
    return {**entry, "op": op}
