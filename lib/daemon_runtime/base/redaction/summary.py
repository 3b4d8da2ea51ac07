"""Fits masked arguments into a record. They share its room, so that none can push out another."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from math import inf
from typing import Any

from msgspec import Struct

from daemon_runtime.base.exact_json import canonical, encode
from daemon_runtime.base.redaction.arguments import VALUE_KEYS, Masker, unused_key
from daemon_runtime.base.redaction.names import FACT, kind_of
from daemon_runtime.base.redaction.text import CUT, MASK, find_secrets, is_plain_word

SUMMARY_BYTES = 512
# Arguments up to this size are read whole. Of larger ones, about this much is read.
_READ_BYTES = 4096
_LONGEST_KEY = 48
_SHORT_VALUE = 24
_SMALLEST_PART = 10
_MARKER_BYTES = len(encode({CUT: CUT})) + len(CUT.encode())


class Redacted(Struct, frozen=True):
    text: str
    masked: bool
    """A secret was found, so a plain digest of the original would let a reader test guesses at it."""
    unread: bool = False
    """Some part was not searched, and may hold one."""


def summarize(arguments: dict[str, Any], encoded: bytes, first: Collection[str] = ()) -> Redacted:
    """JSON of at most SUMMARY_BYTES, with MASK for each secret and CUT wherever something is left out.

    `encoded` is `canonical(arguments)`. `first` are the names, or dotted paths, that the grant checked.
    """
    if len(encoded) <= SUMMARY_BYTES and _is_harmless(arguments):
        return Redacted(encoded.decode(), False)
    masker = Masker({part for name in first for part in (name, *name.split("."))})
    masked = masker.copy(arguments, inf if len(encoded) <= _READ_BYTES else _READ_BYTES)
    return Redacted(canonical(fit(masked, SUMMARY_BYTES, masker.first)).decode(), masker.masked, masker.unread)


def _is_harmless(arguments: dict[str, Any]) -> bool:
    """A quick way to clear the usual call, which copies nothing. False only means that it needs a closer look."""
    for key, value in arguments.items():
        if (kind := _harmless_kind(key)) is None:
            return False
        if type(value) is str:
            if not is_plain_word(value) and find_secrets(value, kind == FACT):
                return False
        elif type(value) is list:
            if not all(
                type(item) is str and is_plain_word(item) and _harmless_kind(item) is not None for item in value
            ):
                return False
        elif value > 10**13 if type(value) is int else isinstance(value, dict | list | str):
            return False
    return True


@lru_cache(maxsize=2048)
def _harmless_kind(key: str) -> str | None:
    """None if the key may make its value a secret, or holds one."""
    kind = kind_of(key)
    may_be_paired = key.lower().endswith(VALUE_KEYS)
    return kind if kind in ("", FACT) and not may_be_paired and not find_secrets(key) else None


def _size(value: Any) -> int:
    return len(encode(value))


def fit(value: Any, room: int, first: Collection[str]) -> Any:
    """The value, shortened to `room` bytes of JSON."""
    if (size := _size(value)) <= room:
        return value
    if isinstance(value, str):
        return _fit_text(value, size, room)
    if not isinstance(value, dict | list) or room < _MARKER_BYTES + 2:
        return CUT
    if isinstance(value, list):
        rooms = _share([(1, _size(item), False) for item in value], room)
        items = [fit(item, part, first) for item, part in zip(value, rooms, strict=False)]
        return items if len(items) == len(value) else [*items, CUT]
    value = _with_short_keys(value)
    sizes = {key: _size(item) for key, item in value.items()}
    keys = sorted(value, key=lambda key: (key not in first, sizes[key] + len(key)))
    rooms = _share([(_size(key) + 2, sizes[key], key in first) for key in keys], room)
    fields = {key: fit(value[key], part, first) for key, part in zip(keys, rooms, strict=False)}
    return fields if len(fields) == len(value) or fields.get(CUT) == CUT else fields | {unused_key(fields, CUT): CUT}


def _with_short_keys(fields: dict[str, Any]) -> dict[str, Any]:
    shortened: dict[str, Any] = {}
    for key, value in fields.items():
        shortened[unused_key(shortened, fit(key, _LONGEST_KEY, ()) if len(key) > _LONGEST_KEY else key)] = value
    return shortened


def _share(items: Sequence[tuple[int, int, bool]], room: int) -> list[int]:
    """The room for each value, of as many as fit in order. An item is (overhead, size, is checked).

    Each gets a least part: a short value whole, and the checked ones two thirds of the room between them. What is left
    goes to all alike, and what a value does not need of that goes to the longer ones.
    """
    checked_part = room * 2 // 3 // (sum(checked for _, _, checked in items) or 1)
    least = [
        size if size <= _SHORT_VALUE else min(size, max(checked_part - overhead if checked else 0, _SMALLEST_PART))
        for overhead, size, checked in items
    ]
    spare = room - 1 - sum(least) - sum(overhead for overhead, _, _ in items)
    if spare < 0:
        spare -= _MARKER_BYTES
    while spare < 0 and least:
        spare += least.pop() + items[len(least)][0]
    wanting = sorted(range(len(least)), key=lambda index: items[index][1] - least[index])
    for served, index in enumerate(wanting):
        more = min(items[index][1] - least[index], spare // (len(wanting) - served))
        least[index] += more
        spare -= more
    return least


def _fit_text(text: str, size: int, room: int) -> str:
    """Its start and its end, since padding comes before what it hides."""
    kept, part = len(text), CUT
    while size > room and kept:
        kept = max(min(kept - 1, kept * (room - 5) // size), 0)
        start, end = kept - kept // 3, len(text) - kept // 3
        # Half a mask would pass for what the agent sent.
        if (mask := text.find(MASK, max(start - len(MASK) + 1, 0), start + len(MASK) - 1)) >= 0:
            start = mask
        if (mask := text.find(MASK, max(end - len(MASK) + 1, 0), end + len(MASK) - 1)) >= 0:
            end = mask + len(MASK)
        size = _size(part := text[:start] + CUT + text[end:])
    return part
