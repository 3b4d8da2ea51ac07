"""Reads the `mcpServers` file that Claude Code and other MCP clients take."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.server_name import check_server_name
from daemon_runtime.base.spelling import near_miss
from daemon_runtime.base.text_files import read_text

SERVERS = "mcpServers"
PROXY_MODULE = "mcp_tool_grant_proxy.proxy"

_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^{}]*))?\}")
_KEYS = ("type", "command", "args", "env", "url", "headers")
_HTTP_TYPES = ("http", "streamable-http", "streamable_http", "streamablehttp")
# The client would sign in by itself, which it cannot do from behind a proxy.
_SIGN_IN_KEYS = ("oauth", "headersHelper")


def _expand(text: str, environ: Mapping[str, str]) -> str:
    """As Claude Code does: an unset variable without a default stays as written, and an empty one is empty."""
    return _VARIABLE.sub(lambda match: environ.get(match[1], match[0] if match[2] is None else match[2]), text)


def _expand_values(values: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    return {name: _expand(value, environ) for name, value in values.items()}


class _ServerEntry(Struct, frozen=True, kw_only=True):
    alias: str | None = None
    """The entry's key, where its proxy was given another `--server-name`. Grants go by `name`."""
    client_options: Mapping[str, Any] = {}
    """The entry's other keys, such as `timeout`."""
    proxy_env: Mapping[str, str] = {}
    """What an entry that was already wrapped set for its proxy, less the identity."""

    def strings(self) -> list[str]:
        """All that the server is given."""
        raise NotImplementedError

    def variables(self) -> set[str]:
        """The names in the entry's `${...}`."""
        return {match[1] for text in (*self.strings(), *self.proxy_env.values()) for match in _VARIABLE.finditer(text)}


class StdioServer(_ServerEntry, frozen=True):
    name: str
    command: str
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = {}

    def __repr__(self) -> str:
        return f"StdioServer({self.name!r})"

    def strings(self) -> list[str]:
        return [self.command, *self.args, *self.env.values()]

    def expanded(self, environ: Mapping[str, str]) -> Self:
        args = tuple(_expand(argument, environ) for argument in self.args)
        return replace(self, command=_expand(self.command, environ), args=args, env=_expand_values(self.env, environ))


class HttpServer(_ServerEntry, frozen=True):
    name: str
    url: str
    headers: Mapping[str, str] = {}

    def __repr__(self) -> str:
        return f"HttpServer({self.name!r})"

    def strings(self) -> list[str]:
        return [self.url, *self.headers.values()]

    def expanded(self, environ: Mapping[str, str]) -> Self:
        return replace(self, url=_expand(self.url, environ), headers=_expand_values(self.headers, environ))


Server = StdioServer | HttpServer


def read_config(path: str | Path) -> dict[str, Server]:
    """The servers by name, with `${VAR}` as written. An entry that is already behind a proxy comes without it."""
    return servers_of(read_document(path), path)


def read_document(path: str | Path) -> dict[str, Any]:
    """Strict JSON: a lenient reader would take a comment for part of a name or of an argument."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields and not _is_comment(key):
                raise InputError(f"{path}: `{key}` is given twice; keep one")
            fields[key] = value
        return fields

    try:
        document = json.loads(read_text(path), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        remedy = "write plain JSON, without comments or trailing commas"
        raise InputError(f"{path}:{error.lineno}: {error.msg.lower()}; {remedy}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} nests too deeply or holds too long a number; simplify it") from None
    if not isinstance(document, dict) or not isinstance(document.get(SERVERS), dict):
        raise InputError(f'{path} has no `{SERVERS}` object; write it as {{"{SERVERS}": {{"NAME": {{...}}}}}}')
    return document


def servers_of(document: Mapping[str, Any], path: str | Path) -> dict[str, Server]:
    servers: dict[str, Server] = {}
    for key, entry in document[SERVERS].items():
        if _is_comment(key) and not isinstance(entry, dict):
            continue
        try:
            server = _server(key, entry)
            while isinstance(server, StdioServer) and (flags := _proxy_flags([server.command, *server.args])):
                server = _unwrapped(server, flags)
            check_server_name(server.name)
            if server.name in servers:
                raise InputError(f"another entry is also gated as `{server.name}`; rename one")
        except InputError as error:
            raise InputError(f"{path}: server `{key}`: {error}") from None
        servers[server.name] = server
    return servers


def _is_comment(key: str) -> bool:
    return key.startswith(("_", "//", "$comment"))


def _server(name: str, entry: object) -> Server:
    if not isinstance(entry, dict):
        raise InputError('it is not an object; write it as {"command": ...} or {"type": "http", "url": ...}')
    options = {key: value for key, value in entry.items() if key not in _KEYS}
    for key in options:
        if key in _SIGN_IN_KEYS:
            raise InputError(f"`{key}` cannot be gated; put a token in `headers` instead")
        if not _is_comment(key) and (meant := near_miss(key, _KEYS)):
            raise InputError(f"unknown key `{key}`; write `{meant}`")
    if type(timeout := options.get("timeout", 1)) not in (int, float) or not 0 <= timeout < 1e15:
        raise InputError("`timeout` is not a number of milliseconds; write it as in 600000")
    kind = str(entry.get("type") or ("http" if "url" in entry and "command" not in entry else "stdio")).strip().lower()
    if kind in _HTTP_TYPES:
        return HttpServer(name, _required(entry, "url"), _table(entry, "headers"), client_options=options)
    if kind != "stdio":
        raise InputError(f"the `{kind}` transport cannot be gated; use `stdio` or `http`, or remove the entry")
    if not isinstance(args := entry.get("args") or [], list):
        raise InputError('`args` is not a list; write it as in ["--port", "80"]')
    env = _table(entry, "env")
    if any(not variable or "=" in variable for variable in env):
        raise InputError("a name in `env` is empty or holds `=`; correct it")
    command = _required(entry, "command")
    return StdioServer(name, command, tuple(_text(item, "args") for item in args), env, client_options=options)


def _text(value: object, key: str) -> str:
    if type(value) in (int, bool):
        return json.dumps(value)
    if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
        raise InputError(f"`{key}` holds something that is not text; write each value as a string")
    return value


def _required(entry: Mapping[str, Any], key: str) -> str:
    if not (text := _text(entry.get(key) or "", key).strip()):
        raise InputError(f"it has no `{key}`; add one")
    return text


def _table(entry: Mapping[str, Any], key: str) -> dict[str, str]:
    if not isinstance(table := entry.get(key) or {}, dict):
        raise InputError(f'`{key}` is not an object; write it as {{"NAME": "VALUE"}}')
    return {_text(name, key): _text(value, key) for name, value in table.items()}


def _proxy_flags(words: Sequence[str]) -> list[str]:
    """What follows our proxy in a command line, whichever way it is started. Empty for any other program."""
    for index, word in enumerate(words):
        is_subcommand = word == "proxy" and index > 0 and Path(words[index - 1]).name == "grantgate"
        if is_subcommand or word == PROXY_MODULE or word.endswith(PROXY_MODULE.replace(".", "/") + ".py"):
            return list(words[index + 1 :])
    return []


def _unwrapped(wrapper: StdioServer, words: list[str]) -> Server:
    flags: dict[str, list[str]] = {
        flag: [] for flag in ("--server-name", "--url", "--url-env", "--header-env", "--pass-env")
    }
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        flag, equals, value = word.partition("=")
        if flag not in flags or not (equals or words):
            raise InputError(f"its proxy cannot take `{flag}` like this; see `grantgate proxy --help`")
        flags[flag].append(value if equals else words.pop(0))

    def named(flag: str) -> dict[str, str]:
        """NAME=VARIABLE, or one word for both."""
        return {value.partition("=")[0]: value.rpartition("=")[2] for value in flags[flag]}

    def values(flag: str) -> dict[str, str]:
        return {name: wrapper.env.get(variable, f"${{{variable}}}") for name, variable in named(flag).items()}

    name = flags["--server-name"][-1] if flags["--server-name"] else wrapper.name
    key = wrapper.alias or wrapper.name
    settings = {it: value for it, value in wrapper.env.items() if it in environment.SETTINGS}
    shared: dict[str, Any] = {
        "alias": None if key == name else key,
        "client_options": wrapper.client_options,
        "proxy_env": {it: value for it, value in settings.items() if it not in environment.IDENTITY},
    }
    if urls := [*flags["--url"], *values("--url-env").values()]:
        return HttpServer(name, urls[-1], values("--header-env"), **shared)
    if not words:
        raise InputError("its proxy has no server; give the server's command after --")
    hidden = {*settings.keys() - {environment.NEOTOMA_URL}, *named("--pass-env").values()}
    env = {it: value for it, value in wrapper.env.items() if it not in hidden} | values("--pass-env")
    return StdioServer(name, words[0], tuple(words[1:]), env, **shared)
