"""Where a path leads, for `paths_` constraints."""

import os
import unicodedata
from collections.abc import Mapping

# Of ASCII, only these have a second encoding: the Kelvin sign, and two of Greek punctuation.
_ENCODED_TWICE = frozenset("K;`")


def resolve_path(path: str) -> str:
    """The path after `..` and symlinks, or "" where servers would differ on it."""
    resolved = folder = os.path.realpath(path)
    missing = ""
    while not os.path.lexists(folder):
        folder, missing = os.path.split(folder)
    if missing and os.path.islink(folder):  # Only a circle of links is left unresolved.
        return ""
    if not (missing.isascii() and _ENCODED_TWICE.isdisjoint(missing)):
        # For a name that does not exist, server-filesystem takes one that differs only in Unicode normal form.
        wanted = unicodedata.normalize("NFC", missing)
        try:
            if any(unicodedata.normalize("NFC", name) == wanted for name in os.listdir(folder)):
                return ""
        except (NotADirectoryError, PermissionError):
            pass
    return resolved


def user_home(environ: Mapping[str, str]) -> str:
    return environ.get("HOME") or os.path.expanduser("~")
