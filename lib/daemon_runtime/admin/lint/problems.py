"""What `lint` reports."""

from typing import Literal

from msgspec import Struct

Level = Literal["error", "warn"]
# (level, code, message)
Note = tuple[Level, str, str]


class Problem(Struct, frozen=True):
    level: Level
    code: str
    message: str
    agent: str | None
    """The subject, or `role:<name>`."""
    target: str
    """The entry's op, the ACL row's tool, or the pinned server."""
    entity_id: str
