"""Lists the commands of a shell's line for a record, so that padding between them hides none."""

from collections.abc import Iterator, Sequence
from math import inf

from daemon_runtime.base.redaction.arguments import Masker
from daemon_runtime.base.redaction.names import pattern
from daemon_runtime.base.redaction.summary import fit
from daemon_runtime.base.redaction.text import CUT, MASK, masked_part
from daemon_runtime.base.redaction.values import Span

UNKNOWN = f"{CUT}unknown"
_MOST_COMMANDS = 48
_COMMAND_BYTES = 200
_READ_OF_A_COMMAND = 1024
_READ_OF_THE_REST = 128 * 1024


def list_commands(line: str, commands: Sequence[str], *, is_clean: bool = False) -> list[str]:
    """Each once, masked and shortened. `is_clean` says that all of `line` was searched, and holds no secret.

    A last "" in `commands` stands for a rest that the parser could not read. That is split at its separators alone.
    """
    places: dict[tuple[str, str], Span | None] = {}
    reached = 0
    for text in filter(None, commands):
        # A command in a substitution comes before the one around it, and may have lost its backslashes.
        start = at if (at := line.find(text, reached)) >= 0 else line.rfind(text, 0, reached + len(text))
        places.setdefault(("", text), (start, start + len(text)) if start >= 0 else None)
        reached = max(reached, start + len(text) if start >= 0 else 0)
    has_rest = "" in commands[-1:]
    if has_rest:
        for span in _pieces(line, reached):
            places.setdefault((f"{UNKNOWN}: ", line[slice(*span)]), span)
    kept = _chosen(list(places))
    listed = [
        mark + fit(text if is_clean else _masked(line, text, places[mark, text], not mark), _COMMAND_BYTES, ())
        for mark, text in kept
    ]
    if has_rest and (len(line) - reached > _READ_OF_THE_REST or not any(mark for mark, _ in kept)):
        listed.append(UNKNOWN)
    return listed if len(kept) == len(places) else [*listed, f"{CUT}{len(places) - len(kept)} more"]


def _pieces(line: str, start: int) -> Iterator[Span]:
    piece = pattern(r"[^\s;&|)](?:[^\n;&|]|(?<=[<>])&)*+")
    for found in piece.finditer(line, start, start + _READ_OF_THE_REST):
        yield found.start(), found.start() + len(found[0].rstrip())


def _chosen(commands: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """In their order. Where there are too many, the first of each program comes before the second of any."""
    if len(commands) <= _MOST_COMMANDS:
        return commands
    counts: dict[str, int] = {}
    turns = []
    for index, (_, text) in enumerate(commands):
        program = text.split(None, 1)[0].partition("=")[-2] or text.split(None, 1)[0]
        counts[program] = counts.get(program, 0) + 1
        turns.append((counts[program], min(index, len(commands) - 1 - index), index))
    return [commands[index] for index in sorted(turn[2] for turn in sorted(turns)[:_MOST_COMMANDS])]


def _masked(line: str, text: str, place: Span | None, is_parsed: bool) -> str:
    """In its place in the line, since only the next command shows what `echo hunter2 | sudo -S` holds."""
    if place and len(text) <= _READ_OF_A_COMMAND:
        shown = masked_part(line, *place)[0]
        # The same words may stand earlier in the line as a password, which must not hide the command.
        if not (is_parsed and shown.startswith(MASK)):
            return shown
    return Masker().text(text, inf if len(text) <= _READ_OF_A_COMMAND else _READ_OF_A_COMMAND)
