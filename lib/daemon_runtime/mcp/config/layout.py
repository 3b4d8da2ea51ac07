"""Where each client keeps its servers in a file, and what the rest of the file says about them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import near_miss
from daemon_runtime.mcp.config.syntax import KeyPath, is_comment
from daemon_runtime.mcp.config.variables import ClientName, Origin
from daemon_runtime.mcp.requests import member

SERVERS = "mcpServers"
_CODEX = "mcp_servers"
# Its own file, its settings, a workspace's file and a container's.
_VS_CODE = (
    ("servers",), ("mcp", "servers"), ("settings", "mcp", "servers"), ("customizations", "vscode", "mcp", "servers"),
)  # fmt: skip
_ADDRESSES = frozenset(["command", "url", "httpUrl", "serverUrl"])
_OTHER_CLIENTS = {"context_servers": "Zed", "mcp": "OpenCode", "amp.mcpServers": "Amp"}
_PROJECT_FOLDERS = (".vscode", ".cursor", ".gemini", ".roo", ".codex", ".devcontainer")
# For a file whose place does not give its client away.
_TELLING_KEYS: dict[ClientName, set[str]] = {
    "gemini": {"httpUrl", "trust", "includeTools", "excludeTools"},
    "roo": {"alwaysAllow", "autoApprove", "watchPaths"},
}


class ListedEntry(NamedTuple):
    path: KeyPath
    entry: Any
    origin: Origin
    is_off: bool
    """The rest of the file switches it off, or gives it to another project."""


def listed_entries(document: Any, name: str, file: Path | None, *, is_toml: bool) -> Iterator[ListedEntry]:
    """Those of the working folder's project come last, and replace others of the same name."""
    if not isinstance(document, dict):
        raise InputError(f'{name} holds no JSON object; write it as {{"{SERVERS}": {{"NAME": {{...}}}}}}')
    if member(document, "mcp", "serverCommand") or document.get("mcpServerCommand"):
        raise InputError(f"{name}: the server of `serverCommand` cannot be gated; give it an entry in `{SERVERS}`")
    projects = document["projects"] if not is_toml and isinstance(document.get("projects"), dict) else {}
    here = _own_project(projects)
    places = [(_CODEX,)] if is_toml else [(SERVERS,), *_VS_CODE, *(("projects", it, SERVERS) for it in projects)]
    tables = {place: table for place in places if (table := member(document, *place)) is not None}
    off = _names(name, "disabledMcpServers", member(projects, here, "disabledMcpServers")) or []
    off += _names(name, "mcp.excluded", member(document, "mcp", "excluded") or document.get("excludeMCPServers")) or []
    allowed = _names(name, "mcp.allowed", member(document, "mcp", "allowed") or document.get("allowMCPServers"))
    for place, table in (tables or {(): _bare_map(document, name, is_toml)}).items():
        if isinstance(table, str) and place == (SERVERS,):
            raise InputError(f"{name}: `{SERVERS}` points to another file; give that file instead")
        if not isinstance(table, dict):
            raise InputError(f"{name}: `{place[-1]}` does not hold the servers by name; give each a key of its own")
        origin = _origin(_client(place, table, file), file, document, place)
        is_elsewhere = place[:1] == ("projects",) and place[1] != here
        for key, entry in table.items():
            if not is_comment(key) or (isinstance(entry, dict) and entry.keys() & _ADDRESSES):
                is_off = is_elsewhere or key in off or (allowed is not None and key not in allowed)
                yield ListedEntry((*place, key), entry, origin, is_off)


def _own_project(projects: Mapping[str, Any]) -> str:
    """Claude Code's user file lists servers by project folder."""
    folders = (Path.cwd(), *Path.cwd().parents) if projects else ()
    return next((str(it) for it in folders if str(it) in projects), "")


def _names(name: str, key: str, value: object) -> list[str] | None:
    if value is not None and not (isinstance(value, list) and all(isinstance(it, str) for it in value)):
        raise InputError(f'{name}: `{key}` is not a list of names; write it as ["NAME"]')
    return value and list(value)


def _bare_map(document: dict[str, Any], name: str, is_toml: bool) -> dict[str, Any]:
    """A plugin's file, which is nothing but servers by name."""
    if is_toml:
        raise InputError(f"{name} is TOML without servers; give each a table, as in [{_CODEX}.NAME]")
    if any(isinstance(document.get(key), str) for key in _ADDRESSES):
        raise InputError(f'{name} is one server without a name; write it as {{"{SERVERS}": {{"NAME": {{...}}}}}}')
    if any(
        isinstance(it, dict) and any(isinstance(it.get(key), str) for key in _ADDRESSES) for it in document.values()
    ):
        return {key: entry for key, entry in document.items() if isinstance(entry, dict)}
    for key in document:
        if meant := near_miss(key, [_CODEX, "servers"]):
            raise InputError(f"{name}: unknown key `{key}`; write `{SERVERS if meant == _CODEX else meant}`")
        if key in _OTHER_CLIENTS:
            remedy = f"list its servers under `{SERVERS}` in a file of their own"
            raise InputError(f"{name} is in {_OTHER_CLIENTS[key]}'s format (`{key}`), which is not read; {remedy}")
    raise InputError(f"{name} is JSON with no `{SERVERS}` or `servers`; give the file that lists the servers")


def _client(place: KeyPath, table: Mapping[str, Any], file: Path | None) -> ClientName:
    if place == (_CODEX,):
        return "codex"
    if place in _VS_CODE:
        return "vscode"
    if file and (file.parent.name == ".gemini" or file.name == "gemini-extension.json"):
        return "gemini"
    if file and (file.parent.name == ".roo" or file.name.endswith("mcp_settings.json")):
        return "roo"
    keys = {key for entry in table.values() if isinstance(entry, dict) for key in entry}
    return next((client for client, telling in _TELLING_KEYS.items() if keys & telling), "claude")


def _origin(client: ClientName, file: Path | None, document: Mapping[str, Any], place: KeyPath) -> Origin:
    inputs = member(document, *place[:-1], "inputs")
    defaults = {
        str(it.get("id")): it["default"]
        for it in (inputs if isinstance(inputs, list) else ())
        if isinstance(member(it, "default"), str)
    }
    # In the user's home, such a folder is for all projects.
    in_project = file and file.parent.name in _PROJECT_FOLDERS and str(file.parent.parent) != os.path.expanduser("~")
    return Origin(client, str(file or ""), str(file.parent.parent) if file and in_project else "", defaults)
