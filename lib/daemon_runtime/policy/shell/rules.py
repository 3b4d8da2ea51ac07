"""A rule of a shell, such as `git push:*`, written as Claude Code writes it."""

import re
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.redaction import shorten
from daemon_runtime.policy.shell.catching import RuleTarget, fits, target_of
from daemon_runtime.policy.shell.commands import Command, Unknowable, Word
from daemon_runtime.policy.shell.words import ASSIGNMENT, read_word
from daemon_runtime.policy.shell.wrappers import find_program

MAX_RULE_LENGTH = 4096

# No command holds a NUL, so neither a word's own text nor a rule's can be taken for these.
_BETWEEN = "\0 "
_COMPUTED = "\0?"
_WILDCARD = "\ue000"
_SPACE = re.compile(r"(?:[ \t]|\\\n|(?<=[ \t])(?:[12]?>&[12]|[12&]?>>? ?/dev/null|< ?/dev/null)(?![^ \t]))*")
_SUBSTITUTION = re.compile(r"`[^`]*`|[$<>]\([^()]*\)")
_ONLY_STARS = re.compile(r"[\w./*-]+")


class Rule(Struct, frozen=True):
    text: str
    program: str | None
    """The first word of every command that it permits, where that is fixed."""
    _prefix: tuple[tuple[str, ...], ...]
    """Its variables and wrappers. Here and below, a pattern is the pieces of text between its wildcards."""
    _patterns: tuple[tuple[str, ...], ...]
    _computed: frozenset[str]
    """Its words that hold variables or globs, as written."""
    _target: RuleTarget

    def permits(self, command: Command) -> bool:
        """Strictly: a computed word passes only under a wildcard, or where the rule spells it the same."""
        words = _details(command)
        count = _leading_assignments(words)
        if count or self._prefix:
            variables = [self._shown(it, command) for it in words[:count]]
            present = [*variables, *(self._shown(it, command) for it in command.removed)]
            if not all(any(fits(pattern, it) for pattern in self._prefix) for it in variables):
                return False
            if not all(any(fits(pattern, it) for it in present) for pattern in self._prefix):
                return False
        text = _BETWEEN.join([self._shown(it, command) for it in words[count:]])
        return any(fits(pattern, text) for pattern in self._patterns)

    def catches(self, command: Command) -> bool:
        """Generously: true unless the command, and all that it may start, clearly falls outside the rule."""
        words = _details(command)
        for each in (words, *command.launches):
            count = _leading_assignments(each)
            if self._target.is_hit(each[count:], (*each[:count], *command.removed)):
                return True
        return self.permits(command)

    def _shown(self, word: Word, command: Command) -> str:
        if word.value is not None:
            return word.value
        is_spelled = word.source in self._computed and not (command.follows_assignment and "$" in word.source)
        if is_spelled or _ONLY_STARS.fullmatch(word.source):
            return word.unquoted
        return word.start + _COMPUTED if word.expands_to != "anything" or ASSIGNMENT.match(word.source) else _COMPUTED


def _details(command: Command) -> Sequence[Word]:
    return command.details or tuple(map(Word.of, command.words))


def _leading_assignments(words: Sequence[Word]) -> int:
    count = 0
    while count < len(words) and ASSIGNMENT.match(words[count].unquoted):
        count += 1
    return count


@lru_cache(maxsize=1024)  # The grants of a fleet share most of their rules.
def parse_rule(text: str) -> Rule:
    """`git status` is that command alone, `git log:*` or `git log *` takes any arguments, and `*` is any text."""
    text = text.strip()
    try:
        words, takes_more = _split(text)
    except Unknowable as error:
        raise InputError(f"the rule `{shorten(text, 60)}` {error}") from None
    index, _ = find_program(words)
    pieces = [tuple(it.unquoted.split(_WILDCARD)) for it in words]
    joined = _BETWEEN.join(it.unquoted for it in words[index:])
    # A rule that only names a variable permits setting it, and not whatever command comes after it.
    patterns = [joined, f"{joined}{_BETWEEN}{_WILDCARD}"] if takes_more and joined else [joined]
    is_fixed = index == 0 and len(pieces[0]) == 1
    return Rule(
        text,
        words[0].value if is_fixed else None,
        tuple(pieces[:index]),
        tuple(tuple(it.split(_WILDCARD)) for it in patterns),
        frozenset(it.source.replace(_WILDCARD, "*") for it in words if it.value is None),
        target_of(pieces[:index], pieces[index:]),
    )


def _split(text: str) -> tuple[list[Word], bool]:
    """The words, and whether more may follow them."""
    if len(text) > MAX_RULE_LENGTH or "\0" in text or _WILDCARD in text:
        raise Unknowable("is too long, or is not text; write the start of the command, then `:*`")
    if re.fullmatch(r"(?:Bash|Monitor|PowerShell)\(.*\)", text, re.DOTALL):
        raise Unknowable("names its tool; write only what is inside the parentheses")
    if re.match(r"[^ ]*(?: [^ ]+)?:\* ", text):
        raise Unknowable("has `:*` before its end, and would match nothing; write a bare `*` there")
    stem = text[:-2] if text.endswith((":*", " *")) else text
    if not stem.strip():
        raise Unknowable("names no command; write one such as `git status:*`")
    marked = re.sub(r"(\\.)|\*", lambda found: found[1] or _WILDCARD, stem.strip())
    try:
        return _words(marked), stem != text
    except Unknowable:
        # Claude Code writes rules that stop inside a quoted word, such as `git commit -m ':*`.
        for quote in "'\"" if stem != text else "":
            if marked.count(quote) % 2:
                return _words(marked + _WILDCARD + quote), True
        raise


def _words(text: str) -> list[Word]:
    words, at = [], 0
    while at < len(text):
        if text[at] in ";&|\n":
            raise Unknowable("joins several commands, and each is judged by itself; write one rule for each")
        if text[at] in "<>#":
            raise Unknowable("holds a redirection or a comment; leave that out, and grant files under `files`")
        try:
            word, at = read_word(text, at, _skip_substitution)
        except Unknowable:
            raise Unknowable("cannot be read as a command; close its quotes, and quote any parentheses") from None
        words.append(word)
        at = _SPACE.match(text, at).end()  # type: ignore[union-attr]
    return words


def _skip_substitution(text: str, start: int) -> tuple[int, None]:
    if not (found := _SUBSTITUTION.match(text, start)):
        raise Unknowable
    return found.end(), None
