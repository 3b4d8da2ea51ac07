"""One agent's allowed, asking and denied entries, as the fields of a grant. Pure.

A deny beats an ask, and an ask an allow. Where a deny or an ask cannot be mapped, nothing that it may cover is granted.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from daemon_runtime.admin.migration import scoped_rules
from daemon_runtime.admin.migration.definitions import AgentDefinition, Unmapped
from daemon_runtime.admin.migration.merge import one_per_op
from daemon_runtime.admin.migration.tool_lists import GrantEntry, ToolNames, checked, split_scope
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import loose
from daemon_runtime.policy.acl import escape_glob, matches
from daemon_runtime.policy.builtins import COMMAND_TOOLS, MCP_PREFIX, claude_spelling
from daemon_runtime.policy.capability import parse_capability
from daemon_runtime.policy.file_calls import FILE_TOOLS
from daemon_runtime.policy.files import CWD, PathGlobs, is_inside

_EVERYTHING = {"*": ("tool:*", "builtin:*"), "mcp__*": ("tool:*",), "mcp__*__*": ("tool:*",)}
_CONSTRAINTS = "param_constraints"
_FETCH = "WebFetch"


class Translation:
    def __init__(self, definitions: Sequence[AgentDefinition], names: ToolNames) -> None:
        self.unmapped = [problem for definition in definitions for problem in definition.problems]
        self.notes = [note for definition in definitions for note in definition.notes]
        self._names = names
        self._denies: list[GrantEntry] = []
        self._closed: list[str] = []
        self._closed_domains: list[str] = []
        self._withheld: list[str] = []
        self._allowed: list[GrantEntry] = []
        self._asking: list[GrantEntry] = []
        self._scopes: list[tuple[str, str]] = []
        """Each tool that is allowed, with a folder or host of its own, or with "" for its defaults."""
        self._folders = [it for definition in definitions for it in definition.folders]
        for source, entry in ((it.source, entry) for it in definitions for entry in it.disallowed):
            with self._reporting(source, entry, restricts=True):
                self._deny(entry)
        self._closed_paths = PathGlobs(f"/{it}" for it in self._closed)
        for definition in definitions:
            for entry in definition.asked:
                with self._reporting(definition.source, entry, restricts=True):
                    self._ask(entry)
            for entry in definition.entries or ():
                with self._reporting(definition.source, entry, restricts=False):
                    self._allow(entry, definition)
        asking = one_per_op(it for it in self._asking if _CONSTRAINTS not in it)
        self.asking = list(self._permitted([*asking, *(it for it in self._asking if _CONSTRAINTS in it)]))
        always = {it["op"] for it in self.asking if it.keys() == {"op", "consent"}}
        self.wanted = one_per_op(it for it in self._permitted(self._allowed) if it["op"] not in always)

    @contextmanager
    def _reporting(self, source: str, entry: str, *, restricts: bool) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._withheld += [entry] * restricts
            self.unmapped.append(Unmapped(source, "it restricts, but " * restricts + str(error), entry))

    def _is_denied(self, entry: str, tool: str, place: str) -> bool:
        """A folder or a host is granted to all of an agent's tools, so a deny of the one tool would not close it."""
        if tool != _FETCH:
            is_denied = bool(self._closed_paths.match(f"/{place}"))
        else:
            is_denied = any(matches(place, domain) for domain in self._closed_domains)
            if place and not is_denied and any(matches(domain, place) for domain in self._closed_domains):
                self.notes.append(f"`{entry}` opens all of its hosts to commands, also those denied to WebFetch")
        if is_denied:
            self.notes.append(f"`{entry}` is not granted, since the source also denies it")
        return is_denied

    def _scoped(self, entry: str) -> tuple[str, str]:
        """The tool and its path or domain; "" for any other entry, and for one that the operator has mapped."""
        tool, scope = split_scope(entry)
        is_ours = (tool in FILE_TOOLS or tool == _FETCH) and scope and entry not in self._names.mapping
        return (tool, scope) if is_ours else ("", "")

    def _allow(self, entry: str, definition: AgentDefinition) -> None:
        tool, scope = self._scoped(entry)
        if not tool:
            resolved = [] if entry == "*" else self._names.resolve(entry)
            self._allowed += resolved
            self._scopes += ((it["op"].removeprefix("builtin:"), "") for it in resolved)
            return
        # The client reads all of the working folder without a rule.
        reads_anyway = definition.is_settings and FILE_TOOLS.get(tool, "write") != "write"
        if tool == _FETCH:
            places = [domain if (domain := scoped_rules.domain_of(scope)) != "*" else ""]
        elif reads_anyway and not scope.startswith(("//", "~", "$")) and ".." not in scope:
            places = []
        else:
            places = scoped_rules.granted_folders(scope)
        places = [it for it in places if not self._is_denied(entry, tool, it)]
        if not (places or reads_anyway):
            return
        if re.match(r"/(Users|home|tmp|opt|etc|var|srv)/", scope):
            self.notes.append(f"`{entry}` starts in the working folder; an absolute path takes two slashes")
        self._allowed.append({"op": f"builtin:{tool}"})
        self._scopes += ((tool, it) for it in places + [""] * reads_anyway)

    def _ask(self, entry: str) -> None:
        tool, scope = self._scoped(entry)
        found: list[GrantEntry]
        if tool == _FETCH:
            if self._is_denied(entry, tool, domain := scoped_rules.domain_of(scope)):
                return
            found = [{"op": f"builtin:{tool}", _CONSTRAINTS: {"pattern_url": scoped_rules.url_pattern(domain)}}]
            self._scopes.append((tool, "" if domain == "*" else domain))
        elif tool and FILE_TOOLS[tool] != "search":
            key = "pattern_notebook_path" if tool.startswith("Notebook") else "pattern_file_path"
            found = [{"op": f"builtin:{tool}", _CONSTRAINTS: {key: scoped_rules.path_pattern(scope)}}]
            if tool == "Edit":
                # The client holds every tool that changes files to the rules of Edit.
                found.append(found[0] | {"op": "builtin:Write"})
        else:
            found = self._restricted(tool or entry)
            self._scopes += ((it["op"].removeprefix("builtin:"), "") for it in found)
        self._asking += (checked(it | {"consent": "always"}) for it in found)

    def _deny(self, entry: str) -> None:
        tool, scope = self._scoped(entry)
        if tool == _FETCH:
            pattern = scoped_rules.url_pattern(domain := scoped_rules.domain_of(scope))
            self._closed_domains.append(domain)
            self._denies.append(checked({"op": f"builtin:{tool}", _CONSTRAINTS: {"pattern_url": pattern}}))
        elif not tool:
            self._denies += self._restricted(entry)
        elif not (globs := scoped_rules.denied_globs(scope)):
            self.notes.append(f"`{entry}` is left out, since a deny has no exceptions")
        elif CWD in globs or "/" in globs:
            writes = FILE_TOOLS[tool] == "write"
            self._denies += ({"op": f"builtin:{it}"} for it, use in FILE_TOOLS.items() if (use == "write") == writes)
        else:
            self._closed += globs
            if FILE_TOOLS[tool] == "write":
                self.notes.append(
                    "`files.deny` also closes to reading the paths that the source only keeps from change"
                )

    def _restricted(self, entry: str) -> list[GrantEntry]:
        """What an entry covers, or a little more where a grant cannot say exactly that."""
        if entry in _EVERYTHING:
            return [{"op": op} for op in _EVERYTHING[entry]]
        try:
            return self._names.resolve(entry)
        except InputError:
            tool, rule = split_scope(entry)
            if tool in COMMAND_TOOLS:
                # Each command of a line is judged by itself, so stopping one stops the line.
                last = re.split(r"\|+|&&|;", rule)[-1].strip().replace("::*", ":*")
                start = re.split(r"""[:*<>#'"`$()|&;]""", rule)[0].strip()
                for nearest in filter(lambda it: re.match(r"\*? ?\w", it), (last, f"{start}:*")):
                    with suppress(InputError):
                        found = self._names.resolve(f"{tool}({nearest})")
                        self.notes.append(f"`{entry}` is taken as `{tool}({nearest})`, which covers it")
                        return found
            elif entry.startswith(MCP_PREFIX) and not rule:
                # A server that is not configured today may be tomorrow.
                with suppress(InputError):
                    return ToolNames().resolve(entry)
            raise

    def _permitted(self, entries: Sequence[GrantEntry]) -> Iterator[GrantEntry]:
        whole = [it["op"] for it in self._denies if it.keys() == {"op"}]
        for entry in entries:
            if entry in self._denies or any(_covers(op, entry["op"]) for op in whole):
                self.notes.append(f"{_shown(entry)} is not granted, since the source also denies it")
            elif cause := next((it for it in self._withheld if _may_overlap(it, entry)), None):
                self.notes.append(f"{_shown(entry)} is not granted, since `{cause}` may cover it")
            else:
                yield entry

    def other_fields(self) -> dict[str, Any]:
        """`deny`, `files` and `hosts`."""
        granted = {it["op"].removeprefix("builtin:") for it in (*self.wanted, *self.asking)}
        places: dict[str, list[str]] = {"read": [], "write": [], _FETCH: []}
        for tool, place in self._scopes:
            if tool in granted and (tool == _FETCH or tool in FILE_TOOLS):
                key = _FETCH if tool == _FETCH else "write" if FILE_TOOLS[tool] == "write" else "read"
                places[key].append(place or ("" if tool == _FETCH else CWD))
        read, write, hosts = places.values()
        # The further folders of a settings file are like the working folder.
        write += self._folders if CWD in write else ()
        read += [CWD, *self._folders] if self._folders else ()
        # Naming the working folder, or a part of it, under `read` replaces the defaults for reading and writing.
        if CWD in read:
            read = [it for it in read if not is_inside(it, CWD) or "/../" in f"{it}/"]
        if set(write) == {CWD} and not any(is_inside(it, CWD) for it in read):
            write = []
        return {
            "deny": [
                *one_per_op(it for it in self._denies if _CONSTRAINTS not in it),
                *(it for it in self._denies if _CONSTRAINTS in it),
            ],
            "files": {"read": read, "write": write, "deny": self._closed},
            # Without `hosts`, WebFetch reaches any public host, and the shell none.
            "hosts": [] if "" in hosts else hosts,
        }


def _shown(entry: GrantEntry) -> str:
    return str(entry["op"]) + "".join(f" `{rule}`" for rule in entry.get("rules", ()))


def _covers(wide: str, op: str) -> bool:
    return wide == op or (wide.endswith(":*") and op.startswith(wide[:-1]))


def _may_overlap(restriction: str, entry: GrantEntry) -> bool:
    """Whether a rule that could not be mapped may speak of a call that the entry permits."""
    name, capability = restriction.partition("(")[0].strip(), parse_capability(entry)
    if capability.kind == "builtin":
        if FILE_TOOLS.get(name) and capability.name in FILE_TOOLS:
            return FILE_TOOLS[name] != "write" or FILE_TOOLS[capability.name] == "write"
        if name in COMMAND_TOOLS and capability.rules is not None:
            words = set(re.findall(r"[\w./-]+", restriction.partition("(")[2]))
            return any(rule.program is None or rule.program in words for rule in capability.rules.rules)
        return capability.name == "*" or loose(name.partition(":")[0]) == loose(capability.name)
    if not name.startswith(MCP_PREFIX):
        # A bare name may be any server's tool.
        return "(" not in restriction and name.islower() and capability.name in ("*", name)
    glob = "*".join(escape_glob(claude_spelling(it)) for it in name.split("*"))
    prefix = f"{MCP_PREFIX}{claude_spelling(capability.server)}__"
    if capability.name != "*":
        return matches(prefix + claude_spelling(capability.name), glob)
    start = name.partition("*")[0]
    return capability.server == "*" or start.startswith(prefix) or prefix.startswith(start)
