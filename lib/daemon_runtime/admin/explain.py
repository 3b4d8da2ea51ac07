"""Answers "what would happen to this call?" for an operator, for one call or for a file of expectations."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.admin.history.policy_state import PolicyState
from daemon_runtime.admin.pins import Definition, local_pins
from daemon_runtime.admin.policy_reader import PolicyReader
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.folders import walk
from daemon_runtime.base.progress import tracked
from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.budget.accounts import Spender
from daemon_runtime.budget.ledger import Ledger
from daemon_runtime.gate.gate import own_workspace
from daemon_runtime.gate.guard_files import ProtectedFiles
from daemon_runtime.grant_checker import GrantChecker
from daemon_runtime.identity.claim import Claim, operator_name
from daemon_runtime.identity.verification import identify
from daemon_runtime.policy.calls import BUILTIN, KINDS, Call, ToolInfo, split_label
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.decision import Decision
from daemon_runtime.policy.marks import parse_marks
from daemon_runtime.policy.subject import subject_problem
from daemon_runtime.store.entity_table import EntityTable, holder_of
from daemon_runtime.store.location import locate
from daemon_runtime.store.protocol import GRANT

if TYPE_CHECKING:  # One call needs no YAML.
    from daemon_runtime.base.documents import Document, Place

Verdict = Literal["allow", "deny", "ask"]
VERDICTS: tuple[Verdict, ...] = ("allow", "deny", "ask")

_SHARED_KEYS = ("agent", "operator", "grant_id", "subagent")
_TEXT_KEYS = (*_SHARED_KEYS, "call", "expect", "decision", "name")
_EXAMPLE = '{"agent": "heron@example.org", "call": "wallet:send", "arguments": {}, "expect": "deny"}'
# Each suggestion compares a name with every subject's.
_MOST_SUGGESTIONS = 10
_FEW_CALLERS = 10


class Caller(Struct, frozen=True):
    subject: str
    operator: str | None = None
    grant_id: str | None = None
    marks: tuple[str, ...] = ()
    """That its run is taken to have."""
    subagent: str | None = None


class Explanation(Struct, frozen=True):
    decision: Decision
    terms: list[str]
    """Each term that applied, with the entry or role behind it."""
    notes: list[str]
    """What the answer takes for granted."""
    warning: str | None
    """Set for a subject that the policy does not know."""

    @property
    def verdict(self) -> Verdict:
        return "ask" if self.decision.asks else "allow" if self.decision.allowed else "deny"


class Case(Struct, frozen=True):
    where: str
    name: str | None
    caller: Caller
    call: Call
    expect: Verdict
    decision: str | None
    """The expected code, such as `constraint`."""

    def failure(self, found: Explanation) -> str | None:
        decision = found.decision
        if found.verdict != self.expect or self.decision not in (None, decision.code):
            expected = f"{self.expect} ({self.decision})" if self.decision else self.expect
            return f"expected {expected}, got {found.verdict} ({decision.code}): {decision.reason}"
        # A misspelt subject is permissive, and would pass every `allow`.
        if found.warning and decision.allowed and self.decision is None:
            return f"{found.warning}; correct the subject, or add `decision: {decision.code}`"
        return None


def parse_call(target: str, arguments: dict[str, Any]) -> Call:
    """SERVER:TOOL, or the op that would grant the call."""
    head, rest = split_label(target)
    kind = next((kind for kind in KINDS if kind == head and (kind == "builtin" or ":" in rest)), None)
    server, name = (BUILTIN, rest) if kind == "builtin" else split_label(rest if kind else target)
    if not server or not name or not target.isprintable():
        raise InputError(
            f"`{target}` names no call; write SERVER:TOOL, builtin:NAME, resource:SERVER:URI or prompt:SERVER:NAME"
        )
    return Call(server, name, arguments, kind=kind or "tool")


class Explainer:
    """Nothing is run, spent or recorded. A keyed subject is taken to prove its key."""

    def __init__(
        self, environ: Mapping[str, str] = os.environ, listed: Mapping[str, Sequence[Definition]] = {}
    ) -> None:
        """`listed` holds what servers say of their tools now. For other servers, their pins stand in."""
        self._environ, self._location = environ, locate(environ)
        self._listed = {server: {it["name"]: it for it in tools} for server, tools in listed.items()}
        self._protected = ProtectedFiles([self._location.home.path])
        self._suggestions = 0
        self._tool = cache(self._find_tool)
        GrantChecker(None, environ=environ).load().close()
        self._pins = local_pins(self._location)

    def _find_tool(self, server: str, name: str) -> ToolInfo | None:
        if server in self._listed:
            definition = self._listed[server].get(name)
        elif server in self._pins:
            definition = self._pins[server].definition(name)
        else:
            return None
        return ToolInfo() if definition is None else ToolInfo.from_definition(definition)

    def explain(self, caller: Caller, calls: Sequence[Call]) -> list[Explanation]:
        return self._explain_all({caller: calls})[caller]

    def run(self, cases: Sequence[Case]) -> list[Explanation]:
        """In the order of `cases`. Each caller's policy is read once."""
        by_caller: dict[Caller, list[Call]] = defaultdict(list)
        for case in cases:
            by_caller[case.caller].append(case.call)
        found = {caller: iter(its) for caller, its in self._explain_all(by_caller).items()}
        return [next(found[case.caller]) for case in cases]

    def _explain_all(self, calls: Mapping[Caller, Sequence[Call]]) -> dict[Caller, list[Explanation]]:
        found = {}
        with ExitStack() as stack:
            ledger = cache(lambda: stack.enter_context(closing(Ledger.open(self._location))))
            deciders = stack.enter_context(closing(self._deciders([*map(self._claim, calls)])))
            for caller, decider in zip(tracked(calls, "Deciding calls"), deciders, strict=True):
                warning = self._warning(caller.subject, decider)
                marks = dict.fromkeys((mark.strip().lower() for mark in caller.marks), "an earlier call")
                subagents = (caller.subagent,) if caller.subagent else ()
                made = (replace(it, marks=marks, subagents=subagents) for it in calls[caller])
                found[caller] = [self._explain(decider, ledger, it, warning) for it in made]
        return found

    def _claim(self, caller: Caller) -> Claim:
        if not caller.subject:
            raise InputError(subject_problem(caller.subject))
        operator = caller.operator or operator_name(self._environ)
        return Claim(subject=caller.subject, operator=operator, grant_id=caller.grant_id, assumed=True)

    def _deciders(self, claims: Sequence[Claim]) -> Generator[Decider, None, None]:
        """The first few are read as a gate reads its own. For more, it is quicker to read the whole policy once."""
        for claim in claims[:_FEW_CALLERS]:
            with closing(GrantChecker(claim.subject, environ=self._environ, claim=claim)) as checker:
                decider = checker.decider()
            if decider.policy.unavailable:
                raise InputError(decider.policy.unavailable)
            yield decider
        if rest := claims[_FEW_CALLERS:]:
            with closing(EntityTable(self._location)) as table:
                policies = PolicyReader(PolicyState.of(table))
                for claim in rest:
                    policy = policies.read(identify(claim, self._location.home, table))
                    yield Decider(policy, time.time(), resolve_path, walk)

    def _explain(self, decider: Decider, ledger: Callable[[], Ledger], call: Call, warning: str | None) -> Explanation:
        notes = []
        if thumbprint := None if decider.blocked else decider.policy.identity.thumbprint:
            notes.append(f"this assumes that the agent proves its key {thumbprint}")
        if call.kind == "tool" and (tool := self._tool(call.server, call.name)):
            call = replace(call, tool=tool)
            if (tools := self._listed.get(call.server)) is not None and call.name not in tools:
                notes.append(f"`{call.server}` has no tool `{call.name}`{suggestion(call.name, tools)}")
        elif call.kind == "tool" and decider.route("tool", call.server, call.name).needs_tool:
            notes.append("the tool's schema and annotations were not known; pin its server, or give --mcp-config")
        terms: list[str] = []
        if call.kind == "builtin":
            call = replace(call, workspace=own_workspace(self._environ))
        decision = decider.decide(call, terms)
        if decision.bill and (refusal := ledger().refusal(Spender.of(decider), decision.bill, time.time())):
            decision = decision.past(refusal.limit, f"{call.label}: {refusal.reason}")
        if call.kind == "builtin" and (reason := self._protected.refusal(call)):
            decision = decision.denied("protected", reason)
        if decision.marks:
            notes.append(f"this call marks its run as {', '.join(decision.marks)}")
        return Explanation(decision, terms, notes, warning)

    def _warning(self, subject: str, decider: Decider) -> str | None:
        if decider.policy.grants or decider.policy.was_enforced:
            return None
        self._suggestions += 1
        if self._suggestions > _MOST_SUGGESTIONS:
            return f"`{subject}` has no grant"
        return f"`{subject}` has no grant{suggestion(subject, self._subjects)}"

    @cached_property
    def _subjects(self) -> set[str]:
        with closing(EntityTable(self._location)) as table:
            return {holder_of(GRANT, entity.snapshot) for entity in table.of_type(GRANT)}


def read_cases(path: str | Path, shared: Mapping[str, Any] = {}) -> list[Case]:
    """A list of cases. An item with `calls` is a group, whose `agent` and the like its cases share."""
    from daemon_runtime.base.documents import Document

    document = Document.read(path)
    cases = [case for index, value in enumerate(document.values) for case in _cases(document, (index,), value, shared)]
    if not cases:
        raise InputError(f"{document.name} holds no call; write a list of cases such as {_EXAMPLE}")
    return cases


def _cases(document: "Document", place: "Place", value: object, shared: Mapping[str, Any]) -> Iterator[Case]:
    def fault(message: str, *key: str) -> InputError:
        return InputError(f"{document.where((*place, *key))}: {message}")

    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _cases(document, (*place, index), item, shared)
        return
    if not isinstance(value, dict):
        raise fault(f"a case must be an object; write it as {_EXAMPLE}")
    keys = (*_SHARED_KEYS, "marks", "calls") if "calls" in value else (*_TEXT_KEYS, "marks", "arguments")
    for key, item in value.items():
        if key not in keys:
            raise fault(f"unknown key `{key}`{suggestion(key, keys)}; use {', '.join(keys)}", key)
        if key in _TEXT_KEYS and not (isinstance(item, str) and item.strip()):
            raise fault(f"`{key}` must be text; give it a value, in quotes if need be", key)
    fields = {**shared, **{key: value[key].strip() for key in _TEXT_KEYS if key in value}}
    try:
        fields |= {"marks": sorted(parse_marks("marks", value["marks"]))} if "marks" in value else {}
    except InputError as error:
        raise fault(str(error), "marks") from None
    if "calls" in value:
        yield from _cases(document, (*place, "calls"), value["calls"], fields)
        return
    if missing := [key for key in ("agent", "call", "expect") if key not in fields]:
        raise fault(f"the case has no `{missing[0]}`; write it as {_EXAMPLE}")
    expect = next((verdict for verdict in VERDICTS if verdict == fields["expect"].lower()), None)
    if expect is None:
        raise fault(f"`expect` cannot be `{fields['expect']}`; write allow, deny or ask", "expect")
    if not isinstance(arguments := value.get("arguments", {}), dict):
        raise fault("`arguments` must be an object; indent its members under it, or remove it", "arguments")
    try:
        call = parse_call(fields["call"], arguments)
    except InputError as error:
        raise fault(str(error), "call") from None
    caller = Caller(
        fields["agent"],
        fields.get("operator"),
        fields.get("grant_id"),
        tuple(fields.get("marks", ())),
        fields.get("subagent"),
    )
    yield Case(document.where(place), fields.get("name"), caller, call, expect, fields.get("decision"))
