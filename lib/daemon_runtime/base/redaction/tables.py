"""Finds the secrets under a column's name: in CSV, a Markdown table or SQL's INSERT."""

from collections.abc import Iterator

from daemon_runtime.base.redaction.names import pattern
from daemon_runtime.base.redaction.syntax import line_before
from daemon_runtime.base.redaction.values import Span, is_secret

_MOST_COLUMNS = 40
_NAME = r"""[ "`]*+[A-Za-z][\w -]{0,40}+[ "`]*+"""
_SQL_VALUE = r"""\s*+(?:N?'((?:[^'\n]|'')*+)'|"([^"\n]*+)"|(?:[^,()'"]|\([^()]*+\))++)\s*+"""


def in_column(text: str, start: int, end: int, kind: str) -> Iterator[Span]:
    """For the name from `start` to `end`, if that heads a column."""
    left, right = text[max(start - 3, 0) : start].rstrip(' "`')[-1:], text[end : end + 40].lstrip(' "`')[:1]
    if not (separator := next((it for it in ",|\t;" if it in (left, right)), "")):
        return
    before = line_before(text, start, 400)
    if "(" in before and (rows := pattern(r"""(?i)[\w, "`]{0,400}+\)\s*+values\s*+""").match(text, end)):
        cells = _inserted(text, rows.end(), before.rpartition("(")[2].count(","))
    elif header := pattern(r"[^\n]{0,400}+\n").match(text, end):
        names = f"{before}{text[start : header.end()]}".strip().strip("|").split(separator)
        if not 1 < len(names) <= _MOST_COLUMNS or not all(map(pattern(_NAME).fullmatch, names)):
            return
        cells = _cells(text, header.end(), separator, before.count(separator), (before + header[0]).count(separator))
    else:
        return
    # With none of a shell's separators, so that a mask cannot hide a command.
    yield from (
        it for it in cells if is_secret(kind, cell := text[slice(*it)]) and not pattern(r"[\s;|`]|\$\(").search(cell)
    )


def _cells(text: str, at: int, separator: str, column: int, separators: int) -> Iterator[Span]:
    while (row := pattern(r"([^\r\n]++)\r?\n?").match(text, at)) and row[1].count(separator) == separators:
        cells = row[1].split(separator)
        if (cell := cells[column].strip(' "`')).strip("-:"):
            if cell.lower() in ("password", "secret", "token"):
                return  # The next table's name for it.
            start = at + sum(map(len, cells[:column])) + column + cells[column].index(cell)
            yield start, start + len(cell)
        at = row.end()


def _inserted(text: str, at: int, column: int) -> Iterator[Span]:
    while row := pattern(r",?\s*+\(").match(text, at):
        at = row.end()
        for index in range(_MOST_COLUMNS):
            if not (value := pattern(_SQL_VALUE + "[,)]").match(text, at, at + 4096)):
                return
            if index == column and value.lastindex:
                yield value.span(value.lastindex)
            at = value.end()
            if value[0].endswith(")"):
                break
