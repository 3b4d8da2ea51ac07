"""Lets a limit go on counting when its server or tool gets a new name.

`grant apply` notes each rename in the grant or the role, so that every host and every store sees it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.capability import Capability

FORMER_OPS = "former_ops"
# For a limit per run.
_RUN_SECONDS = 86400


class Rename(Struct, frozen=True):
    op: str
    was: str
    until: int
    """When all that was spent under the former name has left the limit's window."""


def renames_in(fields: Mapping[str, Any]) -> list[Rename]:
    try:
        return msgspec.convert(fields.get(FORMER_OPS) or [], list[Rename])
    except msgspec.ValidationError:
        raise InputError(f"`{FORMER_OPS}` is not as `grant apply` wrote it; apply it again") from None


def with_former_ops(capabilities: list[Capability], renames: Sequence[Rename]) -> list[Capability]:
    def counting_on(capability: Capability) -> Capability:
        former = tuple((it.was, it.until) for it in renames if it.op == capability.op)
        return replace(capability, limits=tuple(replace(limit, former_ops=former) for limit in capability.limits))

    return [*map(counting_on, capabilities)]


def renames_after(before: Sequence[Capability], after: Sequence[Capability], now: float) -> list[Rename]:
    """All that still count after an edit."""
    old_ops, new_ops = {it.op for it in before}, {it.op for it in after}
    gone = [it for it in before if it.limits and it.op not in new_ops]
    come = [it for it in after if it.limits and it.op not in old_ops]
    found = [it for old in before if old.op in new_ops for it in _earlier(old, old.op)]
    for new in come:
        alike = [old for old in gone if _may_become(old, new)]
        for old in [it for it in alike if it.name == new.name or _replaces(new, it, come, gone)]:
            until = int(now + max(limit.window or _RUN_SECONDS for limit in (*old.limits, *new.limits))) + 1
            found += [Rename(new.op, old.op, until), *_earlier(old, new.op)]
    latest = {(it.op, it.was): it for it in sorted(found, key=lambda it: it.until)}
    return [it for _, it in sorted(latest.items()) if it.until > now and it.was not in new_ops]


def _replaces(new: Capability, old: Capability, come: list[Capability], gone: list[Capability]) -> bool:
    """Under another tool's name: with the very same limits, and where no other entry could be meant."""
    limits = [*map(str, new.limits)]
    rivals = ({it.op for it in side if [*map(str, it.limits)] == limits} for side in (come, gone))
    return [*rivals] == [{new.op}, {old.op}]


def _earlier(capability: Capability, op: str) -> list[Rename]:
    return [Rename(op, was, until) for limit in capability.limits for was, until in limit.former_ops]


def _may_become(old: Capability, new: Capability) -> bool:
    """A wildcard counts the tools below it already."""
    measures = [{name for limit in it.limits for name in limit.measures} for it in (old, new)]
    is_covered = "*" in (old.server, new.server) or (old.server == new.server and "*" in (old.name, new.name))
    return old.kind == new.kind == "tool" and not is_covered and not measures[0].isdisjoint(measures[1])
