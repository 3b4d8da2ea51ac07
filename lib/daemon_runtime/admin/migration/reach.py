"""`files` and `hosts` from the records of what enforcement would have stopped."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from daemon_runtime.admin.migration.history import hides, read_arguments
from daemon_runtime.admin.migration.verdicts import Judge, decider_over
from daemon_runtime.policy.builtins import COMMAND_TOOLS
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.capability import parse_capability
from daemon_runtime.policy.file_calls import FILE_TOOLS, path_arguments
from daemon_runtime.policy.files import CWD, is_inside, parse_folder
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.hosts import any_covers, parse_destination, url_destination
from daemon_runtime.policy.reach import Reach, named_line
from daemon_runtime.policy.role import Permissions
from daemon_runtime.store.protocol import Record

# One entry of `read`, `write` or `hosts`, after its key.
Need = tuple[str, str]

# A host that WebFetch reached freely. It needs an entry once `hosts` is stated.
_FETCHED = "fetched"
_MOST_ENTRIES = 50
_MOST_KNOWN = 10_000
_UNWEIGHED = ("permissive", "shadow_deny", "shadow_ask")
_SENSITIVE = re.compile(r"/[^/]*$|/(etc|proc|sys|dev|run|root|boot)/|/(home|Users|var)/[^/]+$|\$\{HOME\}$|.*/\.")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64")


class ReachSuggestion(Struct, frozen=True):
    additions: dict[str, Any]
    """`files` and `hosts` as a grant holds them, with only the entries to add."""
    notes: list[str]
    """What is left to a person, and why."""


def needs_of(record: Record) -> Iterator[Need]:
    if record.get("kind") not in ("builtin", "network") or record.get("result") != "allowed":
        return
    if record.get("decision") == "shadow_deny" and (line := named_line(record.get("reason") or "")):
        yield from ((line[0], entry) for entry in line[1])
    elif record.get("tool_name") == "WebFetch":
        with suppress(ValueError):
            yield _FETCHED, url_destination(read_arguments(record)[0].get("url")).entry


class ReachProbe:
    """Works out the needs of calls whose files and hosts the gate did not weigh, since it never got that far."""

    def __init__(self, stated: Sequence[Reach]) -> None:
        parts = [Permissions((parse_capability({"op": "builtin:*"}),)), *(Permissions(reach=it) for it in stated)]
        self._decider = decider_over([AgentGrant("", permissions=it) for it in parts], "agent")
        self._known: dict[object, list[Need]] = {}

    def needs(self, call: Call, records: Iterable[Record]) -> Iterator[Need]:
        judge = Judge(self._decider, call)
        for record in records:
            if recorded := list(needs_of(record)):
                yield from recorded
            if record.get("decision") not in _UNWEIGHED or any(key != _FETCHED for key, _ in recorded):
                continue
            if not (places := _places(call, read_arguments(record)[0])) and call.name not in FILE_TOOLS:
                continue
            if len(self._known) > _MOST_KNOWN:
                self._known.clear()
            if (key := (call.name, record.get("folder"), record.get("cwd"), *places)) not in self._known:
                decision = judge.decide_record(record)
                line = named_line(decision.reason) if decision.code == "out_of_reach" else None
                self._known[key] = [(line[0], entry) for entry in line[1]] if line else []
            yield from self._known[key]


def _places(call: Call, arguments: dict[str, Any]) -> list[str]:
    """The arguments that say which files or hosts a call touches. Of a command, only a redirection does."""
    if call.name in COMMAND_TOOLS:
        return [command] if re.search("[<>]", command := str(arguments.get("command"))) else []
    named = arguments.get("pattern" if call.name == "Glob" else "url")
    return [*path_arguments(arguments).values(), *([str(named)] if named else [])]


def suggest_reach(needs: Mapping[Need, int], stated: Sequence[Reach]) -> ReachSuggestion:
    """`needs` counts one agent's `needs_of`, and `stated` are its live grants' and roles'.

    An agent chooses what it touches, so nothing wide or private is suggested on its word alone.
    """
    wanted: dict[str, list[str]] = {"read": [], "write": [], "hosts": [], _FETCHED: []}
    notes = []
    for (key, entry), calls in sorted(needs.items(), key=lambda it: (-it[1], it[0])):
        with suppress(ValueError):
            if hides(entry) or _is_granted(key, entry, stated):
                continue
            if not _needs_a_person(key, entry):
                wanted[key].append(entry)
            elif key != _FETCHED:
                name = key if key == "hosts" else f"files.{key}"
                notes.append(
                    f"{entry!r} is wide or private, so add it to `{name}` by hand, if at all; calls: {calls:,}"
                )
    del notes[_MOST_ENTRIES:]
    fetched = wanted.pop(_FETCHED)
    if wanted["hosts"] and all(reach.hosts is None for reach in stated):
        wanted["hosts"] = list(dict.fromkeys(wanted["hosts"] + fetched))
    # A refusal lists the working folder beside what it asks for, since stating `write` replaces the default.
    if wanted["write"] == [CWD] and any(key == "write" and entry != CWD for key, entry in needs):
        wanted["write"] = []
    wanted["write"] = _outermost(wanted["write"])
    wanted["read"] = [it for it in _outermost(wanted["read"]) if not _covers(wanted["write"], it)]
    for key, entries in wanted.items():
        if len(entries) > _MOST_ENTRIES:
            notes.append(f"{len(entries) - _MOST_ENTRIES:,} rarer entries of `{key}` are left out; grant them by hand")
        wanted[key] = sorted(entries[:_MOST_ENTRIES])
    files = {key: wanted[key] for key in ("read", "write") if wanted[key]}
    additions = {"files": files, "hosts": wanted["hosts"]}
    return ReachSuggestion({key: it for key, it in additions.items() if it}, notes)


def _is_granted(key: str, entry: str, stated: Iterable[Reach]) -> bool:
    """Raises ValueError for an entry that is not one plain host or path."""
    if key in ("hosts", _FETCHED):
        to = parse_destination(entry, 443)
        return any(any_covers(reach.hosts or (), to) for reach in stated)
    if parse_folder(entry) != entry or "/../" in f"{entry}/":
        raise ValueError(entry)
    lists = (it for reach in stated for it in ((reach.write, reach.read) if key == "read" else (reach.write,)))
    return any(_covers(folders or (), entry) for folders in lists)


def _needs_a_person(key: str, entry: str) -> bool:
    if key in ("hosts", _FETCHED):
        return parse_destination(entry, 443).is_private
    return bool(_SENSITIVE.match(entry)) or (key == "write" and _covers(_SYSTEM, entry))


def _covers(folders: Iterable[str], path: str) -> bool:
    return any(is_inside(path, folder) for folder in folders)


def _outermost(paths: list[str]) -> list[str]:
    listed = set(paths)
    return [it for it in paths if listed.isdisjoint(it[: slash.start()] for slash in re.finditer("/", it))]
