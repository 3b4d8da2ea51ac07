"""Finds an agent that can read a stranger's text, read private data and send outward, with no rule in between."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import merge
from typing import Literal

from daemon_runtime.admin.lint.problems import Note
from daemon_runtime.admin.lint.toolset import Toolset
from daemon_runtime.admin.pins import Definition
from daemon_runtime.policy.calls import BUILTIN, Call, split_label
from daemon_runtime.policy.decider import Decider

LeakPart = Literal["untrusted", "private", "sends"]
_BUILTINS: dict[LeakPart, tuple[str, ...]] = {
    "untrusted": ("WebFetch", "WebSearch"),
    "private": ("Read", "Grep", "Bash"),
    # A URL carries data out as well as a mail does.
    "sends": ("WebFetch",),
}


def _part_of(definition: Definition) -> LeakPart | None:
    """By the tool's hints. In MCP, one that says nothing may change things in an open world."""
    hints = annotations if isinstance(annotations := definition.get("annotations"), dict) else {}
    if hints.get("readOnlyHint") is True:
        return "untrusted" if hints.get("openWorldHint") is True else "private"
    return None if hints.get("openWorldHint") is False else "sends"


class LeakFinder:
    def __init__(self, tools: Toolset) -> None:
        calls: list[tuple[LeakPart | None, Call]] = [
            (part, Call(BUILTIN, name, {}, kind="builtin")) for part, names in _BUILTINS.items() for name in names
        ]
        calls += ((_part_of(it), Call(*split_label(label), {})) for label, it in tools.definitions.items())
        self._calls = [call for _, call in calls]
        self._places: dict[tuple[LeakPart | None, str], list[int]] = defaultdict(list)
        """By a part and an op, the calls of that part which the op could grant."""
        for at, (part, call) in enumerate(calls):
            wildcards = ("builtin:*",) if call.kind == "builtin" else (f"tool:{call.server}:*", "tool:*")
            for op in (call.op, *wildcards):
                self._places[part, op].append(at)

    def _candidates(self, decider: Decider, part: LeakPart) -> Iterator[Call]:
        ops = {entry.capability.op for entry in decider.held.capabilities.entries}
        return map(self._calls.__getitem__, merge(*(self._places.get((part, op), ()) for op in ops)))

    def leak(self, decider: Decider) -> Note | None:
        if decider.blocked or decider.mode == "permissive":
            return None
        marked = {
            mark: it.capability.op
            for it in decider.held.marking.entries
            if not it.ended
            for mark in it.capability.marks
        }
        untrusted = marked.get("untrusted") or self._first(decider, self._candidates(decider, "untrusted"))
        private = untrusted and (marked.get("private") or self._first(decider, self._candidates(decider, "private")))
        unguarded = (it for it in self._candidates(decider, "sends") if _is_unguarded(decider, it, set(marked)))
        if not (private and (sends := self._first(decider, unguarded))):
            return None
        problem = f"{untrusted} reads untrusted input, {private} reads private data, and {sends} can send it out"
        marks = (
            ""
            if {"untrusted", "private"} <= marked.keys()
            else "give the first two `marks: [untrusted]` and `marks: [private]`, and "
        )
        return "warn", "leak", f"{problem}; {marks}add `deny: [{{op: {sends}, after: [untrusted, private]}}]`"

    def _first(self, decider: Decider, calls: Iterable[Call]) -> str | None:
        return next((it.op for it in calls if decider.route(it.kind, it.server, it.name).readings), None)


def _is_unguarded(decider: Decider, call: Call, marks: set[str]) -> bool:
    route = decider.route(call.kind, call.server, call.name)
    # Where the grant has marks on a tool, they say what it is for, and its server's silence does not.
    if route.marking and call.kind == "tool":
        return False
    if any(it.capability.after and it.capability.after <= marks for it in route.denials):
        return False
    consents = (it.capability.consent for it in route.all_entries if it.capability.asks)
    return not any(it and it.unless is None and it.after <= marks for it in consents)
