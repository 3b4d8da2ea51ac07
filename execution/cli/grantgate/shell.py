"""What every command shares: its typer app, its store, and how it prints."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Annotated

import typer

from daemon_runtime.base import environment, exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.terminal import printable
from daemon_runtime.store.backends import open_store
from daemon_runtime.store.protocol import EntityStore

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on each line.")]

_COLOURS = {
    **dict.fromkeys(["allowed", "allow", "active", "enforced", "ok"], "green"),
    **dict.fromkeys(["denied", "deny", "revoked", "unreadable", "error", "fail"], "red"),
    **dict.fromkeys(["ask", "suspended", "expired", "permissive", "shadow", "unknown", "warn"], "yellow"),
}


def new_app(summary: str | None = None, *, group: bool = False) -> typer.Typer:
    """With `group`, the command has subcommands and shows them when given none."""
    return typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=group,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


@contextmanager
def reading_store() -> Iterator[EntityStore]:
    with closing(open_store()) as store:
        yield store


def refuse_inside_agent() -> None:
    if os.environ.get(environment.DISPATCHED):
        raise InputError("a dispatched agent may not change policy or answer prompts; ask an operator to run this")


@contextmanager
def writing_store() -> Iterator[EntityStore]:
    refuse_inside_agent()
    with reading_store() as store:
        yield store


def say(text: str = "") -> None:
    print(printable(text))


def note(text: str) -> None:
    """For the person, not for the pipe."""
    sys.stdout.flush()
    print(printable(text), file=sys.stderr)


def print_json(objects: Iterable[object]) -> None:
    for value in objects:
        sys.stdout.write(printable(exact_json.encode(value).decode(), _escaped) + "\n")


def _escaped(character: str) -> str:
    units = character.encode("utf-16-be").hex()
    return "".join(f"\\u{units[start : start + 4]}" for start in range(0, len(units), 4))


def print_row(cells: Sequence[object], widths: Sequence[int]) -> None:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    texts = (_cell(cell) for cell in cells)
    padded = (
        typer.style(text.ljust(width), fg=_COLOURS[text]) if colour and text in _COLOURS else text.ljust(width)
        for text, width in zip(texts, widths, strict=True)
    )
    print("  ".join(padded).rstrip())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that `grep` and `awk` can read. Put the cell that may be long last."""
    table = [[heading.upper() for heading in headings], *([_cell(cell) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), 48) for column in zip(*table, strict=True)]
    for row in table:
        print_row(row, widths)


def print_listing(headings: Sequence[str], rows: Sequence[Mapping[str, object]], as_json: bool, if_none: str) -> None:
    """For rows whose JSON form has the table's columns, in order."""
    if as_json:
        print_json(rows)
    elif rows:
        print_table(headings, (list(row.values()) for row in rows))
    else:
        note(if_none)


def _cell(value: object) -> str:
    return "-" if value is None or value == "" else printable(str(value))
