"""Keeps text from agents and servers as text when a person reads it."""

from collections.abc import Callable

# Python calls these printable, yet they show as nothing: fillers, joiners, variation selectors, the blank braille cell.
_BLANK_RANGES = (
    (0x034F, 0x034F), (0x115F, 0x1160), (0x17B4, 0x17B5), (0x180B, 0x180F), (0x2800, 0x2800), (0x3164, 0x3164),
    (0xFE00, 0xFE0F), (0xFFA0, 0xFFA0), (0xE0100, 0xE01EF),
)  # fmt: skip
_BLANKS = frozenset(chr(code) for first, last in _BLANK_RANGES for code in range(first, last + 1))


def _is_visible(text: str) -> bool:
    return text.isprintable() and (text.isascii() or _BLANKS.isdisjoint(text))


def _python_escape(character: str) -> str:
    return ascii(character)[1:-1]


def printable(text: str, escape: Callable[[str], str] = _python_escape) -> str:
    """Escapes all that is not visible: escape sequences, line breaks, direction overrides, zero-width characters."""
    if _is_visible(text):
        return text
    return "".join(character if _is_visible(character) else escape(character) for character in text)
