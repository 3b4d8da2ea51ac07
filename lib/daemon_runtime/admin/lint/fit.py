"""Whether the entries of a grant or a role fit the tools that there are."""

from collections.abc import Iterator, Mapping, Sequence, Set

from daemon_runtime.admin.lint.problems import Level, Note, Problem
from daemon_runtime.admin.lint.terms import Misfit, Term, misfit, terms_of
from daemon_runtime.admin.lint.toolset import Sample, Toolset, meant_builtin
from daemon_runtime.admin.pins import Definition
from daemon_runtime.base.exact_json import encode
from daemon_runtime.policy.builtins import ARGUMENTS
from daemon_runtime.policy.capability import Capability
from daemon_runtime.policy.role import Permissions

_DOUBTFUL = ("unchecked_argument", "optional_argument")
# Their names are known, though not their types or which of them are required.
_BUILTIN_DEFINITIONS = {
    name: {"inputSchema": {"properties": dict.fromkeys(names or ["(none)"], True), "required": list(names)}}
    for name, names in ARGUMENTS.items()
}


class FitChecker:
    def __init__(self, tools: Toolset, now: float) -> None:
        self._tools, self._now = tools, now
        self._misfits: dict[object, dict[str, dict[str, Misfit]]] = {}

    def check(
        self, permissions: Permissions, owner: str, entity_id: str, closed: Sequence[Set[str]]
    ) -> Iterator[Problem]:
        """`closed` holds the tools that the owner is denied by other means."""
        for capability in (it for it in permissions.capabilities if it.kind):
            for note in self._check_entry(capability, permissions, closed):
                yield Problem(*note, owner, capability.op, entity_id)
        for denial in permissions.deny:
            for note in self._check_entry(denial, None, closed):
                yield Problem(note[0], note[1], f"in `deny`, {note[2]}", owner, denial.op, entity_id)
        for name, subagent in (permissions.subagents or {}).items():
            for problem in self.check(subagent.permissions, f"{owner}, sub-agent {name}", entity_id, closed):
                # A sub-agent's wildcard only narrows its parent's.
                yield from [problem] if problem.code != "destructive_wildcard" else []

    def _check_entry(self, entry: Capability, among: Permissions | None, closed: Sequence[Set[str]]) -> Iterator[Note]:
        """`among` is None for a deny."""
        server, name, tools = entry.server, entry.name, self._tools
        label = f"{server}:{name}"
        if entry.problem:
            yield "error", "malformed", entry.problem
            return
        for key in entry.ignored:
            yield "error", "unknown_key", f"`{key}` is unknown and limits nothing; correct or remove it"
        if entry.expires_at <= self._now:
            yield "warn", "never_binds", "the entry has expired, and its terms with it; remove it"
        elif entry.kind == "builtin":
            if meant := meant_builtin(name):
                problem = f"there is no built-in tool `{name}` (did you mean `{meant}`?)"
                yield "error", "unknown_tool", f"{problem}; correct the grant"
            elif name in _BUILTIN_DEFINITIONS:
                yield from self._check_terms(entry, label, {label: _BUILTIN_DEFINITIONS[name]}, frozenset())
        elif server != "*" and server not in tools.listed:
            problem = f"no server is called `{server}`{tools.suggest(server, list(tools.listed))}"
            yield "error", "unknown_server", f"{problem}; correct the grant, or add its --mcp-config"
        elif entry.kind != "tool" or (server != "*" and tools.listed[server] is None):
            return
        elif name == "*":
            yield from self._check_wildcard(entry, among, closed)
        elif label in tools.definitions:
            yield from self._check_terms(entry, label, {label: tools.definitions[label]}, frozenset())
        else:
            hint = tools.suggest(name, [it["name"] for it in tools.listed[server] or ()])
            yield "error", "unknown_tool", f"`{server}` has no tool `{name}`{hint}; correct the grant"

    def _check_wildcard(
        self, entry: Capability, among: Permissions | None, closed: Sequence[Set[str]]
    ) -> Iterator[Note]:
        # GRANT_ID can set the agent's other grants aside, so only this one's entries outrank its wildcard.
        outranking = (*among.capabilities, *(it for it in among.deny if not it.has_conditions)) if among else ()
        named = {f"{it.server}:{it.name}" for it in outranking if it.kind == "tool"}
        others = (server for server in self._tools.listed if f"{server}:*" not in named)
        servers = tuple(others) if entry.server == "*" else (entry.server,)
        passed_over = named.union(*closed)
        yield from self._check_terms(entry, servers, self._tools.on(servers), passed_over)
        if among and entry.is_bare and (destructive := Sample.of(self._tools.destructive_on(servers), passed_over)):
            problem = f"the wildcard grants {destructive}, which may destroy data, without any terms"
            yield "error", "destructive_wildcard", f"{problem}; name the tools, or add `consent: mutating`"

    def _check_terms(
        self, entry: Capability, scope: object, tools: Mapping[str, Definition], closed: Set[str]
    ) -> Iterator[Note]:
        """`scope` names `tools`. One note for each kind of misfit: a wildcard may reach a thousand tools."""
        for term in terms_of(entry):
            for code, misfits in self._find_misfits(term, scope, tools).items():
                if not (sample := Sample.of(misfits, closed)):
                    continue
                level: Level = "warn" if code in _DOUBTFUL else "error"
                if code != "unknown_argument" or sample.count == Sample.of(tools, closed).count:
                    yield level, code, misfits[sample.first[0]].message
                elif term.kind != "forbidden" and not term.is_optional:
                    problem = f"`{term.key}` {term.effect} of {sample}, for lack of that argument"
                    yield "warn", code, f"{problem}; give them entries of their own if they are needed"

    def _find_misfits(self, term: Term, scope: object, tools: Mapping[str, Definition]) -> dict[str, dict[str, Misfit]]:
        """By code and label. A fleet's grants are much alike, so each answer is kept."""
        key = scope, term.key, term.is_optional, term.effect, encode(term.listed)
        if key not in self._misfits:
            found = self._misfits[key] = {}
            for label, definition in tools.items():
                if it := misfit(term, label, definition.get("inputSchema")):
                    found.setdefault(it.code, {})[label] = it
        return self._misfits[key]
