"""Reads a whole config, and keeps one entry's fault from costing the others."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.server_name import check_server_name
from daemon_runtime.base.terminal import printable
from daemon_runtime.base.text_files import read_text
from daemon_runtime.mcp.config.entries import idle_keys, is_disabled, read_entry
from daemon_runtime.mcp.config.layout import ListedEntry, listed_entries
from daemon_runtime.mcp.config.servers import Server, StdioServer
from daemon_runtime.mcp.config.syntax import TomlText, parse
from daemon_runtime.mcp.config.wrapping import unwrapped
from daemon_runtime.mcp.requests import member

ConfigSource = str | Path | Mapping[str, Any]
"""A file, or what it would hold."""

log = logging.getLogger(__name__)


class ReadEntry(NamedTuple):
    listed: ListedEntry
    server: Server | InputError
    is_off: bool

    @property
    def name(self) -> str:
        return self.listed.path[-1] if isinstance(self.server, InputError) else self.server.name


class Config:
    """Raises InputError only for a file that cannot be read at all."""

    def __init__(self, source: ConfigSource) -> None:
        if isinstance(source, Mapping):
            self.name, self.file, text = "the MCP config", None, _as_json(source)
        else:
            self.name, self.file, text = str(source), Path(os.path.abspath(source)), read_text(source)
        self.text = parse(text, self.name)
        listed = listed_entries(self.text.document, self.name, self.file, is_toml=isinstance(self.text, TomlText))
        self.entries = list(map(self._read, listed))
        chosen: dict[str, ReadEntry] = {}
        for entry in self.entries:
            if not entry.is_off:
                before = chosen.get(entry.name)
                if before and before.server != entry.server and not _replaces(entry, before):
                    fault = self._fault(entry.listed, f"another entry is also gated as `{entry.name}`; rename one")
                    entry = entry._replace(server=fault)
                chosen[entry.name] = entry
        self.servers = {name: it.server for name, it in chosen.items() if not isinstance(it.server, InputError)}
        """By name, with `${VAR}` as written. An entry that is already behind a proxy comes without it."""
        self.ungated = {name: it.server for name, it in chosen.items() if isinstance(it.server, InputError)}
        """Why each of the other entries that are switched on cannot be gated."""

    def _fault(self, listed: ListedEntry, problem: object) -> InputError:
        return InputError(f"{self.name}: server `{listed.path[-1]}`: {problem}")

    def _read(self, listed: ListedEntry) -> ReadEntry:
        is_off = listed.is_off
        try:
            if not isinstance(listed.entry, dict):
                raise InputError("it is not an object; give it a `command` or a `url`")
            is_off = is_off or is_disabled(listed.entry)
            server = read_entry(listed.path[-1], listed.entry, listed.origin)
            if not is_off and (idle := idle_keys(listed.entry, server)):
                notice = self._fault(listed, f"{', '.join(f'`{key}`' for key in idle)} has no effect here")
                log.warning("grantgate: %s", printable(str(notice)))
            check_server_name((server := unwrapped(server)).name)
            return ReadEntry(listed, server, is_off)
        except InputError as error:
            return ReadEntry(listed, self._fault(listed, error), is_off)

    def secret_holders(self) -> list[Server]:
        """Every entry, also those that will not start: no agent and no other server may inherit what they name."""
        return [_stand_in(it.listed) if isinstance(it.server, InputError) else it.server for it in self.entries]


def _replaces(entry: ReadEntry, before: ReadEntry) -> bool:
    return entry.listed.path[0] == "projects" and before.listed.path[0] != "projects"


def _as_json(document: Mapping[str, Any]) -> str:
    try:
        return json.dumps(document, default=lambda it: dict(it) if isinstance(it, Mapping) else os.fspath(it))
    except (TypeError, ValueError, RecursionError):
        remedy = "a server that runs inside this process cannot be gated, so give each a `command` or a `url`"
        raise InputError(f"the MCP config holds more than plain data; {remedy}") from None


def _strings(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            yield item
        elif isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item


def _stand_in(listed: ListedEntry) -> StdioServer:
    def under(*keys: str) -> tuple[str, ...]:
        return tuple(_strings([member(listed.entry, key) for key in keys]))

    given = {str(number): it for number, it in enumerate(under("env", "headers", "http_headers"))}
    named = under("env_vars", "env_http_headers", "bearer_token_env_var")
    words, env_file = tuple(_strings(listed.entry)), next(iter(under("envFile")), None)
    return StdioServer(listed.path[-1], "", words, given, env_file=env_file, env_vars=named, origin=listed.origin)


def read_config(source: ConfigSource) -> dict[str, Server]:
    """The servers that are switched on. Raises InputError if one of them cannot be gated."""
    config = Config(source)
    for fault in config.ungated.values():
        raise fault
    return config.servers
