"""The commands that need no rule, and the shell's own commands that would hide what a line runs."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from daemon_runtime.base.redaction import shorten
from daemon_runtime.policy.shell.commands import Unknowable, Word
from daemon_runtime.policy.shell.variables import is_harmless
from daemon_runtime.policy.shell.words import ASSIGNMENT, NAME, is_number

# These run text as code, or change how later commands are read or found. From `emulate` on, they are zsh's.
_OPAQUE = frozenset(
    ["eval", "trap", "alias", "let", "enable", "hash", "fc", "bind", "compgen", "complete", "mapfile", "readarray",
     "shopt", "getopts", "coproc", "builtin", "function", "select", "if", "then", "elif", "else", "fi", "for", "while",
     "until", "do", "done", "case", "esac", "{", "}", "!", "[[", "]]",
     "emulate", "setopt", "unsetopt", "zmodload", "autoload", "repeat", "foreach", "noglob", "nocorrect", "integer",
     "float", "private", "-"]
)  # fmt: skip
_ALWAYS_FREE = frozenset(["cd", "pwd", "echo", "true", "false", ":", "tr"])
_DECLARATIONS = frozenset(["export", "declare", "typeset", "local", "readonly", "unset"])
SETS_VARIABLES = _DECLARATIONS | {"read", "set"}

# The arguments with which a filter reads nothing but its standard input, and writes no file.
# A space follows each word, and `_` stands for a space inside one.
_COUNT = r"[+-]?[0-9]+[kKM]?"
_HEAD = rf"((-[0-9]+|-[nc] ?{_COUNT}|--(lines|bytes)[= ]{_COUNT}|-q) )*"
_GREP_OPTIONS = (
    r"((-[EFGPivwxcnoqshHabz]+|-[EFGPivwxcnoqshHabz]*[ABCm] ?[0-9]+|-[0-9]+|--colou?r(=\w+)?"
    r"|--(line-buffered|ignore-case|invert-match|count|only-matching|extended-regexp|fixed-strings|quiet)) )"
)
_GREP = rf"{_GREP_OPTIONS}*((-e [^ ]* {_GREP_OPTIONS}*)+|(-- [^ ]*|(?!-)[^ ]*) )"
_FILTERS = {
    name: re.compile(arguments)
    for name, arguments in {
        "cat": r"((-[AbeEnstTuv]*) )*",
        "head": _HEAD,
        "tail": _HEAD,
        "wc": r"((-[clmwL]+|--(lines|words|bytes|chars)) )*",
        "sort": r"((-[bdfghMnrsuVz]+|-[bdfghMnrsuVz]*(k ?[0-9][0-9a-zV.,]*|t ?[^ ])|--(reverse|unique)) )*",
        "uniq": r"((-[cdiu]+|--count) )*",
        "cut": r"((-s|-[bcf] ?[0-9,-]+|-d ?[^ ]|--complement) )*",
        "grep": _GREP,
        "egrep": _GREP,
        "fgrep": _GREP,
        "sed": r"(-n )?[0-9]+(,([0-9]+|\$))?[pdq] ",
        "jq": r"((-[rcesSMCjaR]+|--(raw-output|slurp)) )*((?!-|[^ ]*(import|include|modulemeta))[^ ]* )?",
        "nl": r"(-ba )?",
        "column": r"(-t )?",
        "tac": r"",
        "rev": r"",
    }.items()
}
_SET = re.compile(r"([-+]([euxv]+|[euxv]*o (pipefail|errexit|nounset|xtrace)) )+")
_READ = re.compile(rf"((-[rs]+|-r?d [^ ]*|-[nt] [0-9.]+) )*(?P<names>({NAME} )*)")
_TEXT_FORMAT = re.compile(r"(?:[^%]|%%|%-?[0-9.]*[sbq])*+")
_COMPARISONS = frozenset(["-eq", "-ne", "-lt", "-le", "-gt", "-ge"])


def is_free(program: Word, arguments: Sequence[Word], *, is_first: bool) -> bool:
    """Raises Unknowable for a command that no rule can vouch for."""
    name = program.value
    if name is None or "=" in name:
        raise Unknowable(f"the program `{shorten(program.source, 40)}` is not known until it runs; write its name out")
    if name in _OPAQUE:
        raise _hides(name, "write out the commands themselves")
    # Only after a bare `export` is `A=$b` sure to stay one word.
    is_bare = is_first and program.source == name
    if name in _DECLARATIONS and not is_bare and any(it.expands_to == "anything" for it in arguments):
        raise _hides(name, "put its values in double quotes")
    if pattern := _FILTERS.get(name):
        return _match(pattern, arguments) is not None
    if check := _CHECKS.get(name):
        return check(name, arguments)
    return name in _ALWAYS_FREE


def _match(pattern: re.Pattern[str], arguments: Sequence[Word]) -> re.Match[str] | None:
    if any(it.value is None for it in arguments):
        return None
    return pattern.fullmatch("".join(it.unquoted.replace(" ", "_") + " " for it in arguments))


def _hides(name: str, remedy: str) -> Unknowable:
    return Unknowable(f"`{name}` can run commands that the line does not show; {remedy}")


def _declaration(name: str, arguments: Sequence[Word]) -> bool:
    """Options make integers, arrays and references, whose values are evaluated. So is a value in parentheses."""
    harmless = []
    for word in arguments:
        if (assigned := ASSIGNMENT.match(word.source)) and name != "unset":
            value = word.value and word.value[assigned.end() :]
            if name != "export" and (value is None or value.startswith("(")):
                raise _hides(name, "write NAME=value by itself")
            harmless.append(is_harmless(assigned[1], value))
        elif word.value and re.fullmatch(NAME, word.value):
            harmless.append(is_harmless(word.value, None))
        else:
            raise _hides(name, "give it only plain names, or NAME=value, and no options")
    return bool(harmless) and all(harmless)


def _read(name: str, arguments: Sequence[Word]) -> bool:
    if not (found := _match(_READ, arguments)) or any(" " in it.unquoted.strip() for it in arguments):
        raise _hides(name, "write `read -r NAME`")
    return all([is_harmless(variable, None) for variable in found["names"].split()])  # noqa: C419 (each may raise)


def _set(name: str, arguments: Sequence[Word]) -> bool:
    if arguments and arguments[0].value != "--" and not _match(_SET, arguments):
        raise _hides(name, "keep to `set -euxo pipefail`")
    return bool(arguments) and arguments[0].value != "--"


def _printf(name: str, arguments: Sequence[Word]) -> bool:
    """`-v` and `%n` set a variable, and zsh evaluates what it prints as a number."""
    if arguments and arguments[0].value == "--":
        arguments = arguments[1:]
    elif arguments and re.match(r"-[^-]", arguments[0].unquoted):
        raise _hides("printf -v", "write NAME=value")
    template = arguments[0].value if arguments else ""
    if template is None or re.search(r"%[^%A-Za-z]*+[hjlLtz]*+n", template.replace("%%", "")):
        raise _hides(name, "give it a fixed format, such as '%s\\n'")
    is_text = _TEXT_FORMAT.fullmatch(template) and not re.search(r"\\[0-9xuU]", template.replace("\\033", ""))
    if not is_text and not all(is_number(it) or re.fullmatch(r"[0-9.+-]+", it.value or "") for it in arguments[1:]):
        raise _hides(name, "print all but plain numbers with %s")
    return True


def _test(name: str, arguments: Sequence[Word]) -> bool:
    """`-v` evaluates a subscript in the word after it, and a computed word may turn out to be `-v`."""
    if name == "[[":
        operands = (it for pair in pairwise(arguments) if any(it.value in _COMPARISONS for it in pair) for it in pair)
        if not all(it.value in _COMPARISONS or is_number(it) for it in operands):
            raise _hides("[[", 'compare numbers with [ "$a" -lt "$b" ]')
    elif any(it.expands_to != "one" for it in arguments):
        raise _hides(name, "put its variables and patterns in double quotes")
    for first, second in pairwise(arguments):
        if first.value in ("-v", "-t", None) and (second.value is None or "[" in second.value):
            raise _hides(name, 'test a variable with [ -n "$NAME" ]')
    return True


def _numbers_only(name: str, arguments: Sequence[Word]) -> bool:
    """zsh evaluates the operand of `exit`, and `wait -p` sets a variable."""
    if not all(is_number(it) or it.unquoted == "$!" or re.fullmatch("%[0-9]+", it.unquoted) for it in arguments):
        raise _hides(name, "give it a plain number, or nothing")
    return True


def _lookup(name: str, arguments: Sequence[Word]) -> bool:
    """`command X` was read as X. With other options, these would run one of the shell's own commands unseen."""
    if arguments and arguments[0].value not in (("-v", "-V") if name == "command" else ("-l", "-p")):
        raise _hides(name, "write the command by itself")
    if name == "jobs" and len(arguments) > 1:
        raise _hides(name, "give it one option at most")
    return False


_CHECKS: dict[str, Callable[[str, Sequence[Word]], bool]] = {
    **dict.fromkeys(_DECLARATIONS, _declaration),
    **dict.fromkeys(["test", "["], _test),
    **dict.fromkeys(["exit", "return", "break", "continue", "shift", "wait"], _numbers_only),
    **dict.fromkeys(["command", "jobs"], _lookup),
    "exec": lambda _, arguments: not arguments,
    "printf": _printf,
    "read": _read,
    "set": _set,
}


def check_condition(words: Sequence[Word]) -> None:
    """Of the words between `[[` and `]]`."""
    _test("[[", words)
