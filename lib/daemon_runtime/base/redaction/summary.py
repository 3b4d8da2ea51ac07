"""Fits masked arguments into a record. They share its room, so that none can push out another."""

from collections.abc import Collection, Sequence
from math import inf
from typing import Any

from msgspec import Struct

from daemon_runtime.base.exact_json import canonical, encode
from daemon_runtime.base.redaction.arguments import Masker, unused_key, without_padding
from daemon_runtime.base.redaction.text import CUT, MASK

SUMMARY_BYTES = 512
# Arguments up to the first size are read whole. Of larger ones, about the second is read.
WHOLE_BYTES, _READ_BYTES = 64 * 1024, 4096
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
    masker = Masker({part for name in first for part in (name, *name.split("."))} if first else ())
    masked = masker.copy(arguments, inf if len(encoded) <= WHOLE_BYTES else _READ_BYTES)
    if len(encoded) > SUMMARY_BYTES or masker.masked or masker.unread:
        encoded = canonical(fit(masked, SUMMARY_BYTES, masker.first))
    return Redacted(encoded.decode(), masker.masked, masker.unread)


def _size(value: Any) -> int:
    return len(encode(value))


def fit(value: Any, room: int, first: Collection[str]) -> Any:
    """The value, shortened to `room` bytes of JSON."""
    if isinstance(value, str):
        return _fit_text(value, room)
    if isinstance(value, dict) and (fields := _with_one_text_cut(value, room)):
        return fields
    if _size(value) <= room:
        return value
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


def _with_one_text_cut(fields: dict[str, Any], room: int) -> dict[str, Any] | None:
    """The usual long call has one long text, which gets all that the few short values leave."""
    for key, value in fields.items():
        if type(value) is str and len(value) > room:
            others = _size(rest := fields | {key: ""}) - 2
            return rest | {key: _fit_text(value, room - others)} if others <= room // 3 else None
    return None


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


def _fit_text(text: str, room: int) -> str:
    if len(text) <= room and _size(text) <= room:
        return text
    part = _ends(text, room)
    if (unpadded := without_padding(text, part)) is text:
        return part
    return unpadded if _size(unpadded) <= room else _ends(unpadded, room)


def _ends(text: str, room: int) -> str:
    """Its start and its end, since padding comes before what it hides."""
    kept = max(min(len(text) - 1, room - 5), 0)
    has_masks = "[" in text
    while True:
        start, end = kept - kept // 3, len(text) - kept // 3
        # Half a mask would pass for what the agent sent.
        if has_masks and (mask := text.find(MASK, max(start - len(MASK) + 1, 0), start + len(MASK) - 1)) >= 0:
            start = mask
        if has_masks and (mask := text.find(MASK, max(end - len(MASK) + 1, 0), end + len(MASK) - 1)) >= 0:
            end = mask + len(MASK)
        if (size := _size(part := text[:start] + CUT + text[end:])) <= room or not kept:
            return part
        kept = max(min(kept - 1, kept * (room - 5) // size), 0)
