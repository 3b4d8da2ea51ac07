"""ACL rows: (operator, agent, tool glob, effect). A row that denies is read generously, and any other strictly."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, Literal

from msgspec import Struct

from daemon_runtime.policy.builtins import COMMAND_TOOLS, MCP_PREFIX, claude_spelling, current_name
from daemon_runtime.policy.calls import BUILTIN, KINDS, Call, Kind, spellings_of, split_label

Effect = Literal["deny", "pre_approve", "allow"]
EFFECTS: tuple[Effect, ...] = ("deny", "pre_approve", "allow")  # strongest first


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def escape_glob(text: str) -> str:
    """A glob that matches `text` alone."""
    return "".join(f"[{character}]" if character in "*?[," else character for character in text)


def matches(text: str, pattern: str) -> bool:
    if text == pattern or not is_glob(pattern):
        return text == pattern
    # Testing the literal start first spares compiling a pattern for most rows.
    start = pattern.split("*", 1)[0].split("?", 1)[0].split("[", 1)[0]
    return text.startswith(start) and fnmatchcase(text, re.sub(r"(?<!\[)\[([a-z]{3,})\]", _word_or_set, pattern))


def _word_or_set(brackets: re.Match[str]) -> str:
    """`dependabot[bot]` means itself, and `node-[abc]` one of three."""
    return brackets[0] if brackets[1] in "abcdefghijklmnopqrstuvwxyz" else escape_glob(brackets[0])


def listed(text: str) -> list[str]:
    """The patterns in a part of a row, which may be a list with commas."""
    if "," not in text:
        return [text]
    return [part.strip() for part in re.findall(r"(?:\[[^\]]*\]|\([^)]*\)|[^,])+", text) if part.strip()]


def names_match(name: str, patterns: str, *, generous: bool) -> bool:
    if generous:
        name, patterns = name.casefold(), patterns.casefold()
    return name == patterns or any(matches(name, pattern) for pattern in listed(patterns))


class ToolPattern(Struct, frozen=True):
    """One of a row's tools, however it was written."""

    kinds: tuple[Kind, ...]
    server: str
    name: str
    problem: str = ""
    """It says more than a row can. A deny then covers the whole tool, and any other effect nothing."""

    @classmethod
    def parse(cls, text: str) -> "ToolPattern":
        if rule := re.fullmatch(r"(?:builtin:)?(\w+)\(.*\)", text, re.DOTALL):
            remedy = f"put it in a grant's `capabilities` or `deny`, or write `builtin:{rule[1]}` for the whole tool"
            return cls(("builtin",), BUILTIN, rule[1], f"a row cannot look at a call's arguments; {remedy}")
        if ":" not in text and text.startswith(MCP_PREFIX):
            server, _, name = text.removeprefix(MCP_PREFIX).partition("__")
            return cls(("tool",), server, name or "*")
        if ":" not in text:
            return cls(("tool", "builtin"), "*", text)
        head, rest = split_label(text)
        kind = next((kind for kind in KINDS if kind == head and kind != BUILTIN and (":" in rest or rest == "*")), None)
        server, name = (head, rest) if kind is None else ("*", "*") if rest == "*" else split_label(rest)
        problem = "" if server and name else f"`{text}` lacks a server or a tool; write SERVER:TOOL, with * for any"
        return cls((kind,) if kind else ("tool", "builtin"), server or "*", name or "*", problem)

    def covers(self, call: Call, *, generous: bool) -> bool:
        if not generous:
            names = {current_name(self.name)} if call.kind == "builtin" else {self.name}
            is_named = matches(call.server, self.server) and any(matches(call.name, name) for name in names)
            return call.kind in self.kinds and is_named and not self.problem
        server = self.server.casefold()
        if not any(matches(it.casefold(), server) for it in (call.server, claude_spelling(call.server))):
            return False
        # To deny all of a server's tools is to close the server.
        if call.kind not in self.kinds:
            return call.kind in ("resource", "prompt") and "tool" in self.kinds and self.name == "*"
        name = (current_name(self.name) if call.kind == "builtin" else self.name).casefold()
        shells = ["bash"] if call.kind == "builtin" and call.name in COMMAND_TOOLS else []
        return any(matches(it, name) for it in (*spellings_of(call), *shells))


class AclRow(Struct, frozen=True):
    entity_id: str
    operator: str
    agent: str
    tool: str
    effect: Effect
    freeze: str = ""
    """The reason, on the row of a freeze. As a row it binds hosts that know nothing of freezes."""

    @classmethod
    def from_fields(cls, entity_id: str, fields: Mapping[str, Any]) -> "AclRow":
        """A broken row denies, and a missing part of it matches everything."""
        parts = [fields.get(key) for key in ("operator", "agent", "tool")]
        operator, agent, tool = (part.strip() if isinstance(part, str) and part.strip() else None for part in parts)
        written = str(fields.get("effect")).strip().lower().replace("-", "_")
        effect = next((effect for effect in EFFECTS if effect == written and operator and agent and tool), EFFECTS[0])
        return cls(
            entity_id,
            operator or "*",
            agent or "*",
            tool or "*",
            effect,
            str(fields.get("freeze") or "") if effect == "deny" else "",
        )

    @property
    def patterns(self) -> list[ToolPattern]:
        return [ToolPattern.parse(text) for text in listed(self.tool)]

    @property
    def problem(self) -> str:
        return next(filter(None, (pattern.problem for pattern in self.patterns)), "")

    def covers(self, operator: str, agent: str) -> bool:
        denies = self.effect == "deny"
        return names_match(operator, self.operator, generous=denies) and names_match(agent, self.agent, generous=denies)

    def covers_call(self, call: Call) -> bool:
        # A tool's own name may look like any of the other forms.
        if call.kind == "tool" and self.tool == call.label:
            return True
        return any(pattern.covers(call, generous=self.effect == "deny") for pattern in self.patterns)


class AclIndex:
    """Finds the rows for a call without trying those that name another server or tool."""

    def __init__(self, rows: Iterable[AclRow]) -> None:
        self._rows: dict[object, list[tuple[int, int, AclRow]]] = {}
        for at, row in enumerate(rows):
            for key in _keys_of(row.tool):
                self._rows.setdefault(key, []).append((EFFECTS.index(row.effect), at, row))

    def strongest(self, call: Call) -> AclRow | None:
        if not self._rows:
            return None
        servers = {"*", call.server.casefold(), claude_spelling(call.server).casefold()}
        keys = [call.label, *product(servers, {"*", *spellings_of(call)})]
        near = sorted(it for key in keys for it in self._rows.get(key, ()))
        return next((row for _, _, row in near if row.covers_call(call)), None)


def _keys_of(tool: str) -> set[object]:
    """The row's text, and each server and name in it. `*` stands for one that may match more than itself."""
    keys: set[object] = {tool}
    for it in map(ToolPattern.parse, listed(tool)):
        is_wide = is_glob(it.name) or current_name(it.name) != it.name or it.name.casefold() == "bash"
        keys.add(("*" if is_glob(it.server) else it.server.casefold(), "*" if is_wide else it.name.casefold()))
    return keys
