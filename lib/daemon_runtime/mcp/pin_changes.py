"""Says how a tool differs from its pin, and leaves a note of that in the home for `doctor`."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from itertools import takewhile
from typing import Any

import msgspec
from msgspec import Struct

from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.base.redaction import shorten
from daemon_runtime.base.terminal import printable
from daemon_runtime.home import Home, write_atomically
from daemon_runtime.mcp.requests import member
from daemon_runtime.policy.calls import ToolInfo, pinned_part
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.protocol import PIN

_FOLDER = "pin-changes"
_MOST_SHOWN = 3
_MOST_NOTES = 1000
# A pin is there to keep a server's new text from the model, so a denial quotes no more than a name or a date.
_AGENT_WORDS, _AGENT_CHARACTERS = 2, 40
_OPERATOR_CHARACTERS = 300


class SeenChange(Struct, frozen=True):
    server: str
    tool: str
    pinned: str
    """The digest that it differed from. Once that is no longer pinned, the change has been dealt with."""
    summary: str


def _differences(before: Any, after: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """A path ends above any key that is new, since a key is the server's text too."""
    if type(before) is dict and type(after) is dict:
        for key in before:
            yield from _differences(before[key], after.get(key), f"{path}.{key}".lstrip("."))
        if added := {key: after[key] for key in after if key not in before}:
            yield path or "definition", None, added
    elif exact_json.by_value(before) != exact_json.by_value(after):
        yield path, before, after


def _words(value: Any) -> list[str]:
    return [] if value is None else (value if type(value) is str else exact_json.encode(value).decode()).split(" ")


def describe(before: Mapping[str, Any], after: Mapping[str, Any], *, for_agent: bool) -> str:
    parts, quotes_left = [], 1 if for_agent else _MOST_SHOWN
    for path, old, new in list(_differences(dict(before), pinned_part(after)))[:_MOST_SHOWN]:
        sides = [_words(old), _words(new)]
        for _ in ("from the start", "from the end"):
            same = sum(takewhile(bool, map(str.__eq__, *sides)))
            sides = [side[same:][::-1] for side in sides]
        was, now = (" ".join(side) for side in sides)
        shown = f'"{shorten(now, _OPERATOR_CHARACTERS)}"'
        if for_agent and (len(now.split()) > _AGENT_WORDS or len(now) > _AGENT_CHARACTERS or not quotes_left):
            shown = f"{len(now)} other characters, which `grantgate doctor` shows"
        else:
            quotes_left -= 1
        had = f'"{shorten(was, _OPERATOR_CHARACTERS)}"' if was else "nothing"
        parts.append(f"`{path}` had {had} and now has {shown if now else 'nothing'}")
    return printable(", and ".join(parts))


class PinChanges:
    def __init__(self, location: StoreLocation) -> None:
        self._location = location
        self._said: dict[tuple[str, str], tuple[tuple[str, str], str]] = {}
        self._definitions: dict[str, Any] = {}

    def _pinned(self, server: str, tool: str, digest: str) -> Mapping[str, Any] | None:
        """Read again only if the copy at hand is not the one that is pinned, as a server may change every tool."""
        for is_fresh in (False, True):
            if is_fresh:
                with closing(EntityTable(self._location)) as table:
                    pins = [it.snapshot for it in table.of_type(PIN) if it.snapshot.get("mcp_server") == server]
                self._definitions[server] = exact_json.decode(pins[-1].get("definitions", "")) if pins else {}
            stored = member(self._definitions, server, tool)
            if type(stored) is dict and ToolInfo.from_definition(stored).digest == digest:
                return stored
        return None

    def explain(self, server: str, definition: Mapping[str, Any], pinned: str) -> str:
        """What the agent may be told. Empty if the tool fits its pin, or the pin does not say what it was."""
        tool, versions = definition["name"], (pinned, ToolInfo.from_definition(definition).digest)
        if versions[0] == versions[1]:
            return ""
        if (said := self._said.get((server, tool))) and said[0] == versions:
            return said[1]
        text = ""
        # The call is denied whether or not this works.
        with suppress(GrantgateError, OSError, TypeError, *exact_json.DECODE_ERRORS):
            if len(self._said) < _MOST_NOTES and (before := self._pinned(server, tool, pinned)) is not None:
                text = describe(before, definition, for_agent=True)
                self._said[server, tool] = versions, text
                note = SeenChange(server, tool, pinned, describe(before, definition, for_agent=False))
                path = self._location.home.folder(_FOLDER) / exact_json.digest([server, tool])
                write_atomically(path, msgspec.json.encode(note))
        return text


def forget_changes(home: Home, server: str) -> None:
    for change in seen_changes(home):
        if change.server == server:
            (home.path / _FOLDER / exact_json.digest([server, change.tool])).unlink(missing_ok=True)


def seen_changes(home: Home) -> Iterator[SeenChange]:
    for path in sorted((home.path / _FOLDER).glob("[!.]*")):
        with suppress(OSError, msgspec.DecodeError):
            yield msgspec.json.decode(path.read_bytes(), type=SeenChange)
