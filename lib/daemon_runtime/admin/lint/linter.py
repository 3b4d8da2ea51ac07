"""Goes through the grants, the ACL and the pins."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import closing
from fnmatch import filter as matching
from typing import Literal

from msgspec import Struct

from daemon_runtime.admin.grants.registry import local_grants, select
from daemon_runtime.admin.lint.terms import Misfit, Term, misfit, terms_of
from daemon_runtime.admin.lint.toolset import Listed, Names, Sample, Toolset
from daemon_runtime.admin.pins import Definition, local_pins, review
from daemon_runtime.base.exact_json import encode
from daemon_runtime.base.spelling import near_miss
from daemon_runtime.policy.acl import AclRow, is_glob
from daemon_runtime.policy.builtins import BUILTINS
from daemon_runtime.policy.calls import BUILTIN, split_label
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import ACL

Level = Literal["error", "warn"]
Note = tuple[Level, str, str]

_BUILTINS_BY_FOLDED = {name.lower(): name for name in BUILTINS}


class Problem(Struct, frozen=True):
    level: Level
    code: str
    message: str
    agent: str | None
    target: str
    """The capability's op, the ACL row's tool, or the pinned server."""
    entity_id: str


def lint(location: StoreLocation, listed: Listed, agents: Sequence[str] = ()) -> list[Problem]:
    """Of the policy as the home last saw it. `agents` narrows the check."""
    stored, now = local_grants(location), time.time()
    chosen = {it.grant.grant_id: it for name in agents for it in select(stored, name)}.values() if agents else stored
    grants = [it.grant for it in chosen if it.grant.state(now) not in ("revoked", "expired")]
    with closing(EntityTable(location)) as table:
        rows = [AclRow.from_fields(row.entity_id, row.snapshot) for row in table.of_type(ACL)]
    builtins = {it.name for grant in grants for it in grant.capabilities if it.kind == "builtin"} - {"*"}
    tools, holders = Toolset(listed, builtins), Names(it.agent.subject for it in chosen)
    problems = list(_GrantLinter(tools, holders, rows).check(grants))
    for row in rows:
        if note := _check_row(row, tools, holders, partial=bool(agents)):
            remedy = f"correct the row, or run `grantgate acl remove {row.entity_id}`"
            problems.append(Problem(note[0], note[1], f"{note[2]}; {remedy}", row.agent, row.tool, row.entity_id))
    for server, pin in local_pins(location).items():
        changes = review(server, offered, pin).changes if (offered := listed.get(server)) is not None else ()
        if changed := Sample.of([it.tool for it in changes if it.after is not None]):
            message = f"new or changed since the pin, and so denied: {changed}; review with `grantgate pin`"
            problems.append(Problem("warn", "pin_outdated", message, None, server, pin.entity.entity_id))
    return problems


def _check_row(row: AclRow, tools: Toolset, holders: Names, *, partial: bool) -> Note | None:
    if row.agent != "*" and not holders.matching(row.agent):
        if partial:
            return None
        hint = tools.suggest(row.agent, holders.all)
        return "error", "acl_no_agent", f"the ACL row matches no agent that has a grant{hint}"
    (server, name), colon = split_label(row.tool), ":" in row.tool
    silent = [it for it, offered in tools.listed.items() if offered is None]
    if tools.covered_by(row.tool) or (silent and (not colon or matching(silent, server))):
        return None
    hint = tools.suggest(row.tool, (tools.labels if colon else tools.names).all)
    # The row may be meant for the servers of other agents, or for a built-in tool that we do not know.
    is_doubtful = (partial and is_glob(row.agent)) or (server == BUILTIN and not _meant_builtin(name))
    return "warn" if is_doubtful else "error", "acl_no_tool", f"the ACL row matches no tool{hint}"


def _meant_builtin(name: str) -> str | None:
    """Claude Code adds tools with each release, so only a near miss of a known one counts as a slip."""
    return None if name in BUILTINS else _BUILTINS_BY_FOLDED.get(near_miss(name, _BUILTINS_BY_FOLDED) or "")


class _GrantLinter:
    def __init__(self, tools: Toolset, holders: Names, rows: Sequence[AclRow]) -> None:
        self._tools = tools
        self._misfits: dict[object, dict[str, dict[str, Misfit]]] = {}
        denied: dict[str, set[str]] = defaultdict(set)
        for row in rows:
            if row.effect == "deny" and row.operator == "*":
                denied[row.agent].update(tools.covered_by(row.tool))
        self._denied: dict[str, list[set[str]]] = defaultdict(list)
        for pattern, labels in denied.items():
            for holder in holders.matching(pattern):
                self._denied[holder].append(labels)

    def check(self, grants: Sequence[AgentGrant]) -> Iterator[Problem]:
        for grant in grants:
            if grant.problem:
                yield Problem("error", "malformed", grant.problem, grant.holder, "grant", grant.grant_id)
            for capability in (it for it in grant.capabilities if it.kind):
                for note in self._check_capability(capability, grant):
                    yield Problem(*note, grant.holder, capability.op, grant.grant_id)

    def _check_capability(self, capability: Capability, grant: AgentGrant) -> Iterator[Note]:
        server, name, tools = capability.server, capability.name, self._tools
        label = f"{server}:{name}"
        if capability.problem:
            yield "error", "malformed", capability.problem
            return
        for key in capability.ignored:
            yield "error", "unknown_key", f"`{key}` is unknown and limits nothing; correct or remove it"
        if capability.kind == "builtin":
            if meant := _meant_builtin(name):
                problem = f"there is no built-in tool `{name}` (did you mean `{meant}`?)"
                yield "error", "unknown_tool", f"{problem}; correct the grant"
        elif server != "*" and server not in tools.listed:
            problem = f"no server is called `{server}`{tools.suggest(server, list(tools.listed))}"
            yield "error", "unknown_server", f"{problem}; correct the grant, or add its --mcp-config"
        elif capability.kind != "tool" or (server != "*" and tools.listed[server] is None):
            return
        elif name == "*":
            yield from self._check_wildcard(capability, grant)
        elif label in tools.definitions:
            yield from self._check_terms(capability, label, {label: tools.definitions[label]}, frozenset())
        else:
            hint = tools.suggest(name, [it["name"] for it in tools.listed[server] or ()])
            yield "error", "unknown_tool", f"`{server}` has no tool `{name}`{hint}; correct the grant"

    def _check_wildcard(self, capability: Capability, grant: AgentGrant) -> Iterator[Note]:
        # GRANT_ID can set the agent's other grants aside, so only this one's entries outrank its wildcard.
        named = {f"{it.server}:{it.name}" for it in grant.capabilities if it.kind == "tool"}
        others = (server for server in self._tools.listed if f"{server}:*" not in named)
        servers = tuple(others) if capability.server == "*" else (capability.server,)
        closed = named.union(*self._denied[grant.holder])
        yield from self._check_terms(capability, servers, self._tools.on(servers), closed)
        if capability.is_bare and (destructive := Sample.of(self._tools.destructive_on(servers), closed)):
            problem = f"the wildcard grants {destructive}, which may destroy data, without any terms"
            yield "error", "destructive_wildcard", f"{problem}; name the tools, or add `consent: mutating`"

    def _check_terms(
        self, capability: Capability, scope: object, tools: Mapping[str, Definition], closed: Set[str]
    ) -> Iterator[Note]:
        """`scope` names `tools`. One note for each kind of misfit: a wildcard may reach a thousand tools."""
        for term in terms_of(capability):
            for code, misfits in self._find_misfits(term, scope, tools).items():
                if not (sample := Sample.of(misfits, closed)):
                    continue
                if code != "unknown_argument" or sample.count == Sample.of(tools, closed).count:
                    yield "warn" if code == "unchecked_argument" else "error", code, misfits[sample.first[0]].message
                elif term.kind != "forbidden":
                    problem = f"`{term.key}` denies every call of {sample}, for lack of that argument"
                    yield "warn", code, f"{problem}; give them entries of their own if they are needed"

    def _find_misfits(self, term: Term, scope: object, tools: Mapping[str, Definition]) -> dict[str, dict[str, Misfit]]:
        """By code and label. A fleet's grants are much alike, so each answer is kept."""
        key = scope, term.key, encode(term.listed)
        if key not in self._misfits:
            found = self._misfits[key] = {}
            for label, definition in tools.items():
                if it := misfit(term, label, definition.get("inputSchema")):
                    found.setdefault(it.code, {})[label] = it
        return self._misfits[key]
