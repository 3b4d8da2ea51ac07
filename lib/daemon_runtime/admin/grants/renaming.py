"""Notes, in a grant or a role that is applied again, which of its limited ops have a new name."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import to_builtins

from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.capability import Capability, entries_of
from daemon_runtime.policy.limits import Purse
from daemon_runtime.policy.renames import FORMER_OPS, renames_after
from daemon_runtime.policy.role import parse_permissions


def with_renames(stored: Mapping[str, Any], change: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """`change`, with what lets its limits go on counting. Each new rename is added to `notes`."""
    if "capabilities" not in change or not (FORMER_OPS in stored or _limited_ops(stored) - _limited_ops(change)):
        return change
    before = _capabilities(stored)
    renames = renames_after(before, _capabilities(change), time.time())
    known = {(it.op, was) for it in before for limit in it.limits for was, _ in limit.former_ops}
    for it in renames:
        note = f"the limits of {it.op} also count what was spent as {it.was}"
        if (it.op, it.was) not in known and note not in notes:
            notes.append(note)
    return change | {FORMER_OPS: to_builtins(renames) or None} if renames or FORMER_OPS in stored else change


def _limited_ops(fields: Mapping[str, Any]) -> set[str]:
    """Far quicker than parsing, which most of a large fleet is then spared."""
    with suppress(InputError):
        entries = entries_of(fields.get("tool_capabilities") or fields.get("capabilities") or [])
        return {entry["op"] for entry in entries if entry.get("limits")}
    return set()


def _capabilities(fields: Mapping[str, Any]) -> tuple[Capability, ...]:
    with suppress(InputError):
        present = {name: value for name, value in fields.items() if value is not None}
        return parse_permissions(present, Purse(str(fields.get("role", "")))).capabilities
    return ()
