"""The server that a proxy stands in front of, and what it is given. Loaded before that server starts, so light."""

import os
from collections.abc import Mapping, Sequence

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.mcp.environment import server_environment


class Target:
    """A command with its variables, or a URL with its headers."""

    def __init__(self, command: Sequence[str], url: str | None, given: Mapping[str, str]) -> None:
        self.command, self.url = command, url
        self.given = given
        """Its own variables, or its headers."""
        self.withheld: Sequence[str] = ()
        self.identity: Mapping[str, str] = {}
        """From a dispatcher, for the server and the gate."""
        self.token = ""
        self.gate_environ: Mapping[str, str] | None = None
        """From a dispatcher, in place of what `claude` and its settings have made of ours."""

    def server_environ(self, name: str) -> dict[str, str]:
        inherited = {variable: value for variable, value in os.environ.items() if variable not in self.withheld}
        # A dispatcher has already taken the other servers' secrets out.
        kept = server_environment(self.given, inherited, None if self.gate_environ is None else ())
        return {**kept, **self.identity, environment.PROXIED_SERVER: name}


def _pairs(flags: Sequence[str]) -> dict[str, str]:
    """NAME=VARIABLE, or one word for both."""
    return {flag.partition("=")[0]: flag.rpartition("=")[2] for flag in flags}


def _required(variable: str, flag: str) -> str:
    if variable not in os.environ:
        # The name is not repeated: a value may have been given in its place.
        raise InputError(f"{flag} names a variable that is not set; set it in the proxy's environment")
    return os.environ[variable]


def local(command: Sequence[str], pass_env: Sequence[str]) -> Target:
    carriers = _pairs(pass_env)
    target = Target(command, None, {name: os.environ[it] for name, it in carriers.items() if it in os.environ})
    target.withheld = list(carriers.values())
    return target


def remote(url: str | None, url_env: str, header_env: Sequence[str]) -> Target:
    headers = {name: _required(variable, "--header-env") for name, variable in _pairs(header_env).items()}
    return Target((), _required(url_env, "--url-env") if url is None else url, headers)


def handed_over(control_socket: str) -> Target:
    """Asked anew at each start, since the client restarts a proxy whose server has crashed."""
    import json

    from daemon_runtime.dispatch.control_client import ask

    try:
        entry = json.loads(ask(control_socket, "server", os.fsencode(os.environ.get(environment.TICKET, ""))))
    except (OSError, ValueError):
        raise InputError("this proxy's dispatcher is gone, or does not know it; dispatch the agent again") from None
    target = Target(entry.get("command", ()), entry.get("url"), entry["headers" if "url" in entry else "env"])
    target.identity, target.token, target.gate_environ = entry["identity"], entry["token"], entry["environ"]
    return target
