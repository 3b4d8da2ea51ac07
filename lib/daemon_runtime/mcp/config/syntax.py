"""The two languages that configs are written in: JSON with comments, and TOML. Both can be edited in place."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from daemon_runtime.base.errors import InputError

KeyPath = tuple[str, ...]
# The new value of each entry, or None to remove it.
Edits = Mapping[KeyPath, Mapping[str, Any] | None]

# Strings come first, so that what looks like a comment in one is left alone.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENTS = re.compile(rf"{_STRING}|(//[^\n]*|/\*(?s:.*?)(?:\*/|\Z))")
_TRAILING_COMMAS = re.compile(rf"{_STRING}|(,)(?=\s*+[}}\]])")
_PUNCTUATION = re.compile(r"[\s:]*")
_TOML_LINE = re.compile(r"""(?m)^[ \t]*+(\[[A-Za-z_][\w.\- "']*+\][ \t]*+(#.*)?$|[\w.-]++[ \t]*+=)""")
_FENCE = "(?m)^[ \t]*+(```|~~~)"

_PASTED = {
    "[\u201c\u201d]": "replace the curly quotes with straight ones",
    "[\u00a0\u200b]": "replace the no-break or invisible spaces with plain ones",
}
_SLIPS = _PASTED | {
    "^#": "start a comment with //, not #",
    "^'": "put text in double quotes",
    r"^\\": r"write each backslash as \\",
    r"^(\.\.\.|…)": "remove the dots that stand for other entries",
}


def is_comment(key: str) -> bool:
    return key.startswith(("_", "//", "$comment", "$schema"))


def parse(text: str, name: str) -> "JsonText | TomlText":
    if not text.strip():
        raise InputError(f"{name} is empty; add a server to it, or give another file")
    is_json = text.lstrip().startswith(("{", "//", "/*"))
    try:
        if name.lower().endswith(".toml") and not is_json:
            return TomlText(text, name)
        if not is_json and re.search(_FENCE, text):
            raise _fenced(name)
        if not is_json and re.match(r'\s*"[^"\n]*"\s*:', text):
            raise InputError(f"{name} is a fragment of JSON; put {{ and }} around it")
        if not is_json and _TOML_LINE.search(text):
            return TomlText(text, name)
        if not is_json and re.search(r"(?m)^[\w-]++:(\s|$)", text):
            raise InputError(f"{name} looks like YAML, which is not read as an MCP config; write it as JSON or TOML")
        return JsonText(text, name)
    except (RecursionError, ValueError):
        raise InputError(f"{name} nests too deeply or holds too long a number; simplify it") from None


def _fenced(name: str) -> InputError:
    return InputError(f"{name} holds a Markdown fence; keep only what is between its ``` lines")


class TomlText:
    def __init__(self, text: str, name: str) -> None:
        self._text = text
        import tomllib  # slow to load, and most configs are JSON

        try:
            self.document: Any = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            if re.search(_FENCE, text):
                raise _fenced(name) from None
            remedy = next((it for slip, it in _PASTED.items() if re.search(slip, text)), "correct it there")
            raise InputError(f"{name} is not valid TOML: {error}; {remedy}") from None

    def edited(self, edits: Edits) -> str:
        import tomlkit  # slow, but it keeps comments and order

        document = tomlkit.parse(self._text)

        def at(path: KeyPath) -> Any:
            """Looked up for each change, since a view of a table that is written in several parts goes stale."""
            return reduce(getitem, path, document)

        for path, entry in edits.items():
            if entry is None:
                del at(path[:-1])[path[-1]]
                continue
            old = at(path).unwrap()
            for key, value in entry.items():
                if old.get(key) != value:
                    if isinstance(value, dict) and key in old:
                        at(path)[key].update({name: it for name, it in value.items() if old[key].get(name) != it})
                        for name in old[key].keys() - value.keys():
                            del at(path)[key][name]
                    else:
                        at(path)[key] = tomlkit.inline_table() if isinstance(value, dict) else value
                        if isinstance(value, dict):
                            at(path)[key].update(value)
            for key in old.keys() - entry.keys():
                del at(path)[key]
        return tomlkit.dumps(document)


class _Member(NamedTuple):
    key: str
    start: int
    value_start: int
    end: int
    comma: int | None


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """With spaces in place of the pattern's group, so that every position stays what it was."""
    return pattern.sub(lambda match: re.sub(".", " ", match[0]) if match[1] else match[0], text)


class JsonText:
    def __init__(self, text: str, name: str) -> None:
        self._text, self._name = text, name
        self._uncommented = _blanked(_COMMENTS, text)
        self._plain = _blanked(_TRAILING_COMMAS, self._uncommented)
        if not self._plain.strip():
            raise InputError(f"{name} holds only comments; add a server to it, or give another file")
        try:
            self.document: Any = json.loads(self._plain, object_pairs_hook=self._without_repeats)
        except json.JSONDecodeError as error:
            rest = text[error.pos : error.pos + 4]
            if rest.startswith("```"):
                raise _fenced(name) from None
            usual = "correct it there" if self._plain[error.pos :].strip() else "the file ends too soon, so complete it"
            remedy = next((it for slip, it in _SLIPS.items() if re.search(slip, rest)), usual)
            # The line is not quoted: it may hold a key.
            raise InputError(f"{name}:{error.lineno}: not valid JSON ({error.msg.lower()}); {remedy}") from None

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields and (isinstance(value, dict) or isinstance(fields[key], dict) or not is_comment(key)):
                raise InputError(f"{self._name}: `{key}` is given twice; keep one")
            fields[key] = value
        return fields

    def _skip(self, position: int) -> int:
        match = _PUNCTUATION.match(self._uncommented, position)
        assert match is not None
        return match.end()

    def _members(self, brace: int) -> Iterator[_Member]:
        decode, start = json.JSONDecoder().raw_decode, self._skip(brace + 1)
        while self._plain[start] == '"':
            key, after_key = decode(self._plain, start)
            _, end = decode(self._plain, value_start := self._skip(after_key))
            comma = after if self._uncommented[after := self._skip(end)] == "," else None
            yield _Member(key, start, value_start, end, comma)
            start = after if comma is None else self._skip(comma + 1)

    def edited(self, edits: Edits) -> str:
        parents = {path[:length] for path in edits for length in range(len(path))}
        pieces, position = [], 0
        for start, end, text in sorted(self._splices(self._skip(0), (), edits, parents)):
            pieces += [self._text[position:start], text]
            position = end
        return "".join([*pieces, self._text[position:]])

    def _splices(self, brace: int, at: KeyPath, edits: Edits, parents: set[KeyPath]) -> Iterator[tuple[int, int, str]]:
        last_kept, removed_last = None, False
        for member in self._members(brace):
            path = (*at, member.key)
            if removed_last := path in edits and edits[path] is None:
                yield member.start, member.end, ""
                if member.comma is not None:
                    yield member.comma, member.comma + 1, ""
                continue
            last_kept = member
            if path in edits:
                yield member.value_start, member.end, self._written(edits[path], member)
            elif path in parents:
                yield from self._splices(member.value_start, path, edits, parents)
        if removed_last and last_kept and last_kept.comma is not None:
            yield last_kept.comma, last_kept.comma + 1, ""

    def _written(self, entry: object, member: _Member) -> str:
        """Indented as its neighbours are, under the comments that the old entry held."""
        before = self._text[max(member.start - 200, 0) : member.start].rpartition("\n")[2]
        margin = before[: len(before) - len(before.lstrip())]
        step = "\t" if "\t" in margin else "  "
        comments = [step + it[1] for it in _COMMENTS.finditer(self._text, member.value_start, member.end) if it[1]]
        opening, *lines = json.dumps(entry, indent=step).split("\n")
        return f"\n{margin}".join([opening, *comments, *lines])
