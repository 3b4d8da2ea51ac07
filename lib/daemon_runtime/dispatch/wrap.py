"""Puts every server of a config behind a proxy, for any MCP client."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch.admission import admit, identity_variables
from daemon_runtime.dispatch.run_servers import PROXY_COMMAND
from daemon_runtime.home import Home
from daemon_runtime.identity.claim import Claim, operator_name
from daemon_runtime.mcp.config import SERVERS, HttpServer, Server, StdioServer, read_document, servers_of
from daemon_runtime.policy.subject import checked_subject


def wrap_config(
    path: str | Path, subject: str, *, grant_id: str | None = None, environ: Mapping[str, str] = os.environ
) -> dict[str, Any]:
    """The config at `path`, gated for `subject`. `${VAR}` stays as written, and no value of one is copied in."""
    subject, document = checked_subject(subject), read_document(path)
    servers = servers_of(document, path)
    policy = admit(subject, grant_id, servers, environ)
    literals = identity_variables(Claim(subject=subject, operator=operator_name(environ), grant_id=policy.grant_id))
    literals[environment.HOME] = str(Home.from_environment(environ).path)
    if environ.get(environment.STORE, "").strip().lower() == environment.EMBEDDED:
        literals[environment.STORE] = environment.EMBEDDED
    return document | {SERVERS: {server.alias or name: _entry(server, literals) for name, server in servers.items()}}


def _entry(server: Server, literals: Mapping[str, str]) -> dict[str, Any]:
    if server.client_options.get("sandbox", False) is not False:
        remedy = "use `grantgate run`, or leave the key out"
        raise InputError(f"server `{server.name}` asks for a `sandbox`, which a wrapped config cannot give; {remedy}")
    flags, env = _remote(server) if isinstance(server, HttpServer) else _local(server)
    python, *arguments = PROXY_COMMAND
    name = [f"--server-name={server.name}"] if server.name.startswith("-") else ["--server-name", server.name]
    return {
        "type": "stdio",
        "command": python,
        "args": [*arguments, *name, *flags],
        "env": {**env, **server.proxy_env, **literals},
        **server.client_options,
    }


def _remote(server: HttpServer) -> tuple[list[str], dict[str, str]]:
    """What may be a secret goes by a variable, since anyone can read a command line."""
    flags, env = ["--url", server.url], {}
    if re.search(r"[?@]|\$\{", server.url):
        flags, env = ["--url-env", "GRANTGATE_URL"], {"GRANTGATE_URL": server.url}
    for number, (header, value) in enumerate(server.headers.items(), 1):
        flags += ["--header-env", f"{header}=GRANTGATE_HEADER_{number}"]
        env[f"GRANTGATE_HEADER_{number}"] = value
    return flags, env


def _local(server: StdioServer) -> tuple[list[str], dict[str, str]]:
    flags, env = [], {}
    for name, value in server.env.items():
        if name in environment.IDENTITY:
            continue
        # A variable that would steer the proxy itself reaches the server under cover of another name.
        carrier = f"GRANTGATE_SERVER_{name}" if name in environment.SETTINGS else name
        flags += ["--pass-env", name if carrier == name else f"{name}={carrier}"]
        env[carrier] = value
    return [*flags, "--", server.command, *server.args], env
