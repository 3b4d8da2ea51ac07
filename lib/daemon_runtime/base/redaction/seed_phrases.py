"""Finds twelve or more words in a row from BIP-39's English list, also with commas or numbers between them."""

from collections.abc import Iterator
from functools import cache

from daemon_runtime.base.redaction.names import pattern
from daemon_runtime.base.redaction.values import Span

_WORDS = 12
SHORTEST = _WORDS * 4 - 1
# No phrase has this after a space: a word that is too short or too long, or a common one that is not on the list.
_BREAK = rb" (?:[a-z][a-z]?+ |the |and |for |with |[^a-z\d ,\n]|[a-z]{9})"
# Prose has a break every few words, so leaping to the last one in reach spares reading most of it.
_TOO_SHORT = rb"(?s)(?:.{0,%d}%b)*+" % (SHORTEST - 1, _BREAK)
_ROW = rb"\b[a-z]{3,8}+(?:[ ,\n]{1,3}+(?:\d\d?[.)] ?)?[a-z]{3,8}+\b){%d,}+" % (_WORDS - 1)
_GAPS = bytes.maketrans(b",\n", b"  ")


@cache
def _word_list() -> frozenset[bytes]:
    from mnemonic import Mnemonic  # few texts need it

    return frozenset(word.encode() for word in Mnemonic("english").wordlist)


def find(text: bytes) -> list[Span]:
    spans: list[Span] = []
    if len(text) < 4 * SHORTEST and not _has_gaps(text):
        return spans
    at = 0
    while (leaps := pattern(_TOO_SHORT).match(text, at)) and len(text) - (start := leaps.end()) >= SHORTEST:
        following = pattern(_BREAK).search(text, start)
        at = following.start() if following else len(text)
        if _has_gaps(text[start:at]):
            spans += between(text, start, at)
    return spans


def _has_gaps(text: bytes) -> bool:
    return text.translate(_GAPS).count(b" ") >= _WORDS - 1


def between(text: bytes, start: int, end: int) -> Iterator[Span]:
    for row in pattern(_ROW).finditer(text, start, end):
        run: list[Span] = []
        for word in [*pattern(rb"[a-z]+").finditer(text, *row.span()), None]:
            if word and word[0] in _word_list():
                run.append(word.span())
                continue
            if len(run) >= _WORDS and len({text[first:last] for first, last in run}) > _WORDS // 2:
                yield run[0][0], run[-1][1]
            run = []
