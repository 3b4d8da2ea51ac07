"""ACL rows: (operator, agent, tool glob, effect)."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal

from msgspec import Struct

Effect = Literal["deny", "pre_approve", "allow"]
EFFECTS: tuple[Effect, ...] = ("deny", "pre_approve", "allow")  # strongest first


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def escape_glob(text: str) -> str:
    """A glob that matches `text` alone."""
    return "".join(f"[{character}]" if character in "*?[" else character for character in text)


def matches(text: str, pattern: str) -> bool:
    # Testing the literal start first spares compiling a pattern for most rows.
    if not is_glob(pattern):
        return text == pattern
    start = pattern.split("*", 1)[0].split("?", 1)[0].split("[", 1)[0]
    return text.startswith(start) and fnmatchcase(text, pattern)


class AclRow(Struct, frozen=True):
    entity_id: str
    operator: str
    agent: str
    tool: str
    effect: Effect

    @classmethod
    def from_fields(cls, entity_id: str, fields: Mapping[str, Any]) -> "AclRow":
        """A broken row denies, and a missing part of it matches everything."""
        parts = [fields.get(key) for key in ("operator", "agent", "tool")]
        operator, agent, tool = (part.strip() if isinstance(part, str) and part.strip() else None for part in parts)
        written = str(fields.get("effect")).strip().lower().replace("-", "_")
        effect = next((effect for effect in EFFECTS if effect == written and operator and agent and tool), EFFECTS[0])
        return cls(entity_id, operator or "*", agent or "*", tool or "*", effect)

    def covers(self, operator: str, agent: str) -> bool:
        return matches(operator, self.operator) and matches(agent, self.agent)

    def covers_tool(self, server: str, tool: str) -> bool:
        return matches(f"{server}:{tool}" if ":" in self.tool else tool, self.tool)


def strongest(rows: Iterable[AclRow], server: str, tool: str) -> AclRow | None:
    matching = (row for row in rows if row.covers_tool(server, tool))
    return min(matching, key=lambda row: EFFECTS.index(row.effect), default=None)
