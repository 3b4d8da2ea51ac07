"""Reads one shell word: its quotes, escapes and expansions. What is not listed here is refused."""

import re
from collections.abc import Callable

from daemon_runtime.base.redaction import shorten
from daemon_runtime.policy.shell.commands import Unknowable, Word

# Given the text and where a substitution starts in it, gives where that ends, and its output if that is known.
ReadSubstitution = Callable[[str, int], tuple[int, str | None]]

NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
ASSIGNMENT = re.compile(rf"({NAME})\+?=")
WORD_END = r"(?=[ \t\n;&|)]|[<>](?!\()|\\\n[ \t]|\Z)"

_PLAIN_WORD = r"[\w./:@%+,^!-][\w./:@%+,^!=#-]*+"
# Words that stand for themselves. One that touches a redirection may be its descriptor.
PLAIN_WORDS = re.compile(rf"(?:[ \t]*+{_PLAIN_WORD}(?![^ \t\n;&|)]))++")
_PLAIN = re.compile(rf"{_PLAIN_WORD}{WORD_END}")
_AT_END = re.compile(WORD_END)
_PARAMETER = rf"(?:{NAME}(?:\[(?:[0-9]+|[@*])\])?|[0-9]+|[@*?#$!-])"
_OPERAND = rf"""(?:[^$`'"\\(){{}}\n]|\$(?:{NAME}(?!\[)|[0-9])|\$\{{{NAME}\}}|\\[./*?n ])*+"""
# Arithmetic runs the substitutions in any variable that it names, so subscripts and offsets must be numbers.
# To zsh, `$name[...]` is a subscript too.
_VARIABLE = (
    rf"\$(?:{NAME}|[0-9@*?#$!-])(?!\[|\\\n[^ \t])"
    rf"|\$\{{\#?{_PARAMETER}\}}"
    rf"|\$\{{(?![!#$]){_PARAMETER}(?:(?::?[-+?]|[#%/^,]){_OPERAND}|(?::[ ]?-?[0-9]+){{1,2}})\}}"
    r"|\$\(\([0-9 +*/%<>=-]*+(?:\([0-9 +*/%<>=-]*+\)[0-9 +*/%<>=-]*+)*+\)\)"
)
_EXPANSION = rf"(?P<variable>{_VARIABLE})|(?P<substitution>\$\((?!\(|\\\n)|`)"
_UNQUOTED = re.compile(
    r"""(?P<text>[^ \t\n;&|()<>'"\\$`*?\[\]{}]+|\$(?=[ \t\n;&|)/.,:]|\Z))|'(?P<single>[^']*)'|\\(?P<escaped>[^\n])"""
    r"""|(?P<quote>")|(?P<pattern>[*?\[\]{}])|\$'(?P<ansi>(?:[^'\\]|\\.)*+)'|(?P<process>[<>]\((?!\(|\\\n))|"""
    + _EXPANSION
)
_QUOTED = re.compile(
    r"""(?P<text>[^"\\$`]+|\\(?![$`"\\\n])|\$(?![A-Za-z0-9_@*?#$!({\[=~^+-]|\\\n))|\\(?P<escaped>[$`"\\\n])"""
    r"""|(?P<quote>")|""" + _EXPANSION
)
_ANSI_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
_NUMERIC = re.compile(r"\$[?#$]|\$\(\(.*|\$\{#.*")
# In a word's outline, this stands for a quoted character, and `$` for one of an expansion.
_INERT = "_"
# Globs, braces, the home of another user or an earlier folder, and zsh's `=program`.
_COMPUTED = re.compile(rf"[$*?]|\[(?=.)|\{{(?!\}})|^~(?!/|$)|^=(?=[^=~])|^(?={NAME}\+?=(?:.*:)?~[^/:])", re.DOTALL)


def read_word(text: str, start: int, read_substitution: ReadSubstitution) -> tuple[Word, int]:
    """The word at `start`, and where it ends."""
    if plain := _PLAIN.match(text, start):
        return Word(plain[0], plain[0], plain[0]), plain.end()
    pieces: list[str] = []
    outline: list[str] = []
    at, is_quoted, splits = start, False, False
    while is_quoted or at == start or not _AT_END.match(text, at):
        found = (_QUOTED if is_quoted else _UNQUOTED).match(text, at)
        if not found or not (kind := found.lastgroup):
            raise unreadable(text, at)
        piece, end, mark = found[kind], found.end(), _INERT
        if kind == "quote":
            is_quoted, piece = not is_quoted, ""
        elif kind in ("text", "pattern") and not is_quoted and piece != "$":
            mark = ""
        elif kind == "escaped" and piece == "\n":
            piece = ""
        elif kind == "ansi":
            piece, mark = _decode_ansi(piece)
        elif kind == "variable":
            mark = "$"
            splits |= "@" in piece if is_quoted else not _NUMERIC.fullmatch(piece)
        elif kind in ("substitution", "process"):
            end, output = read_substitution(text, at)
            piece, mark = (output, _INERT) if is_quoted and output is not None else (text[at:end], "$")
            splits |= kind == "substitution" and not is_quoted
        pieces.append(piece)
        outline.append(mark * len(piece) if mark else piece)
        at = end
    return _word(text[start:at], "".join(pieces), "".join(outline), splits), at


def _decode_ansi(body: str) -> tuple[str, str]:
    try:
        return re.sub(r"\\(.)", lambda found: _ANSI_ESCAPES[found[1]], body), _INERT
    except KeyError:
        return body, "$"


def _word(source: str, unquoted: str, outline: str, splits: bool) -> Word:
    if "," not in outline and ".." not in outline:
        outline = outline.replace("{", _INERT)  # as in HEAD@{1}
    if "]" not in outline:
        outline = outline.replace("[", _INERT)
    if not (computed := _COMPUTED.search(outline.replace("{}", "{_") if "," in outline else outline)):
        return Word(unquoted, source, unquoted)
    last = max(map(outline.rfind, "$*?]}"))
    start, end = unquoted[: computed.start()], unquoted[last + 1 :] if last >= 0 else ""
    is_pattern = any(mark in outline for mark in "*?[{")
    return Word(None, source, unquoted, start, end, "anything" if splits else "several" if is_pattern else "one")


def read_here_document(body: str, read_substitution: ReadSubstitution) -> None:
    """Goes through the expansions in a body whose delimiter is not quoted."""
    at = 0
    while at < len(body):
        if not (found := _QUOTED.match(body, at)):
            raise unreadable(body, at)
        at = read_substitution(body, at)[0] if found.lastgroup == "substitution" else found.end()


def is_number(word: Word) -> bool:
    return bool(
        re.fullmatch(r"-?[0-9]+|\$[?#$]|\$\{#\w+(\[@\])?\}" if word.value is None else r"-?[0-9]+", word.unquoted)
    )


def unreadable(text: str, at: int) -> Unknowable:
    place = shorten(text[at : at + 40].strip().partition("\n")[0], 30)
    if text.startswith(("$((", "((", "$["), at):
        return Unknowable(f"arithmetic on variables, as in `{place}`, can run commands; write the number out")
    where = f"at `{place}`" if place else "at the end of a line"
    return Unknowable(f"the command cannot be read with certainty {where}; write it more plainly, or quote that part")
