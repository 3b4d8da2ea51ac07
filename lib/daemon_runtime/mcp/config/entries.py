"""Reads one entry. Each key is honoured, is the client's own business, or is refused by name."""

import json
import re
from collections.abc import Mapping
from typing import Any

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import loose, near_miss, snake_case
from daemon_runtime.mcp.config.servers import HttpServer, Server, StdioServer
from daemon_runtime.mcp.config.syntax import is_comment
from daemon_runtime.mcp.config.variables import Origin
from daemon_runtime.mcp.remote.access import Access, OAuthClient, read_oauth
from daemon_runtime.mcp.requests import member
from daemon_runtime.mcp.tool_filter import ToolFilter

EntryFields = Mapping[str, Any]

TYPE_KEYS = ("type", "transport", "transportType")
_URLS = ("httpUrl", "serverUrl", "url")
_HELPERS = ("headersHelper", "http_headers_helper")
_LOCAL = ("command", "args", "env", "cwd", "envFile", "env_vars")
_REMOTE = (
    *_URLS, *_HELPERS, "headers", "http_headers", "env_http_headers", "bearer_token_env_var",
    "oauth", "auth", "scopes", "oauth_resource", "authProviderType",
)  # fmt: skip
START_KEYS = frozenset([*TYPE_KEYS, *_LOCAL, *_REMOTE])
"""These say how the server is started or reached, which is its proxy's business once it has one."""
_WITHOUT_TOOLS = ("disabledTools", "disabled_tools", "excludeTools")
_ONLY_TOOLS = ("includeTools", "enabled_tools", "tools")
_HONOURED = frozenset([
    *START_KEYS, *_WITHOUT_TOOLS, *_ONLY_TOOLS, "disabled", "enabled", "startup_timeout_sec", "startup_timeout_ms",
    "tool_timeout_sec",
])  # fmt: skip
# They label the server, or steer the client's own prompts, timers and restarts.
_CLIENTS_OWN = frozenset([
    "timeout", "alwaysLoad", "alwaysAllow", "autoApprove", "trust", "watchPaths", "dev", "required",
    "supports_parallel_tool_calls", "default_tools_approval_mode", "name", "title", "description", "comment", "note",
    "icon", "gallery", "version", "sandbox", "sandboxEnabled", "experimental_environment", "environment_id",
    "startup_readiness",
])  # fmt: skip
_GOOGLE = "have `headersHelper` print the token instead"
_REFUSED = {
    "targetAudience": _GOOGLE,
    "targetServiceAccount": _GOOGLE,
    "bearer_token": "name a variable in `bearer_token_env_var` instead",
    "requestInit": "put its headers in `headers`",
    "tcp": "give the server a `command` or a `url`",
}
# What other programs call a key of ours. Passing over one would start the server in another way than was meant.
_SYNONYMS = {
    "arguments": "args", "environment": "env", "envs": "env", "workingdirectory": "cwd", "workingdir": "cwd",
    "workdir": "cwd", "baseurl": "url", "uri": "url", "endpoint": "url", "sseurl": "url", "isactive": "enabled",
    "active": "enabled", "allowedtools": "includeTools", "blockedtools": "disabledTools",
    "disallowedtools": "disabledTools", "deniedtools": "disabledTools",
}  # fmt: skip
_SPELLINGS = {snake_case(key): key for key in sorted(_HONOURED)}


def read_entry(name: str, entry: EntryFields, origin: Origin) -> Server:
    """Raises InputError for an entry that cannot be gated."""
    _check_keys(entry)
    options = {key: value for key, value in entry.items() if key not in _HONOURED and value is not None}
    if isinstance(sandbox := entry.get("sandbox"), dict) and sandbox.keys() & {"filesystem", "network"}:
        del options["sandbox"]  # VS Code's own rules, which are idle without `sandboxEnabled`.
    if timeout := _duration(entry, "timeout", "seconds" if origin.client == "roo" else "milliseconds"):
        # Roo allows up to an hour, so a larger number was written for another client.
        options["timeout"] = timeout = timeout * 1000 if origin.client == "roo" and timeout <= 3600 else timeout
    if seconds := _duration(entry, "tool_timeout_sec", "seconds"):
        options["timeout"] = seconds * 1000
    start_ms = _duration(entry, "startup_timeout_ms", "milliseconds") or timeout
    shared: dict[str, Any] = {
        "tools": _tool_filter(entry),
        "start_seconds": _duration(entry, "startup_timeout_sec", "seconds") or start_ms / 1000,
        "client_options": options,
        "origin": origin,
    }
    kind = _transport(entry)
    for key in _REMOTE if kind == "stdio" else ("command", "args", "envFile"):
        if entry.get(key):
            side = "a `command`" if kind == "stdio" else "a URL"
            raise InputError(f"`{key}` does not go with a server that has {side}; remove one of them")
    return _local(name, entry, shared) if kind == "stdio" else _remote(name, entry, kind == "sse", shared)


def is_disabled(entry: EntryFields) -> bool:
    for key in ("disabled", "enabled"):
        if entry.get(key) is not None and type(entry[key]) is not bool:
            raise InputError(f"`{key}` is neither true nor false; write it without quotes")
    return entry.get("disabled") is True or entry.get("enabled") is False


def idle_keys(entry: EntryFields, server: Server) -> list[str]:
    """Those that none of the clients would act on in this entry."""
    idle = [key for key in entry if key not in _HONOURED and key not in _CLIENTS_OWN and not is_comment(key)]
    return idle + [key for key in ("env", "cwd", "env_vars") if isinstance(server, HttpServer) and entry.get(key)]


def _check_keys(entry: EntryFields) -> None:
    for key in entry:
        if key in _REFUSED:
            raise InputError(f"`{key}` is not supported; {_REFUSED[key]}")
        if key not in _HONOURED and key not in _CLIENTS_OWN and not is_comment(key):
            alike = next((it for it in _SPELLINGS.values() if loose(it) == loose(key)), None)
            if meant := _SYNONYMS.get(loose(key)) or alike or _SPELLINGS.get(near_miss(key, _SPELLINGS) or ""):
                raise InputError(f"unknown key `{key}`; write `{meant}`")
    if entry.get("sandboxEnabled"):
        raise InputError("`sandboxEnabled` asks for VS Code's sandbox, which no proxy can run in; use a container")
    if member(entry, "dev", "debug"):
        raise InputError("`dev.debug` would attach the debugger to the proxy; remove it")
    for key in ("experimental_environment", "environment_id"):
        if entry.get(key) not in (None, "local"):
            raise InputError(f"`{key}` starts the server on another machine, beyond the gate; remove it")
    if entry.get("authProviderType") not in (None, "dynamic_discovery"):
        raise InputError(f"`authProviderType` is not supported with Google's credentials; {_GOOGLE}")


def _transport(entry: EntryFields) -> str:
    is_remote = any(entry.get(key) for key in _URLS) and not entry.get("command")
    key = next((key for key in TYPE_KEYS if entry.get(key)), None)
    if key and not isinstance(entry[key], str):
        raise InputError(f"`{key}` is not the name of a transport; write `stdio`, `http` or `sse`")
    written = entry[key].strip().lower() if key else "http" if is_remote else "stdio"
    kind = {"streamablehttp": "http", "remote": "http", "local": "stdio"}.get(loose(written), written)
    if kind not in ("stdio", "http", "sse"):
        raise InputError(
            f"the `{written}` transport cannot be gated; use `stdio`, `http` or `sse`, or remove the entry"
        )
    return kind


def _local(name: str, entry: EntryFields, shared: dict[str, Any]) -> StdioServer:
    unset: tuple[str, ...] = ()
    if isinstance(written := entry.get("env"), dict):
        unset = tuple(_text(it, "env") for it, value in written.items() if value is None)
        written = {it: value for it, value in written.items() if value is not None}
    env = _table({"env": written}, "env")
    if any(not variable or "=" in variable for variable in env):
        raise InputError("a name in `env` is empty or holds `=`; correct it")
    if isinstance(passed := entry.get("env_vars"), list):
        if any(member(it, "source") not in (None, "local") for it in passed):
            raise InputError("`env_vars` reads a variable of another machine; remove its `source`")
        passed = [member(it, "name") or it for it in passed]
    cwd, env_file = _optional(entry, "cwd"), _optional(entry, "envFile")
    command, env_vars = _required(entry, "command"), _texts({"env_vars": passed}, "env_vars")
    return StdioServer(name, command, _texts(entry, "args"), env, cwd, env_file, env_vars, unset, **shared)


def _remote(name: str, entry: EntryFields, is_sse: bool, shared: dict[str, Any]) -> HttpServer:
    # Gemini prefers `httpUrl` where both are given.
    url = _required(entry, next((key for key in _URLS if entry.get(key)), "url"))
    if url.lower().startswith(("unix:", "pipe:", "ws:", "wss:")):
        raise InputError(f"a `{url.partition(':')[0]}:` URL cannot be gated; give the server an HTTP address")
    helper = next(filter(None, (_optional(entry, key) for key in _HELPERS)), "")
    access = Access(is_sse, helper, _oauth(entry))
    headers = _table(entry, "http_headers") | _table(entry, "headers")
    bearer, by_variable = _optional(entry, "bearer_token_env_var"), _table(entry, "env_http_headers")
    return HttpServer(name, url, headers, access, bearer, by_variable, **shared)


def _oauth(entry: EntryFields) -> OAuthClient:
    settings = {"scopes": entry.get("scopes"), "resource": entry.get("oauth_resource")}
    for key in ("auth", "oauth"):
        if isinstance(value := entry.get(key), dict):
            settings |= value
        elif value not in (None, True, False, "oauth"):
            raise InputError(f'this `{key}` is not supported; write it as {{"clientId": ...}}, or use `headers`')
    return read_oauth(settings)


def _tool_filter(entry: EntryFields) -> ToolFilter:
    # Gemini takes `name(arguments)` for `name`.
    def names(key: str) -> list[str]:
        return [it.partition("(")[0].strip() for it in _texts(entry, key)]

    only = None
    for key in _ONLY_TOOLS:
        # Under `tools`, Codex keeps its own approvals, and some files describe the tools.
        is_filter = key != "tools" or (isinstance(it := entry.get(key), list) and not any(type(x) is dict for x in it))
        if is_filter and entry.get(key) is not None and "*" not in (listed := names(key)):
            only = tuple(name for name in listed if only is None or name in only)
    disabled = tuple(dict.fromkeys(name for key in _WITHOUT_TOOLS for name in names(key)))
    if pattern := next((name for name in (*disabled, *(only or ())) if "*" in name), None):
        raise InputError(f"`{pattern}` is a pattern, and its list of tools takes only names; name each tool")
    return ToolFilter(disabled, only)


def _duration(entry: EntryFields, key: str, unit: str) -> float:
    if type(value := entry.get(key) or 0) not in (int, float) or not 0 <= value < 1e15:
        example = 60 if unit == "seconds" else 60000
        raise InputError(f"`{key}` is not a number of {unit}; write it without quotes, as in {example}")
    return value


def _text(value: object, key: str) -> str:
    if type(value) in (int, bool):
        return json.dumps(value)
    if type(value) is float:
        raise InputError(f"`{key}` holds a number whose digits could change; put it in quotes")
    if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
        raise InputError(f"`{key}` holds something that is not text; write each value as a string")
    return value


def _optional(entry: EntryFields, key: str) -> str | None:
    return _text(entry.get(key) or "", key).strip() or None


def _required(entry: EntryFields, key: str) -> str:
    if not (text := _optional(entry, key)):
        raise InputError(f"it has no `{key}`; add one")
    return text


def _texts(entry: EntryFields, key: str) -> tuple[str, ...]:
    if not isinstance(items := entry.get(key) or [], list):
        raise InputError(f'`{key}` is not a list; write it as ["FIRST", "SECOND"]')
    return tuple(_text(item, key) for item in items)


def _table(entry: EntryFields, key: str) -> dict[str, str]:
    if not isinstance(values := entry.get(key) or {}, dict):
        raise InputError(f"`{key}` does not hold values by name; give each value a key")
    return {_text(name, key): _text(value, key) for name, value in values.items()}
