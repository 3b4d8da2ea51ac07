"""Finds the program of a simple command, behind its variables and behind wrappers such as `timeout 5`."""

import re
from collections.abc import Sequence

from daemon_runtime.policy.shell.commands import Word
from daemon_runtime.policy.shell.words import ASSIGNMENT

_DURATION = r"[0-9.]+[smhd]?"
_MOST_OPERANDS = 8
# What may stand between each wrapper and the command that it runs unchanged. A space follows each word.
_WRAPPERS = {
    name: re.compile(operands)
    for name, operands in {
        "timeout": rf"((--foreground|--preserve-status|-v|(-k ?|--kill-after[= ]){_DURATION}|(-s ?|--signal[= ])\w+) )*"
        rf"(-- )?{_DURATION} ",
        "time": r"(-p )?(-- )?",
        "nice": r"((-n ?|--adjustment[= ]|-)-?[0-9]+ )?(-- )?",
        "nohup": r"(-- )?",
        "stdbuf": r"(-[ioe] ?\w+ )+",
        "env": r"",
        "command": r"(-- )?",
        "builtin": r"(-- )?",
        "exec": r"(-- )?",
    }.items()
}


def find_program(words: Sequence[Word]) -> tuple[int, list[int]]:
    """The index of the program, which is the length where there is none, and the indexes of the assignments."""
    assignments = []
    index, wrapper = 0, ""
    while index < len(words):
        word = words[index]
        if "=" in word.source and _assigns(word, wrapper):
            assignments.append(index)
            index += 1
        elif word.value in _WRAPPERS and (after := _skip_wrapper(words, index)):
            # Only the shell's own `time`, which is the bare first word, takes variables.
            wrapper = "" if index == 0 and word.source == "time" else word.unquoted
            index = after
        else:
            break
    return index, assignments


def _assigns(word: Word, wrapper: str) -> bool:
    if wrapper == "env":
        return word.expands_to == "one" and bool(ASSIGNMENT.match(word.value or word.start))
    return not wrapper and bool(ASSIGNMENT.match(word.source))


def _skip_wrapper(words: Sequence[Word], index: int) -> int | None:
    following = words[index + 1 : index + 1 + _MOST_OPERANDS]
    operands = "".join(f"{it.value} " if it.value and " " not in it.value else "? " for it in following)
    if not (found := _WRAPPERS[words[index].unquoted].match(operands)):
        return None
    after = index + 1 + found[0].count(" ")
    return after if after < len(words) and not words[after].unquoted.startswith("-") else None
