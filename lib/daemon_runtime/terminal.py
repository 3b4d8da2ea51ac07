"""Keeps text from agents and servers as text when a person reads it."""


def printable(text: str) -> str:
    """Escapes all that is not visible: escape sequences, line breaks, direction overrides, zero-width characters."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
