"""The rules that recorded shell commands call for. Pure."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from daemon_runtime.admin.migration.history import hides, visible_start
from daemon_runtime.policy.shell.commands import Command
from daemon_runtime.policy.shell.parser import parse_command_line
from daemon_runtime.policy.shell.programs import SETS_VARIABLES
from daemon_runtime.policy.shell.rule_set import RuleSet
from daemon_runtime.policy.shell.rules import Rule, parse_rule
from daemon_runtime.policy.shell.words import ASSIGNMENT

COMMAND = "command"

_LONGEST_RULE = 200
_PLAIN_WORD = re.compile(r"[\w./@+-][\w./@:+-]{0,99}", re.ASCII)
_PLAIN_START = re.compile(r"[^'\"`$(<\\]*(?=[ \n])")
# What follows these programs is data. What follows any other may be a subcommand, and so belongs in its rule.
_ONE_WORD = frozenset(["cat", "date", "diff", "grep", "head", "jq", "ls", "rg", "sleep", "sort", "tail", "wc"])
_THREE_WORDS = frozenset(["aws", "az", "gcloud", "gh", "compose", "exec", "run", "-m"])


def visible_commands(command: str) -> Sequence[Command]:
    """Of a line that its record shows only in part. The last may go on, or have been followed by more."""
    # The last word before a gap may be part of a longer one.
    shown = visible_start(command).rpartition(" ")[0]
    line = parse_command_line(shown)
    if line.unknown:
        plain = _PLAIN_START.match(shown)
        line = parse_command_line(plain[0].rstrip("&| \n") if plain else "")
    return () if line.unknown else line.commands


def listed_commands(texts: Iterable[str]) -> Iterator[tuple[Command, bool] | None]:
    """Of a line or of a record's `commands`, each with whether all of it shows. None for what cannot be read."""
    for text in texts:
        line = None if hides(text) else parse_command_line(text)
        commands = (() if line.unknown else line.commands) if line else visible_commands(text)
        yield from ((it, line is not None) for it in commands) if commands else [None]


def rule_for(command: Command, *, is_whole: bool = True) -> str | None:
    """The program and its subcommand, with any arguments. None where no rule is both sure and narrow."""
    known = [it for it in takewhile(lambda it: it is not None, command.words) if it is not None]
    variables = list(takewhile(ASSIGNMENT.match, known))
    words = list(takewhile(_PLAIN_WORD.fullmatch, known[len(variables) :]))
    if words:
        del words[1 if words[0] in _ONE_WORD else 2 if _THREE_WORDS.isdisjoint(words[:2]) else 3 :]
    if words and words[0] not in SETS_VARIABLES and all(it[0].value in words[1:] for it in command.launches):
        named, ending = [*variables, *words], ":*"
    elif is_whole and len(known) == len(command.words):
        # With any arguments, `bash -c`, `xargs` or `export` would permit everything.
        named, ending = known, ""
    else:
        return None
    stem = " ".join(map(_quoted, named))
    # An agent chooses its commands, and a star in one must not earn it a wildcard.
    if not stem or "*" in stem or not stem.isprintable() or len(stem) > _LONGEST_RULE:
        return None
    return stem + ending if parse_rule(stem + ending).permits(command) else None


def _quoted(word: str) -> str:
    name = found[0] if (found := ASSIGNMENT.match(word)) else ""
    return name + shlex.quote(word.removeprefix(name))


def is_covered(rule: Rule, held: Iterable[RuleSet]) -> bool:
    """Whether the held rules permit all that this one does."""
    # A word that could be any stands for the wildcards, and only a wildcard permits that.
    example = parse_command_line(re.sub(r":\*$", " *", rule.text).replace("*", "${ANY}")).judged()
    return any(rule.text in rules.texts or (example and all(map(rules.permits, example))) for rules in held)


def may_become_permitted(start: Command, held: Iterable[RuleSet]) -> bool:
    """Whether more words could make it a command that a rule permits."""
    text = " ".join(it or "" for it in start.words)
    stems = (rule.text.removesuffix(":*").partition("*")[0] for rules in held for rule in rules.rules)
    return any(stem.startswith(text) or text.startswith(stem) for stem in stems)
