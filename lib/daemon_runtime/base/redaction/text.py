"""Masks the secrets in a text, and nothing around them."""

from daemon_runtime.base.redaction import shapes
from daemon_runtime.base.redaction.names import has_stem
from daemon_runtime.base.redaction.values import Span

MASK = "[redacted]"
CUT = "…"
# Text is read this far past a cut, since a secret that straddles it may show its name or its shape only there.
CONTEXT = 256
_SHORTEST_SHAPE = 14
_SHORTEST_SEED = 47


def _table(marked: bytes) -> bytes:
    """For `bytes.translate`, which finds a run of such characters far sooner than a pattern does."""
    table = bytearray(b" " * 256)
    for code in marked:
        table[code] = ord("x")
    return bytes(table)


_LOWER = b"abcdefghijklmnopqrstuvwxyz"
_DIGITS = _table(b"0123456789")
_LETTERS = _table(_LOWER)
_LETTERS_AND_DIGITS = bytes.maketrans(_LOWER + _LOWER.upper() + b"0123456789", b"x" * 52 + b"0" * 10)
_ALPHANUMERIC = _table(_LOWER + _LOWER.upper() + b"0123456789")


def is_plain_word(text: str) -> bool:
    return len(text) < _SHORTEST_SHAPE and text.isalnum()


def find_secrets(text: str, is_fact: bool = False) -> list[Span]:
    """Their spans, in order; they may overlap. With `is_fact`, nothing is taken for a secret by its looks alone."""
    if is_plain_word(text):
        return []
    raw = text.encode("ascii", "replace")  # Of the same length in either case, which other alphabets are not.
    text = raw.decode()
    spans: list[Span] = []
    if has_stem(lower := text.lower()):
        from daemon_runtime.base.redaction.labels import labelled

        spans += labelled(text, lower)
    if ('("' in text or "('" in text) and "," in text:
        from daemon_runtime.base.redaction.labels import in_calls

        spans += in_calls(text, lower)
    if " " in text and (" -" in text or " /" in text or "@" in text or "|" in text or _mixes_in_digits(raw)):
        from daemon_runtime.base.redaction.commands import in_commands

        spans += in_commands(text)
    if "@" in text and "://" in text:
        spans += shapes.in_urls(text)
    if len(text) >= _SHORTEST_SHAPE:
        if b"x" * 10 in raw.translate(_ALPHANUMERIC):
            spans += shapes.long_words(text, is_fact)
            if "eyJ" in text or "SG." in text or "ya29." in text:
                spans += shapes.dotted_tokens(text)
            if text.count("$") > 2:
                spans += shapes.password_hashes(text)
        if "PRIVATE KEY" in text:
            spans += shapes.private_keys(text)
        if not is_fact and b"x" * 14 in raw.translate(_DIGITS, b" -"):
            spans += shapes.card_numbers(text)
        if len(text) >= _SHORTEST_SEED and _has_twelve_words(raw):
            spans += shapes.seed_phrases(text)
    return sorted(spans)


def _mixes_in_digits(raw: bytes) -> bool:
    return b"x0" in raw.translate(_LETTERS_AND_DIGITS, b"!#%+^_")


def _has_twelve_words(raw: bytes) -> bool:
    """In a row, and none of them shorter than three letters."""
    parts = raw.translate(_LETTERS).replace(b" xx ", b" x ").split(b" x ")
    return any(part.count(b"xxx ") >= 11 for part in parts if len(part) >= _SHORTEST_SEED)


def masked_part(text: str, start: int, end: int, is_fact: bool = False) -> tuple[str, bool]:
    """`text[start:end]` with its secrets masked, and whether it had any."""
    offset = max(start - CONTEXT, 0)
    kept: list[str] = []
    position = start
    for first, last in find_secrets(text[offset : end + CONTEXT], is_fact):
        first, last = first + offset, last + offset
        if last > position and first < end:
            if first > position or not kept:
                kept += [text[position:first], MASK]
            position = last
    return "".join([*kept, text[position:end]]), bool(kept)


def redact_text(text: str) -> str:
    return masked_part(text, 0, len(text))[0]


def shorten(text: str, limit: int) -> str:
    """`text` masked, and cut to `limit` characters."""
    masked = masked_part(text, 0, limit)[0]
    return masked if max(len(text), len(masked)) <= limit else masked[:limit] + CUT
