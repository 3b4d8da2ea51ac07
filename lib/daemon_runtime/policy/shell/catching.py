"""The generous reading of a rule: its program, options and operands, in whatever order and spelling."""

import posixpath
import re
from collections.abc import Sequence
from itertools import takewhile

from msgspec import Struct

from daemon_runtime.policy.shell.commands import ANYTHING, Word
from daemon_runtime.policy.shell.launchers import program_name

# The pieces of text between a word's wildcards.
Pieces = tuple[str, ...]

# So many operands of these say what they do, so that `git stash push` is no `git push`.
_SUBCOMMAND_DEPTH = {"gh": 2, "aws": 2} | dict.fromkeys(
    ["git", "npm", "cargo", "go", "pip", "kubectl", "helm", "terraform", "systemctl", "brew", "apt", "apt-get"], 1
)
_TAKES_VALUE = {"kubectl": ("-n", "--namespace", "--context"), "gh": ("-R", "--repo"), "aws": ("--profile", "--region")}
_GIT_FLAGS = re.compile(r"-[pP]|--(no-[a-z-]+|paginate|bare|[a-z]+-pathspecs)")
# These never run their operands. Any other program might.
_TAKES_DATA = frozenset(
    ["echo", "printf", "cat", "grep", "egrep", "rg", "ls", "man", "which", "type", "head", "tail", "wc", "git", "gh"]
)
_SHORT_OPTIONS = {
    "force": "f", "recursive": "rR", "no-verify": "n", "delete": "dD", "all": "aA", "global": "g", "yes": "y",
    "request": "X", "data": "d", "output": "o", "in-place": "i", "insecure": "k", "interactive": "i", "volume": "v",
    "user": "u", "upload-file": "T", "namespace": "n", "set-upstream": "u", "message": "m", "upgrade": "U",
}  # fmt: skip
_VERSION = re.compile(r"(?<=[a-z])[0-9.]*(\.exe)?$")


def fits(pattern: Pieces, text: str) -> bool:
    if len(pattern) == 1:
        return text == pattern[0]
    first, *middle, last = pattern
    at, end = len(first), len(text) - len(last)
    if at > end or not text.startswith(first) or not text.endswith(last):
        return False
    for piece in middle:
        if (at := text.find(piece, at, end)) < 0:
            return False
        at += len(piece)
    return True


class RuleTarget(Struct, frozen=True):
    """What a rule is aimed at."""

    variables: tuple[Pieces, ...]
    program: Pieces | None
    subcommands: tuple[Pieces, ...]
    options: tuple[Pieces, ...]
    operands: tuple[Pieces, ...]

    def is_hit(self, words: Sequence[Word], before: Sequence[Word]) -> bool:
        """`before` holds the command's variables and wrappers."""
        if self.program is None:
            return all(any(_sets(it, variable) for it in (*before, *words)) for variable in self.variables)
        if self.variables and any(_sets_otherwise(before, variable) for variable in self.variables):
            return False
        if any(it.value and self._is_program(it.value) for it in before) and self._has_arguments([*before, *words]):
            return True
        if not words:
            return False
        if words[0].value is None:
            return True
        name, arguments = program_name(words[0].value), words[1:]
        if self._is_program(name):
            return self._has_arguments(arguments)
        if not self.program[0] and any(_is_operand(self.program, it) for it in arguments):
            return self._has_arguments(arguments)
        # `git-push` is a program too.
        head, dash, tail = name.partition("-")
        if dash and self.subcommands and self._is_program(head):
            return self._has_arguments([Word.of(tail), *arguments])
        if name in _TAKES_DATA or not (self.subcommands or self.options or self.operands):
            return False
        # A launcher that is not known as one.
        places = [index for index, it in enumerate(arguments) if it.value and self._is_program(it.value)]
        return len(places) > 8 or any(self._has_arguments(arguments[index + 1 :]) for index in places)

    def _is_program(self, word: str) -> bool:
        assert self.program
        name = program_name(word)
        return fits(self.program, name) or (name.startswith(self.program[0]) and fits(self.program, _unversioned(name)))

    def _has_arguments(self, arguments: Sequence[Word]) -> bool:
        program = self.program[0] if self.program else ""
        if not _has_subcommands(self.subcommands, arguments, program):
            return False
        if self.subcommands == (("push",),) and any(it.unquoted.startswith(("+", ":")) for it in arguments):
            # A refspec says the same as these options.
            marks = {it.unquoted[:1] for it in arguments}
            arguments = [
                *arguments,
                *(Word.of(it) for mark, it in (("+", "--force"), (":", "--delete")) if mark in marks),
            ]
        return all(_has_option(option, arguments, program) for option in self.options) and all(
            any(_is_operand(operand, it) for it in arguments) for operand in self.operands
        )


def target_of(prefix: Sequence[Pieces], words: Sequence[Pieces]) -> RuleTarget:
    variables = tuple(it for it in prefix if "=" in it[0])
    if not words:
        return RuleTarget(variables, None, (), (), ())
    program = tuple(program_name("\0".join(words[0])).split("\0"))
    if len(program) == 1:
        program = (_unversioned(program[0]),)
    arguments = [it for it in words[1:] if any(it) and it != ("--",)]
    leading = words[1 : 1 + _SUBCOMMAND_DEPTH.get(program[0], 0)]
    subcommands = tuple(takewhile(lambda it: re.match(r"[a-z]", it[0]), leading))
    del arguments[: len(subcommands)]
    options = [it for it in arguments if re.match("-.", it[0])]
    operands = [it for it in arguments if it not in options]
    if program == ("find",):
        options, operands = [], arguments
    return RuleTarget(variables, program, subcommands, tuple(options), tuple(operands))


def _unversioned(name: str) -> str:
    """`python3.12` is `python`."""
    return _VERSION.sub("", name, count=1) if len(name) < 64 else name


def _could_be(word: Word, pattern: Pieces) -> bool:
    """Of a computed word."""
    if word.expands_to == "anything":
        return True
    first, last = pattern[0], pattern[-1]
    # A path may go on past the rule's word, and may reach it by way of `..`.
    starts = first.startswith(word.start) or word.start.startswith(first) or "/" in word.start
    return starts and (last.endswith(word.end) or word.end.endswith(last) or "/" in word.end or "/" in first[1:])


def _sets(word: Word, variable: Pieces) -> bool:
    if word.value is None:
        return word is ANYTHING or word.unquoted.startswith(variable[0].partition("=")[0] + "=")
    return fits(variable, word.value)


def _sets_otherwise(before: Sequence[Word], variable: Pieces) -> bool:
    """A variable that the command does not set may have been exported earlier."""
    name = variable[0].partition("=")[0] + "="
    own = [it for it in before if it.unquoted.startswith(name)]
    return bool(own) and not any(_sets(it, variable) for it in own)


def _has_subcommands(wanted: Sequence[Pieces], arguments: Sequence[Word], program: str) -> bool:
    """A word that follows an option may be that option's value, or the subcommand."""
    if not wanted:
        return True
    option = None
    for index, word in enumerate(arguments):
        if word.value is not None and word.value.startswith(("-", "+")):
            is_flag = "=" in word.value or (program == "git" and _GIT_FLAGS.fullmatch(word.value))
            option = None if is_flag else word.value
            continue
        takes_value = option and (program == "git" or option in _TAKES_VALUE.get(program, ()))
        if takes_value and word.expands_to == "one":
            option = None
            continue
        # Far down a line, the rest is not searched again and again.
        if _is_subcommand(wanted[0], word, program) and (
            word.expands_to != "one" or index > 32 or _has_subcommands(wanted[1:], arguments[index + 1 :], program)
        ):
            return True
        if option is None and word.value is not None:
            return False
        # A computed word may itself be an option.
        option = "" if word.value is None else None
    return False


def _is_subcommand(pattern: Pieces, word: Word, program: str) -> bool:
    if word.value is None:
        return _could_be(word, pattern)
    # npm takes any start of a command's name.
    is_short = program == "npm" and word.value != "" and pattern[0].startswith(word.value)
    return is_short or fits(pattern, word.value.casefold())


def _is_operand(pattern: Pieces, word: Word) -> bool:
    if word.value is None:
        return _could_be(word, pattern)
    spellings = {word.value, _tidied(word.value), word.value.partition("=")[2]}
    if word.value.startswith("-"):
        spellings.add(word.value[2:])
    if len(pattern) > 1:
        return any(fits(pattern, it) for it in spellings)
    wanted = _tidied(pattern[0]).casefold()
    if any(it.casefold() == wanted for it in spellings if it or not wanted):
        return True
    if not re.search(r"\w", wanted) or re.search(r"\s", word.value):
        return False
    # As a whole part of a path, a URL or a refspec.
    return bool(re.search(rf"(?<![\w-]){re.escape(wanted)}(?![\w-])", _tidied(word.value).casefold()))


def _tidied(path: str) -> str:
    return posixpath.normpath(re.sub("^/+", "/", path)) if "/" in path else path


def _has_option(option: Pieces, arguments: Sequence[Word], program: str) -> bool:
    given = []
    for word in arguments:
        if word.value is not None:
            given += [word.value] if word.value.startswith("-") else []
        elif word.expands_to == "anything" or (word.start[:1] in ("", "-") and not re.search(r"[./]", word.end)):
            return True
    if len(option) > 1 and any(fits(option, it) for it in given):
        return True
    name, equals, value = option[0].partition("=")
    if equals and not any(_is_operand((value, *option[1:]), it) for it in arguments):
        return False
    is_word = len(name) > 5 and name[1] != "-"  # as in -auto-approve
    long = [it.lstrip("-").partition("=")[0] for it in given if it.startswith("--") or is_word]
    letters = {letter for it in given if (found := re.match(r"-([A-Za-z0-9]+)", it)) for letter in found[1]}

    # Elsewhere, a long option may go by its first letter. In git, `--amend` is no `-a`.
    guesses = program != "git" and not is_word

    def has_long(wanted: str) -> bool:
        """Programs take any start of a long option, and `--force-with-lease` is a kind of `--force`."""
        is_spelled = any(it and (wanted.startswith(it) or it.startswith(f"{wanted}-")) for it in long)
        return is_spelled or not letters.isdisjoint(_SHORT_OPTIONS.get(wanted, wanted[:1] if guesses else ""))

    def has_letter(letter: str) -> bool:
        if letter == "D":
            return letter in letters or (has_long("delete") and has_long("force"))
        if guesses and any(it.startswith(letter) for it in long):
            return True
        return letter in letters or any(has_long(it) for it, short in _SHORT_OPTIONS.items() if letter in short)

    if name.startswith("--"):
        return has_long(name[2:])
    return (is_word and has_long(name[1:])) or all(map(has_letter, name[1:]))
