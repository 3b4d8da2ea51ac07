"""Masks a call's arguments: by the names that hold them, and for a record by their text too."""

from collections.abc import Collection
from functools import lru_cache
from math import inf
from typing import Any

from daemon_runtime.base.redaction.fields import is_secret_value, kind_in, needs_neighbours, second_kind, secret_columns
from daemon_runtime.base.redaction.names import FACT, SENSITIVE, is_sensitive, kind_of, pattern
from daemon_runtime.base.redaction.text import CUT, MASK, SHORTEST_SHAPE, find_secrets, masked_part, with_masks

_PROGRAM_KEYS = ("command", "cmd", "program", "executable")
_ARGUMENT_KEYS = ("args", "arguments", "argv", *_PROGRAM_KEYS)
# No summary has room for more.
_MOST_ITEMS = 100
_MOST_DEPTH = 32
_LEAST_CARD = 10**13
_SHORTEST_READ = 64
_LONGEST_READ = 1536


def mask_keys(value: Any, kind: str = "") -> Any:
    """A whole copy with only the values of sensitive keys masked, for a person who must judge the call."""
    if isinstance(value, dict):
        return {key: mask_keys(item, kind_in(value, key, kind)) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_keys(item, kind) for item in value]
    return MASK if kind in SENSITIVE and is_secret_value(kind, value) else value


def unused_key(fields: Collection[str], key: str) -> str:
    """Keys that were masked or cut may have become equal, and one must not replace another."""
    while key in fields:
        key += CUT
    return key


@lru_cache(maxsize=2048)
def _plain_kind(key: str) -> str | None:
    """The kind of a key that needs no mask, and whose kind no other key can change."""
    return None if needs_neighbours(key) or find_secrets(key) else kind_of(key)


class Masker:
    """Copies as much of the arguments as a summary could show, with no secret in it."""

    masked = unread = False

    def __init__(self, first: Collection[str] = ()) -> None:
        self.first = first

    def copy(self, value: Any, share: float, kind: str = "", depth: int = 0) -> Any:
        """Reads about `share` characters. Each item gets an equal part, so that none can use up another's."""
        if isinstance(value, (dict, list)):
            if value and (share < 4 or depth == _MOST_DEPTH):
                self.masked |= kind in SENSITIVE
                self.unread = True
                return CUT
            if isinstance(value, dict):
                return self._fields(value, share, kind, depth + 1)
            return self._items(value, share, kind, depth + 1)
        if not (kind and kind != FACT and is_secret_value(kind, value)):
            if isinstance(value, str):
                return self.text(value, share, kind == FACT)
            if not (type(value) is int and _LEAST_CARD < value < 10**16 and find_secrets(str(value), kind == FACT)):
                return value
        self.masked = True
        return MASK

    def _fields(self, holder: dict[str, Any], share: float, outer: str, depth: int) -> dict[str, Any]:
        keys: Collection[str] = holder
        if is_cut := len(holder) > _MOST_ITEMS and share != inf:
            keys = sorted(holder, key=lambda key: (key not in self.first, _length(holder[key])))[:_MOST_ITEMS]
        fields: dict[str, Any] = {}
        for key in keys:
            name, value, part = key, holder[key], share
            if outer or len(key) > _SHORTEST_READ or (kind := _plain_kind(key)) is None:
                name, kind = self.text(key, share / len(keys)), kind_in(holder, key, outer)
            if share != inf:
                part /= min(len(self.first), len(keys)) if key in self.first else len(keys)
            if type(value) is list and key in _ARGUMENT_KEYS and depth < _MOST_DEPTH:
                program = next((it for it in map(holder.get, _PROGRAM_KEYS) if type(it) is str), "")
                value = self._items(value, part, kind, depth + 1, program[:256])
            elif kind and kind != FACT:
                value = self.copy(value, part, kind, depth)
            elif type(value) is str:  # Most values are text or small numbers, and are spared a call.
                if len(value) >= SHORTEST_SHAPE or not value.isalnum():
                    value = self.text(value, part, kind == FACT)
            elif type(value) is not int or value > _LEAST_CARD:
                value = self.copy(value, part, kind, depth)
            fields[unused_key(fields, name) if name in fields else name] = value
        if is_cut:
            self.unread = True
            fields[unused_key(fields, CUT)] = CUT
        return fields

    def _items(self, holder: list[Any], share: float, kind: str, depth: int, program: str | None = None) -> list[Any]:
        shown = holder if share == inf else holder[:_MOST_ITEMS]
        hidden, share = _secret_words(shown, program), share / (len(shown) or 1)
        self.masked |= bool(hidden)
        self.unread |= len(shown) < len(holder)
        if len(shown) > 1 and type(shown[0]) is list and (columns := secret_columns(shown[0])):
            shown = [shown[0], *(self._row(row, columns) for row in shown[1:])]
        second = second_kind(shown[0], kind) if len(shown) == 2 else ""
        kinds = ["", second] if second else [kind] * len(shown)
        items = [self.copy(hidden.get(index, item), share, kinds[index], depth) for index, item in enumerate(shown)]
        return items if len(holder) <= _MOST_ITEMS else [*items[:_MOST_ITEMS], CUT]

    def _row(self, row: Any, columns: dict[int, str]) -> Any:
        if type(row) is not list:
            return row
        secrets = {index for index, kind in columns.items() if index < len(row) and is_secret_value(kind, row[index])}
        self.masked |= bool(secrets)
        return [MASK if index in secrets else cell for index, cell in enumerate(row)] if secrets else row

    def text(self, text: str, share: float, is_fact: bool = False) -> str:
        """The whole text, or else its start and its end."""
        if share != inf and len(text) > (most := int(min(max(share, _SHORTEST_READ), _LONGEST_READ))):
            text = without_padding(text, text[:most] + text[-most:])
            if (length := len(text)) > most:
                shown = [masked_part(text, *part, is_fact) for part in ((0, most // 3), (length - most // 6, length))]
                self.masked |= any(masked for _, masked in shown)
                self.unread = True
                return CUT.join(part for part, _ in shown)
        if spans := find_secrets(text, is_fact):
            self.masked = True
            return with_masks(text, spans)
        return text


def without_padding(text: str, shown: str) -> str:
    """With each long run of white space cut short, if the part that would be shown has one."""
    is_padded = " " * 32 in shown.replace("\t", " ").replace("\n", " ").replace("\r", " ")
    return pattern(r"\s{32,}+").sub(f" {CUT}", text) if is_padded else text


def _length(value: object) -> int:
    return len(value) if isinstance(value, str | list | dict) else 0


def _secret_words(words: list[Any], program: str | None) -> dict[int, str]:
    """By index, the masked words of a command line that is given as a list: ["curl", "-u", "name:password"]."""
    if program is None and not any(type(word) is str and word.startswith("-") for word in words):
        return {}
    # A word with spaces must stay one. It is searched by itself later.
    plain = [word[:256].replace(" ", "_") if type(word) is str else "_" for word in words]
    head = f"{program} " if program else ""
    spans, start, hidden = find_secrets(head + " ".join(plain), True), len(head), {}
    starts = {last: first for first, last in reversed(spans)}
    for index, word in enumerate(plain):
        end = start + len(word)
        first = starts.get(end, -1)
        is_named = first == start and index and (plain[index - 1] in ("-p", "-P") or is_sensitive(plain[index - 1]))
        if is_named or (first >= start and " " not in str(words[index])[:256]):
            hidden[index] = str(words[index])[: first - start] + MASK
        start = end + 1
    return hidden
