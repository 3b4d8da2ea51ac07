"""Writes an entry as one for our proxy, and reads such an entry back. `${...}` stays for the client to expand."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.mcp.config.entries import START_KEYS, EntryFields
from daemon_runtime.mcp.config.servers import HttpServer, Server, StdioServer
from daemon_runtime.mcp.remote.access import Access, read_oauth
from daemon_runtime.mcp.tool_filter import ToolFilter

PROXY_MODULE = "mcp_tool_grant_proxy.proxy"

_FLAGS = (
    "--server-name", "--pass-env", "--cwd", "--env-file", "--disable-tool", "--only-tool", "--url", "--url-env",
    "--header-env", "--optional-header-env", "--bearer-env", "--headers-helper-env", "--oauth", "--oauth-env",
    "--transport", "--login-config",
)  # fmt: skip


class _ProxyCall:
    def __init__(self) -> None:
        self.words: list[str] = []
        self.env: dict[str, str | None] = {}
        self.inherited: list[str] = []
        """Codex hands a server only the variables that its entry lists."""

    def flag(self, flag: str, value: str | None) -> None:
        if value is not None:
            self.words += [f"{flag}={value}"] if value.startswith("-") else [flag, value]

    def secret(self, flag: str, variable: str, value: str, name: str = "") -> None:
        """What may be a secret goes by a variable, since anyone can read a command line."""
        self.flag(flag, f"{name}={variable}" if name else variable)
        self.env[variable] = value


def wrapped(server: Server, entry: EntryFields, proxy: Sequence[str], literals: Mapping[str, str]) -> dict[str, Any]:
    """`entry` is what `server` was read from. It keeps the keys that are the client's."""
    call = _ProxyCall()
    call.flag("--server-name", server.name)
    for tool in server.tools.disabled:
        call.flag("--disable-tool", tool)
    # An empty list offers nothing, and so does a name that no tool has.
    for tool in () if server.tools.only is None else server.tools.only or [""]:
        call.flag("--only-tool", tool)
    _remote(server, call) if isinstance(server, HttpServer) else _local(server, call)
    started: dict[str, Any] = {
        **({} if server.origin.client == "codex" else {"type": "stdio"}),
        "command": proxy[0],
        "args": [*proxy[1:], *call.words],
        "env": call.env | dict(sorted({**server.proxy_env, **literals}.items())),
        **({"env_vars": list(dict.fromkeys(call.inherited))} if call.inherited else {}),
    }
    return started | {key: value for key, value in entry.items() if key not in START_KEYS}


def _remote(server: HttpServer, call: _ProxyCall) -> None:
    access = server.access
    if re.search("[?@$]", server.url):
        call.secret("--url-env", "GRANTGATE_URL", server.url)
    else:
        call.flag("--url", server.url)
    call.flag("--transport", "sse" if access.sse else None)
    for number, (header, value) in enumerate(server.headers.items(), 1):
        call.secret("--header-env", f"GRANTGATE_HEADER_{number}", value, header)
    for header, variable in server.header_variables.items():
        call.flag("--optional-header-env", f"{header}={variable}")
    call.flag("--bearer-env", server.bearer_variable)
    if server.origin.client == "codex":
        call.inherited += sorted(server.variables())
    if access.headers_helper:
        call.secret("--headers-helper-env", "GRANTGATE_HEADERS_HELPER", access.headers_helper)
    for key, value in to_builtins(access.oauth).items():
        if key == "clientSecret":
            call.secret("--oauth-env", "GRANTGATE_CLIENT_SECRET", value, key)
        else:
            call.flag("--oauth", f"{key}={value}")
    call.flag("--login-config", access.config or server.origin.file or None)


def _local(server: StdioServer, call: _ProxyCall) -> None:
    call.flag("--cwd", server.cwd)
    call.flag("--env-file", server.env_file)
    for name, value in server.env.items():
        if name in environment.IDENTITY:
            continue
        # A variable that would steer the proxy itself reaches the server under cover of another name.
        carrier = f"GRANTGATE_SERVER_{name}" if name in environment.SETTINGS else name
        call.secret("--pass-env", carrier, value, "" if carrier == name else name)
    for name in server.env_vars:
        if name not in environment.IDENTITY and name not in server.env:
            call.flag("--pass-env", name)
            call.inherited.append(name)
    call.env |= dict.fromkeys(server.unset)
    call.words += ["--", server.command, *server.args]


def unwrapped(server: Server) -> Server:
    """The server behind any number of our proxies."""
    while isinstance(server, StdioServer) and (words := _proxy_words([server.command, *server.args])):
        server = _behind(server, words)
    return server


def _proxy_words(words: Sequence[str]) -> list[str]:
    """What follows our proxy in a command line, whichever way it is started. Empty for any other program."""
    for index, word in enumerate(words):
        is_subcommand = word == "proxy" and index > 0 and PurePath(words[index - 1]).name == "grantgate"
        if is_subcommand or word == PROXY_MODULE or word.endswith(PROXY_MODULE.replace(".", "/") + ".py"):
            return list(words[index + 1 :])
    return []


def _behind(wrapper: StdioServer, words: list[str]) -> Server:
    flags: defaultdict[str, list[str]] = defaultdict(list)
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        flag, equals, value = word.partition("=")
        if flag not in _FLAGS or not (equals or words):
            raise InputError(f"its proxy cannot take `{flag}` like this; see `grantgate proxy --help`")
        flags[flag].append(value if equals else words.pop(0))

    def last(flag: str) -> str | None:
        return flags[flag][-1] if flags[flag] else None

    def named(flag: str) -> dict[str, str]:
        """NAME=VARIABLE, or one word for both."""
        return {value.partition("=")[0]: value.rpartition("=")[2] for value in flags[flag]}

    def values(flag: str) -> dict[str, str]:
        return {name: wrapper.env.get(variable, f"${{{variable}}}") for name, variable in named(flag).items()}

    name, key, outer = last("--server-name") or wrapper.name, wrapper.alias or wrapper.name, wrapper.tools
    only = tuple(it for it in flags["--only-tool"] if it and (outer.only is None or it in outer.only))
    disabled = tuple(dict.fromkeys([*flags["--disable-tool"], *outer.disabled]))
    settings = {it: value for it, value in wrapper.env.items() if it in environment.SETTINGS}
    shared: dict[str, Any] = {
        "alias": None if key == name else key,
        "tools": ToolFilter(disabled, only if flags["--only-tool"] else outer.only),
        "proxy_env": {it: value for it, value in settings.items() if it not in environment.IDENTITY},
    }
    if urls := [*flags["--url"], *values("--url-env").values()]:
        oauth = read_oauth(dict(it.partition("=")[::2] for it in flags["--oauth"]) | values("--oauth-env"))
        helper = next(iter(values("--headers-helper-env").values()), "")
        access = Access(last("--transport") == "sse", helper, oauth, config=last("--login-config") or "")
        shared |= {it: getattr(wrapper, it) for it in ("start_seconds", "client_options", "origin")}
        bearer, optional = last("--bearer-env"), named("--optional-header-env")
        return HttpServer(name, urls[-1], values("--header-env"), access, bearer, optional, **shared)
    if not words:
        raise InputError("its proxy has no server; give the server's command after --")
    hidden = {*settings.keys() - {environment.NEOTOMA_URL}, *named("--pass-env").values()}
    env = {it: value for it, value in wrapper.env.items() if it not in hidden}
    env |= {it: value for it, value in values("--pass-env").items() if it not in wrapper.env_vars or it in wrapper.env}
    cwd, env_file = last("--cwd") or wrapper.cwd, last("--env-file") or wrapper.env_file
    return replace(
        wrapper, name=name, command=words[0], args=tuple(words[1:]), env=env, cwd=cwd, env_file=env_file, **shared
    )
