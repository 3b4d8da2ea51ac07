"""Reads the JSON and YAML files that people write, and remembers on which line each part stood."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.text_files import MOST_BYTES, read_text

_MOST_DEPTH = 64
# Aliases let a few lines stand for any amount of data. Written out, a document may be this many times its file.
_MOST_GROWTH = 50
_PUNCTUATION = 4

_SLIPS = {
    r"(?m)^ *\t": "indent with spaces, not tabs",
    r"(?m)^```": "remove the Markdown fence",
    r"(?m)^\s*//": "start a comment with #, not //",
    "\u00a0": "replace the no-break spaces there, or on the line before, with plain ones",
}

NUMBER = r"-?(0|[1-9]\d*(_\d{3})*)(\.\d+)?([eE][-+]?\d+)?"

Place = Sequence[str | int]


class Document:
    """JSON, or YAML with JSON's scalars: `no`, `010` and `12:30` stay text, where YAML 1.1 would change them."""

    def __init__(self, text: str, name: str, first_line: int = 1) -> None:
        self.name, self._first_line = name, first_line
        self._allowance = min(_MOST_GROWTH * (len(text) + 100), _PUNCTUATION * len(text) + MOST_BYTES)
        # The parser copies such a prefix into each node that uses it, before anything here could count it.
        if "%TAG" in text and (directive := re.search(r"(?<![^\n\r\x85\u2028\u2029\ufeff])%TAG[ \t]", text)):
            line = text.count("\n", 0, directive.start()) + first_line
            raise InputError(f"{name}:{line}: %TAG lets tags expand too far, and they mean nothing here; remove it")
        if text.lstrip().startswith(("{", "[")):
            # JSON allows tabs between tokens and astral characters as two escapes; YAML reads neither.
            text = re.sub(r"\\\\|\\u[dD][89abAB]..\\u[dD]...", _join_surrogates, text.replace("\t", " "))
        try:
            self._nodes: list[yaml.Node] = [node for node in yaml.compose_all(text, yaml.CBaseLoader) if node.value]
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or getattr(error, "reason", "unreadable")
            # The line is not quoted: the file may hold a key.
            near = "\n".join(text.split("\n")[max(mark.line - 1, 0) : mark.line + 1]) if mark else ""
            remedy = next(
                (it for slip, it in _SLIPS.items() if re.search(slip, near)), "correct the JSON or YAML there"
            )
            raise InputError(f"{self._at(mark)}: {problem}; {remedy}") from None
        self.values = [self._value(node, 0) for node in self._nodes]
        """One for each YAML document that is not empty."""

    @classmethod
    def read(cls, path: str | Path) -> "Document":
        return cls(read_text(path), "standard input" if str(path) == "-" else str(path))

    def _at(self, mark: Any) -> str:
        return f"{self.name}:{mark.line + self._first_line}" if mark else self.name

    def where(self, place: Place) -> str:
        """`file:line` of the deepest part of `place` that exists. Its first step is an index into `values`."""
        node = self._nodes[int(place[0])]
        mark = node.start_mark
        for step in place[1:]:
            if isinstance(node, yaml.MappingNode):
                pair = next((pair for pair in node.value if pair[0].value == step), None)
            else:
                pair = (
                    (node.value[step],) * 2 if isinstance(node, yaml.SequenceNode) and isinstance(step, int) else None
                )
            if pair is None:
                break
            mark, node = pair[0].start_mark, pair[1]
        return self._at(mark)

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._allowance -= _PUNCTUATION + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self._allowance < 0 or depth > _MOST_DEPTH:
            raise InputError(
                f"{self._at(node.start_mark)}: nesting or aliases expand too far; write it out, or split it"
            )

    def _value(self, node: yaml.Node, depth: int) -> Any:
        self._count(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else self._plain(node)
        inherited: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key.value, str) or key.value in fields:
                problem = f"`{key.value}` is given twice" if isinstance(key.value, str) else "a key is not text"
                raise InputError(f"{self._at(key.start_mark)}: {problem}; keep one plain key")
            self._count(key, depth)
            value = self._value(item, depth + 1)
            if key.value == "<<" and isinstance(value, dict):
                inherited.update(value)
            else:
                fields[key.value] = value
        return inherited | fields

    def _plain(self, node: yaml.ScalarNode) -> Any:
        text = node.value
        if text.lower() in ("", "~", "null", "true", "false"):
            return {"true": True, "false": False}.get(text.lower())
        if not re.fullmatch(NUMBER, text, re.ASCII):
            return text
        try:
            return msgspec.json.decode(text.replace("_", ""))
        except msgspec.DecodeError:
            raise InputError(f"{self._at(node.start_mark)}: the number is too large; quote it if it is text") from None


def _join_surrogates(match: re.Match[str]) -> str:
    try:
        return match[0] if len(match[0]) == 2 else str(msgspec.json.decode(f'"{match[0]}"'))
    except msgspec.DecodeError:
        return match[0]
