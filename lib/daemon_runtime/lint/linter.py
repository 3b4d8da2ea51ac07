"""Goes through the grants, the ACL and the pins."""

import re
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from fnmatch import filter as matching
from functools import cache
from typing import Literal

from msgspec import Struct

from daemon_runtime import exact_json
from daemon_runtime.grants.registry import local_grants, select
from daemon_runtime.lint.terms import misfit, terms_of
from daemon_runtime.pins import Definition, local_pins, review
from daemon_runtime.policy.acl import AclRow, is_glob
from daemon_runtime.policy.calls import BUILTIN, ToolInfo
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.spelling import near_miss, suggestion
from daemon_runtime.redaction import shorten
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import ACL

Level = Literal["error", "warn"]
Note = tuple[Level, str, str]

# Claude Code adds tools with each release, so only a near miss of one of these counts as a slip.
_COMMON_BUILTINS = (
    "Agent", "Bash", "Edit", "Glob", "Grep", "NotebookEdit", "PowerShell", "Read", "Skill", "Task", "TodoWrite",
    "WebFetch", "WebSearch", "Write",
)  # fmt: skip
_SHOWN_TOOLS = 5
# Each suggestion compares a name with all of the known ones.
_MOST_COMPARISONS = 200_000


class Problem(Struct, frozen=True):
    level: Level
    code: str
    message: str
    agent: str | None
    target: str
    """The capability's op, the ACL row's tool, or the pinned server."""
    entity_id: str


class _Names:
    """Finds what a glob matches without trying every name."""

    def __init__(self, names: Iterable[str]) -> None:
        self.all = sorted(set(names))
        self.matching = cache(self._matching)

    def _matching(self, pattern: str) -> list[str]:
        start = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
        near = self.all[bisect_left(self.all, start) : bisect_left(self.all, start + "\U0010ffff")]
        return matching(near, pattern) if near and is_glob(pattern) else [name for name in near[:1] if name == pattern]


def lint(
    location: StoreLocation, listed: Mapping[str, Sequence[Definition] | None], agents: Sequence[str] = ()
) -> list[Problem]:
    """`listed` holds each configured server's tools, or None where it did not answer. `agents` narrows the check."""
    stored, now = local_grants(location), time.time()
    chosen = {it.grant.grant_id: it for name in agents for it in select(stored, name)}.values() if agents else stored
    grants = [it.grant for it in chosen if it.grant.state(now) not in ("revoked", "expired")]
    with closing(EntityTable(location)) as table:
        rows = [AclRow.from_fields(row.entity_id, row.snapshot) for row in table.of_type(ACL)]
    linter = _Linter(listed, grants, rows, partial=bool(agents))
    problems = [*linter.check_grants(), *linter.check_rows()]
    for server, pin in local_pins(location).items():
        changes = review(server, tools, pin).changes if (tools := listed.get(server)) is not None else ()
        if changed := [it.tool for it in changes if it.after is not None]:
            message = f"new or changed since the pin, and so denied: {_some(changed)}; review with `grantgate pin`"
            problems.append(Problem("warn", "pin_outdated", message, None, server, pin.entity.entity_id))
    return problems


def _some(names: Sequence[str]) -> str:
    more = len(names) - _SHOWN_TOOLS
    return ", ".join(shorten(name, 100) for name in names[:_SHOWN_TOOLS]) + (f" and {more} more" if more > 0 else "")


def _is_destructive(definition: Definition) -> bool:
    """MCP's default for a tool that says nothing."""
    annotations = definition.get("annotations")
    harmless = isinstance(annotations, dict) and annotations.get("destructiveHint") is False
    return not harmless and not ToolInfo.from_definition(definition).read_only


class _Linter:
    def __init__(
        self, listed: Mapping[str, Sequence[Definition] | None], grants: Sequence[AgentGrant], rows: Sequence[AclRow],
        *, partial: bool,
    ) -> None:  # fmt: skip
        self._listed, self._grants, self._rows, self._partial = listed, grants, rows, partial
        self._tools = {f"{server}:{it['name']}": it for server, tools in listed.items() for it in tools or ()}
        self._destructive = {label for label, definition in self._tools.items() if _is_destructive(definition)}
        granted = (it.name for grant in grants for it in grant.capabilities if it.kind == "builtin" and it.name != "*")
        labels = [*self._tools, *(f"{BUILTIN}:{name}" for name in {*_COMMON_BUILTINS, *granted})]
        self._labels, self._agents = _Names(labels), _Names(grant.holder for grant in grants)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for label in labels:
            self._by_name[label.partition(":")[2]].append(label)
        self._names = _Names(self._by_name)
        self._comparisons = 0
        self._notes: dict[object, list[Note]] = {}
        self._covered_by_row = cache(self._find_covered)
        self._denied = cache(self._find_denied)
        denials: dict[str, set[str]] = defaultdict(set)
        for row in rows:
            if row.effect == "deny" and row.operator == "*":
                denials[row.agent].add(row.tool)
        self._denials = denials
        self._agent_patterns: dict[str, list[str]] = defaultdict(list)
        for pattern in denials:
            for agent in self._agents.matching(pattern):
                self._agent_patterns[agent].append(pattern)

    def _suggest(self, name: str, known: Sequence[str]) -> str:
        self._comparisons += len(known)
        return suggestion(name[:200], known) if self._comparisons <= _MOST_COMPARISONS else ""

    def _find_covered(self, pattern: str) -> list[str]:
        """The tools of an ACL row, as `AclRow.covers_tool` reads it."""
        if ":" in pattern:
            return self._labels.matching(pattern)
        return [label for name in self._names.matching(pattern) for label in self._by_name[name]]

    def _find_denied(self, agent_pattern: str) -> frozenset[str]:
        return frozenset(label for tool in self._denials[agent_pattern] for label in self._covered_by_row(tool))

    def check_grants(self) -> Iterator[Problem]:
        for grant in self._grants:
            if grant.problem:
                yield Problem("error", "malformed", grant.problem, grant.holder, "grant", grant.grant_id)
            for capability in (it for it in grant.capabilities if it.kind):
                for note in self._check_capability(capability, grant):
                    yield Problem(*note, grant.holder, capability.op, grant.grant_id)

    def _check_capability(self, capability: Capability, grant: AgentGrant) -> list[Note]:
        """A fleet's grants are much alike, so each answer is kept."""
        key: tuple[object, ...] = (exact_json.canonical(capability.entry),)
        if capability.kind == "tool" and capability.name == "*":
            # GRANT_ID can set the agent's other grants aside, so only this one's entries outrank its wildcard.
            ops = frozenset(it.op for it in grant.capabilities if it.kind == "tool")
            key += ops, *map(self._denied, self._agent_patterns[grant.holder])
        if key not in self._notes:
            self._notes[key] = list(self._notes_on(capability, grant))
        return self._notes[key]

    def _notes_on(self, capability: Capability, grant: AgentGrant) -> Iterator[Note]:
        server, name = capability.server, capability.name
        if capability.problem:
            yield "error", "malformed", capability.problem
            return
        for key in capability.ignored:
            yield "error", "unknown_key", f"`{key}` is unknown and limits nothing; correct or remove it"
        if capability.kind == "builtin":
            meant = near_miss(name, [known.lower() for known in _COMMON_BUILTINS])
            if meant and name not in _COMMON_BUILTINS:
                hint = suggestion(meant, _COMMON_BUILTINS)
                yield "error", "unknown_tool", f"there is no built-in tool `{name}`{hint}; correct the grant"
        elif server != "*" and server not in self._listed:
            problem = f"no server is called `{server}`{self._suggest(server, list(self._listed))}"
            yield "error", "unknown_server", f"{problem}; correct the grant, or add its --mcp-config"
        elif capability.kind != "tool" or (server != "*" and self._listed[server] is None):
            return
        elif name == "*":
            yield from self._check_wildcard(capability, grant)
        elif f"{server}:{name}" in self._tools:
            yield from self._check_terms(capability, [f"{server}:{name}"])
        else:
            hint = self._suggest(name, [it["name"] for it in self._listed[server] or ()])
            yield "error", "unknown_tool", f"`{server}` has no tool `{name}`{hint}; correct the grant"

    def _check_wildcard(self, capability: Capability, grant: AgentGrant) -> Iterator[Note]:
        ops = grant.ops
        denied = [self._denied(pattern) for pattern in self._agent_patterns[grant.holder]]
        servers = [it for it in self._listed if f"tool:{it}:*" not in ops]
        labels = [
            f"{server}:{it['name']}"
            for server in (servers if capability.server == "*" else [capability.server])
            for it in self._listed[server] or ()
        ]
        closed = {op.removeprefix("tool:") for op in ops}.union(*denied)
        reached = [label for label in labels if label not in closed]
        yield from self._check_terms(capability, reached)
        if capability.is_bare and (destructive := [label for label in reached if label in self._destructive]):
            problem = f"the wildcard grants {_some(destructive)}, which may destroy data, without any terms"
            yield "error", "destructive_wildcard", f"{problem}; name the tools, or add `consent: mutating`"

    def _check_terms(self, capability: Capability, labels: Sequence[str]) -> Iterator[Note]:
        for term in terms_of(capability):
            found = {label: misfit(term, label, self._tools[label].get("inputSchema")) for label in labels}
            lacking = [label for label, it in found.items() if it and it.code == "unknown_argument"]
            partly = len(lacking) < len(labels)
            if lacking and partly and term.kind != "forbidden":
                problem = f"`{term.key}` denies every call of {_some(lacking)}, for lack of that argument"
                yield "warn", "unknown_argument", f"{problem}; give them entries of their own if they are needed"
            # One example of each kind: a wildcard may reach a thousand tools.
            examples = {it.code: it for it in reversed(found.values()) if it}
            for code, it in examples.items():
                if code != "unknown_argument" or not partly:
                    yield "warn" if code == "unchecked_argument" else "error", code, it.message

    def check_rows(self) -> Iterator[Problem]:
        for row in self._rows:
            if note := self._check_row(row):
                remedy = f"correct the row, or run `grantgate acl remove {row.entity_id}`"
                yield Problem(note[0], note[1], f"{note[2]}; {remedy}", row.agent, row.tool, row.entity_id)

    def _check_row(self, row: AclRow) -> Note | None:
        if row.agent != "*" and not self._agents.matching(row.agent):
            if self._partial:
                return None
            hint = self._suggest(row.agent, self._agents.all)
            return "error", "acl_no_agent", f"the ACL row matches no agent that has a grant{hint}"
        server, colon, _ = row.tool.partition(":")
        silent = [name for name, tools in self._listed.items() if tools is None]
        if self._covered_by_row(row.tool) or (matching(silent, server) if colon else silent):
            return None
        hint = self._suggest(row.tool, (self._labels if colon else self._names).all)
        # The row may be meant for the servers of other agents, or for a built-in tool that we do not know.
        is_doubtful = (self._partial and is_glob(row.agent)) or (server == BUILTIN and not hint)
        return "warn" if is_doubtful else "error", "acl_no_tool", f"the ACL row matches no tool{hint}"
