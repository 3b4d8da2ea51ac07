"""Marks: names that a call leaves on its run, for later calls to be judged by."""

import re

from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.calls import Call

_MOST_MARKS = 32


def parse_marks(key: str, raw: object) -> frozenset[str]:
    """Without regard to case. Only `marks` may be empty, which drops those of the wildcards above."""
    if not isinstance(raw, list) or not all(isinstance(it, str) and re.fullmatch(r"[\w.-]{1,64}", it) for it in raw):
        raise InputError(f'`{key}` must be a list of one-word names, as in ["untrusted"]')
    names = [it.lower() for it in raw]
    if len(names) > _MOST_MARKS:
        raise InputError(f"`{key}` has over {_MOST_MARKS} names; use fewer")
    if not names and key != "marks":
        raise InputError(f"`{key}` with no name could mean always, or never; name a mark, or remove it")
    return frozenset(names)


def after_marks(names: frozenset[str], call: Call) -> str:
    """Says which calls made a rule apply."""
    return "after " + " and ".join(
        f"{(call.marks or {}).get(name) or 'a call'} marked this run `{name}`" for name in sorted(names)
    )
