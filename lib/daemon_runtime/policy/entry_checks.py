"""What our own writers accept as an entry. They refuse every key that they do not know, so a slip lifts no limit."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.base.terminal import printable
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.builtins import BUILTINS
from daemon_runtime.policy.capability import KEYS as CAPABILITY_KEYS
from daemon_runtime.policy.capability import NEOTOMA_OPS, OP_FORMS, Capability
from daemon_runtime.policy.constraints import PREFIXES, WHOLE_KEYS

_NEOTOMA_KEYS = ("op", "entity_types", "repos")


class GrantError(InputError):
    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place: Sequence[str | int] = place


def time_text(seconds: float) -> str:
    return format_time(seconds).replace(".000000", "")


def clean_entry(capability: Capability, *place: str | int) -> dict[str, Any]:
    entry, op = capability.entry, capability.op

    def fault(message: str) -> GrantError:
        # Messages quote the key at fault first.
        key = message.split("`")[1] if "`" in message else "op"
        if isinstance(entry.get("param_constraints"), Mapping) and key in entry["param_constraints"]:
            return GrantError(f"in `{op}`: {message}", *place, "param_constraints", key)
        return GrantError(f"in `{op}`: {message}", *place, "limits" if key in ("per", "shared", "then") else key)

    if capability.problem:
        raise fault(capability.problem)
    for text in (op, *map(str, entry.get("param_constraints") or () if capability.kind else ())):
        if printable(text) != text:
            raise fault(f"`{printable(text)}` holds an invisible character; type it again")
    if op in BUILTINS:
        raise fault(f"unknown op; write `builtin:{op}`")
    if capability.kind is None and op not in NEOTOMA_OPS:
        raise fault(f"unknown op{suggestion(op, NEOTOMA_OPS)}; write {OP_FORMS}")
    keys = (*CAPABILITY_KEYS, *(["after"] if capability.after else [])) if capability.kind else _NEOTOMA_KEYS
    for key in entry:
        if key not in keys:
            raise fault(f"unknown key `{key}`{suggestion(str(key), keys)}; this op takes {', '.join(keys)}")
    for key in capability.constraints.ignored:
        known = [*WHOLE_KEYS, *(f"{prefix}_<field>" for prefix in PREFIXES)]
        raise fault(f"unknown constraint `{key}`{suggestion(key, WHOLE_KEYS)}; write one of {', '.join(known)}")
    if "param_constraints" in entry and entry["param_constraints"] is None:
        raise fault("`param_constraints` has no value; indent the constraints under it, or remove it")
    ends = {"expires_at": time_text(capability.expires_at)} if capability.expires_at < inf else {}
    return {**entry, "op": op, **ends}
