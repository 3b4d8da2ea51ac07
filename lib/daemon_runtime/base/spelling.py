"""Tells a slip of the keyboard from a word that we do not know."""

import re
from collections.abc import Iterable
from itertools import islice
from unicodedata import normalize

from daemon_runtime.base.terminal import printable


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\s-]+", "_", name.strip()).lower()


def visible_form(name: str) -> str:
    """What is left of a name without case, spaces and what cannot be seen."""
    if name.isascii() and name.isprintable():
        return name.lower().replace(" ", "")
    return "".join(it for it in normalize("NFKC", name).casefold() if it != " " and printable(it) == it)


def loose(name: str) -> str:
    """Nor with separators: `get_user` and `getUser` are one."""
    return visible_form(name).replace("_", "").replace("-", "").replace(".", "")


def _edits(left: str, right: str) -> int:
    """Letters added, dropped, changed or swapped."""
    before, above = [0], list(range(len(right) + 1))
    for i, letter in enumerate(left, 1):
        row = [i]
        for j, other in enumerate(right, 1):
            cost = min(above[j] + 1, row[-1] + 1, above[j - 1] + (letter != other))
            if i > 1 and j > 1 and letter == right[j - 2] and left[i - 2] == other:
                cost = min(cost, before[j - 2] + 1)
            row.append(cost)
        before, above = above, row
    return above[-1]


def near_miss(name: str, known: Iterable[str]) -> str | None:
    """The word of `known` that `name` was probably meant to be."""
    plain = snake_case(name[:80])
    scored = [
        (edits, word)
        for word in known
        if abs(len(word) - len(plain)) <= 2 and (edits := _edits(plain, word)) <= (1 if len(word) < 7 else 2)
    ]
    return min(scored)[1] if scored else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """A clause that offers the nearest of `known`, or nothing if none is near."""
    from difflib import get_close_matches  # only errors need it

    by_folded = {word.casefold(): word for word in known}
    begun = (word for word in sorted(by_folded) if len(name) > 2 and word.startswith(name.casefold()))
    nearest = get_close_matches(name.casefold(), by_folded, n=1) or list(islice(begun, 1))
    return f" (did you mean `{by_folded[nearest[0]]}`?)" if nearest else ""
