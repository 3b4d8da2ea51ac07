"""Shell commands, as far as `builtin:Bash` rules concern them. Pure."""

import re
from collections.abc import Sequence

from daemon_runtime.policy.shell.parser import parse_command_line
from daemon_runtime.policy.shell.rule_set import RuleSet

COMMAND = "command"

_QUOTED = r"""'[^']*'?|"(?:[^"\\]|\\.)*"?|\\."""
# A here-document ends the search: its lines are data. `2>&1` and `&>` are redirections.
_PART = re.compile(rf"(?:[^;&|\n()`$'\"\\<>]+|{_QUOTED}|<<.*|[<>]&?|&>|\$(?!\())+", re.DOTALL)
_WORDS = re.compile(r"[\w./@+-][\w./@:+-]*(?: [\w./@:+-]+){0,2}(?= |$)", re.ASCII)
# What follows these programs is data. What follows any other may be a subcommand, and so belongs in its rule.
_ONE_WORD = frozenset(["cat", "cd", "date", "diff", "echo", "grep", "head", "jq", "ls", "rg", "sort", "tail", "wc"])
_THREE_WORDS = frozenset(["aws", "az", "gcloud", "gh", "compose", "exec", "run", "-m"])


def command_parts(command: str) -> list[str]:
    """The simple commands of a shell line, each of which a client checks against the rules."""
    return [part for found in _PART.findall(command) if (part := found.strip()) and not part.startswith("#")]


def is_covered(part: str, rules: Sequence[str]) -> bool:
    """To a client, a rule without a star stands for exactly that command."""
    commands = parse_command_line(part.removesuffix(":*")).judged()
    return part in rules or all(map(RuleSet(rules).permits, commands))


def rule_for(part: str) -> str | None:
    """The program and its subcommand, with any arguments. None where the command starts with anything else."""
    if not (match := _WORDS.match(part)):
        return None
    words = match[0].split()
    length = 1 if words[0] in _ONE_WORD else 2 if _THREE_WORDS.isdisjoint(words[:2]) else 3
    return " ".join(words[:length]) + ":*"
