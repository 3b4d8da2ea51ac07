"""Reads a value in text. A value never takes in another command, so that a mask cannot hide one."""

from daemon_runtime.base.redaction.names import pattern
from daemon_runtime.base.redaction.values import Span

QUOTE = r"""\\{0,3}["']"""
_QUOTED = rf"[bfNr@]?(?P<quote>'{{3}}|\"{{3}}|{QUOTE})(?P<value>(?:(?!(?P=quote))(?:\\.|[^\\\n])){{0,4096}}+)(?P=quote)"
# It ends where a shell's word, a query's field or an escaped line does.
_BARE = r"""(?:[^\s"'`;&|<>\\,$%]++|\$(?!\()|%(?!26|22)|,(?![\w-]{1,40}=)){1,256}+"""


def value_at(text: str, start: int) -> tuple[Span, bool] | None:
    """The word or the quoted string at `start`, and whether it is quoted."""
    opening = text[start : start + 5]
    if ('"' in opening or "'" in opening) and (quoted := pattern(_QUOTED).match(text, start)):
        value = quoted["value"]
        # `grep "password:" a && rm "b"` has a quote there too, but it is a closing one.
        if value[:1] in " ;&|)" and text.count(quoted["quote"], max(start - 512, 0), start) % 2:
            return None
        runs = "$(" in value or value.count("`") > 1
        if not runs and not (pattern(r"[;&|]").search(value) and pattern(r"""[\s"']""").search(value)):
            return quoted.span("value"), True
        start = quoted.start("value")
    elif opening.startswith(("'", '"')) and opening[1:2].isalnum():
        start += 1  # The closing quote is cut off, or on another line.
    bare = pattern(_BARE).match(text, start, start + 4096)
    return ((start, start + len(bare[0].removesuffix("):").rstrip(",)]}"))), False) if bare else None


def line_before(text: str, at: int, most: int = 200) -> str:
    return text[max(at - most, 0) : at].rpartition("\n")[2]
