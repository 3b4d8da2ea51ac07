"""What an agent's calls of one tool had in common, and the terms that this supports. Pure.

A constraint denies a call that lacks its argument, so only an argument that every call showed can get one.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import compress, islice
from typing import Any

from daemon_runtime.admin.migration.arguments import ENOUGH_CALLS, ENOUGH_RUNS, Argument, ArgumentUsage, Run, note_runs
from daemon_runtime.admin.migration.commands import COMMAND, listed_commands, rule_for
from daemon_runtime.admin.migration.history import hides
from daemon_runtime.admin.migration.tool_lists import GrantEntry
from daemon_runtime.policy.builtins import COMMAND_TOOLS
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.constraints import ALIASES
from daemon_runtime.policy.shell.commands import Command
from daemon_runtime.policy.shell.rules import Rule

_MOST_RULES = 200
_MOST_ARGUMENTS = 64
_PLAIN_NAME = re.compile(r"[\w-]{1,64}")

# Among a shell's arguments, the record's `commands` as a tuple, which no JSON holds.
LISTED = "commands"

Summary = tuple[dict[str, Any], bool]


class Evidence:
    def __init__(self, call: Call, held_rules: Sequence[Rule] = (), schema: Mapping[str, Any] = {}) -> None:
        """`schema` is the tool's `inputSchema`, where its server is pinned."""
        self.call, self.usage = call, ArgumentUsage()
        self.failed = self.incomplete = self.ungranted = 0
        self._schema = schema
        self._arguments: dict[str, Argument] = {}
        self._is_shell = call.kind == "builtin" and call.name in COMMAND_TOOLS
        self._held_rules = held_rules
        self._rules: dict[str, set[Run]] = {}
        self._without_rule: Counter[Run] = Counter()

    def add(
        self, summaries: list[Summary], runs: list[Run], times: list[str], *, failed: bool = False,
        ungranted: bool = False,
    ) -> None:  # fmt: skip
        """Each call has its run and time, oldest first. With `ungranted`, they ran only because of shadow."""
        self.failed += failed * len(summaries)
        self.ungranted += ungranted * len(summaries)
        partial = [at for at, (_, complete) in enumerate(summaries) if not complete]
        self.incomplete += len(partial)
        if self._is_shell:
            self._add_commands(summaries, runs)
        else:
            self._add_arguments([arguments for arguments, _ in summaries], partial, runs, times)
        self.usage.add(runs, times)

    def _add_arguments(
        self, every: list[dict[str, Any]], partial: list[int], runs: list[Run], times: list[str]
    ) -> None:
        for name in islice(
            sorted(set().union(*every) - self._arguments.keys()), _MOST_ARGUMENTS - len(self._arguments)
        ):
            self._arguments[name] = Argument(name, self.usage, self._schema)
        for name, argument in self._arguments.items():
            values = [arguments[name] for arguments in every if name in arguments]
            hidden = {at for at in partial if hides(every[at].get(name))}
            argument.hidden += len(hidden)
            if len(values) == len(every) and not hidden:
                argument.add(values, runs, times)
                continue
            shown = [name in arguments and at not in hidden for at, arguments in enumerate(every)]
            argument.rule_out([run for run, is_shown in zip(runs, shown, strict=True) if not is_shown])
            if values := [arguments[name] for arguments in compress(every, shown)]:
                argument.add(values, list(compress(runs, shown)), list(compress(times, shown)))

    def _add_commands(self, summaries: list[Summary], runs: list[Run]) -> None:
        lines = defaultdict(list)
        for (arguments, complete), run in zip(summaries, runs, strict=True):
            text, listed = str(arguments.get(COMMAND, "")), arguments.get(LISTED)
            # Where the summary lost part of the line, the record's own list still has the start of every command.
            lines[listed if isinstance(listed, tuple) and not complete and hides(text) else (text,)].append(run)
        for texts, its_runs in lines.items():
            rules = {it and self._rule_for(*it) for it in listed_commands(texts) if not (it and it[0].is_free)}
            is_full = len(self._rules) >= _MOST_RULES and not rules <= self._rules.keys()
            if None in rules or is_full or self.call.name == "PowerShell":
                self._without_rule.update(its_runs)
            else:
                for rule in filter(None, rules):
                    note_runs(self._rules.setdefault(rule, set()), its_runs)

    def _rule_for(self, command: Command, is_whole: bool) -> str | None:
        held = next((rule.text for rule in self._held_rules if rule.permits(command)), None)
        return held or rule_for(command, is_whole=is_whole)

    def entry(self, *, with_terms: bool = True) -> GrantEntry:
        """The narrowest capability that the calls support."""
        if not with_terms:
            return {"op": self.call.op}
        if self._is_shell:
            return {"op": self.call.op, "rules": sorted(self._rules)}
        constraints = {}
        for name, argument in self._checkable():
            term = argument.term()
            if term is not None and (key := self._key("allowed" if isinstance(term, list) else "max", name)):
                constraints[key] = float(term) if isinstance(term, Decimal) else term
        return {"op": self.call.op} | ({"param_constraints": constraints} if constraints else {})

    def surprises(self, *, with_terms: bool = True) -> dict[str, set[Run]]:
        """By cause, the runs that would be denied under the entry that all the other runs support."""
        op = self.call.op
        found = {op: set(self.usage.by_run) if len(self.usage.by_run) == 1 else set()}
        if with_terms:
            held = {rule.text for rule in self._held_rules}
            rare = (runs for rule, runs in self._rules.items() if len(runs) == 1 and rule not in held)
            found[f"the rules of {op}"] = set(self._without_rule).union(*rare) - found[op]
            found |= {f"`{name}` of {op}": argument.surprises() for name, argument in self._checkable()}
        return {cause: runs for cause, runs in found.items() if runs}

    def _checkable(self) -> Iterator[tuple[str, Argument]]:
        declared = self.call.tool and self.call.tool.properties
        spellings = Counter(name.casefold() for name in self._arguments)
        for name, argument in sorted(self._arguments.items()):
            if spellings[name.casefold()] == 1 and _PLAIN_NAME.fullmatch(name) and (not declared or name in declared):
                yield name, argument

    def _key(self, kind: str, name: str) -> str | None:
        """A key such as `tables` checks every one of its names, so it fits only where the tool has just one."""
        for key, names in ALIASES.items():
            if name in names and key.startswith("max_") == (kind == "max"):
                if [it for it in self._arguments if it.casefold() in names] == [name] and key != f"max_{name}_sats":
                    return key
                if key == f"{kind}_{name}":
                    return None
        return f"{kind}_{name}"

    def doubts(self) -> list[str]:
        """Where the evidence is thin."""
        hidden = [f"`{name}`" for name, argument in sorted(self._arguments.items()) if argument.hidden]
        calls, runs = self.usage.without(None)
        is_free = any(argument.term() is None for argument in self._arguments.values())
        without_rule = self._without_rule.total()
        found = {
            "too few calls to suggest limits": calls < ENOUGH_CALLS and is_free,
            "too few runs to limit more than payees, tables and amounts": (
                calls >= ENOUGH_CALLS and runs < ENOUGH_RUNS and is_free
            ),
            f"the records hide {', '.join(hidden) or 'arguments'} in {self.incomplete:,} of them": self.incomplete,
            f"no rule could be made for {without_rule:,} of them": without_rule,
            f"{self.ungranted:,} ran in shadow against the grant": self.ungranted,
            "every one failed": self.failed == calls,
        }
        return [doubt for doubt, applies in found.items() if applies]
