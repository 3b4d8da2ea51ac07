"""The `rules` of one entry, indexed so that a long list costs a command no more than a short one."""

from collections.abc import Sequence

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.redaction import shorten
from daemon_runtime.policy.shell.commands import Command
from daemon_runtime.policy.shell.rules import Rule, parse_rule

_SHOWN_RULES = 10


class RuleSet:
    def __init__(self, texts: Sequence[str]) -> None:
        try:
            self.rules = tuple(map(parse_rule, texts))
        except InputError as error:
            raise InputError(f"`rules`: {error}") from None
        self.texts = tuple(rule.text for rule in self.rules)
        self._by_program: dict[str | None, list[Rule]] = {}
        for rule in self.rules:
            self._by_program.setdefault(rule.program, []).append(rule)

    def permits(self, command: Command) -> bool:
        program = command.words[0] if command.words else None
        named = self._by_program.get(program, ()) if program else ()
        return any(rule.permits(command) for rule in (*named, *self._by_program.get(None, ())))

    def catching(self, command: Command) -> Rule | None:
        return next((rule for rule in self.rules if rule.catches(command)), None)

    def __str__(self) -> str:
        return shorten(", ".join(self.texts[:_SHOWN_RULES]), 400) + (", ..." if len(self.texts) > _SHOWN_RULES else "")
