"""What every command shares: its options, its store, and how it prints.

A command gives its result to programs with `emit`, and to people with `say` and `print_table`; `print_listing` does
both. `--json` decides which of the two is printed.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from daemon_runtime.base import environment, exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.terminal import printable
from daemon_runtime.store.backends import open_store
from daemon_runtime.store.protocol import EntityStore
from grantgate.progress_bar import clear_progress

_COLOURS = {
    **dict.fromkeys(["allowed", "allow", "active", "enforced", "ok"], "green"),
    **dict.fromkeys(["denied", "deny", "revoked", "unreadable", "error", "fail"], "red"),
    **dict.fromkeys(["ask", "suspended", "expired", "permissive", "shadow", "unknown", "warn"], "yellow"),
}
_as_json = False


def _choose_format(context: click.Context, option: click.Parameter, as_json: bool) -> bool:
    global _as_json
    _as_json = as_json
    return as_json


json_option = click.option(
    "--json", "as_json", is_flag=True, callback=_choose_format, help="Print one JSON object on each line."
)
reason_option = click.option("--reason", default="", help="Why; kept in the history.")
PATH = click.Path(path_type=Path, readable=False)


class Commands(click.Group):
    """Its help lists them in the order in which they are written."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def run_command(command: click.Command, arguments: list[str], name: str) -> int:
    """Unlike click's own `main`, it leaves Ctrl-C and a closed pipe to ours."""
    try:
        with command.make_context(
            name, arguments, help_option_names=["-h", "--help"], max_content_width=110
        ) as context:
            command.invoke(context)
    except click.exceptions.Exit as ending:
        return ending.exit_code
    except click.Abort:
        raise KeyboardInterrupt from None
    except click.ClickException as error:
        error.show()
        return error.exit_code
    return 0


def reading_store() -> closing[EntityStore]:
    return closing(open_store())


def refuse_inside_agent() -> None:
    if os.environ.get(environment.DISPATCHED):
        raise InputError("a dispatched agent may not change policy or answer prompts; ask an operator to run this")


def writing_store() -> closing[EntityStore]:
    refuse_inside_agent()
    return reading_store()


def say(text: str = "") -> None:
    if not _as_json:
        clear_progress()
        print(printable(text))


def note(text: str) -> None:
    """For the person, not for the pipe."""
    clear_progress()
    sys.stdout.flush()
    print(printable(text), file=sys.stderr)


def hint(text: str) -> None:
    """A note that only makes sense beside the text form."""
    if not _as_json:
        note(text)


def emit(objects: Iterable[object]) -> None:
    for value in objects if _as_json else ():
        clear_progress()
        print(printable(exact_json.encode(value).decode(), lambda character: json.dumps(character)[1:-1]))


def print_row(cells: Sequence[object], widths: Sequence[int]) -> None:
    if _as_json:
        return
    clear_progress()
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    texts = (_cell(cell) for cell in cells)
    padded = (
        click.style(text.ljust(width), fg=_COLOURS[text]) if colour and text in _COLOURS else text.ljust(width)
        for text, width in zip(texts, widths, strict=True)
    )
    print("  ".join(padded).rstrip())


def print_table(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Plain columns that `grep` and `awk` can read. Put the cell that may be long last. No rows, no headings."""
    table = [[heading.upper() for heading in headings], *([_cell(cell) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), 48) for column in zip(*table, strict=True)]
    for row in table if len(table) > 1 else ():
        print_row(row, widths)


def print_listing(
    items: Iterable[Any],
    headings: Sequence[str],
    cells: Callable[[Any], Iterable[object]] = dict.values,
    fields: Callable[[Any], object] = lambda item: item,
    if_none: str = "",
) -> int:
    """Each item as a row of its `cells`, or as a JSON object of its `fields`. Returns the number of table rows."""
    emit(map(fields, items))
    rows = [] if _as_json else list(map(cells, items))
    print_table(headings, rows)
    if if_none and not rows:
        hint(if_none)
    return len(rows)


def short_time(moment: str | None) -> str | None:
    return moment and moment[:19].replace("T", " ")


def first_few(names: Sequence[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def _cell(value: object) -> str:
    return "-" if value is None or value == "" else printable(str(value))
