"""The server that a proxy stands in front of, and what it is given. Loaded before that server starts, so light."""

import os
from collections.abc import Mapping, Sequence

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.mcp.environment import server_environment

TYPE_CHECKING = False  # spares the import of `typing`
if TYPE_CHECKING:
    from argparse import Namespace

    from daemon_runtime.mcp.remote.access import Access


class Target:
    """A command with its variables, or a URL with its headers."""

    def __init__(self, command: Sequence[str], url: str | None, given: Mapping[str, str]) -> None:
        self.command, self.url = command, url
        self.given = given
        """Its own variables, or its headers."""
        self.withheld: Sequence[str] = ()
        self.cwd: str | None = None
        self.access: Access | None = None
        self.disabled_tools: Sequence[str] = ()
        self.only_tools: Sequence[str] | None = None
        self.folder: str | None = None
        """Where the agent works, if not where we do."""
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


def local(options: "Namespace") -> Target:
    carriers, given = _pairs(options.pass_env), {}
    if options.env_file:
        from daemon_runtime.mcp.env_file import read_env_file

        given = read_env_file(os.path.expanduser(options.env_file))
        given = {name: value for name, value in given.items() if name not in environment.IDENTITY}
    given |= {name: os.environ[it] for name, it in carriers.items() if it in os.environ}
    target = Target(options.command, None, given)
    target.withheld, target.cwd = list(carriers.values()), options.cwd and os.path.expanduser(options.cwd)
    return target


def remote(options: "Namespace") -> Target:
    from daemon_runtime.mcp.remote.access import Access, read_oauth

    headers = {name: _required(it, "--header-env") for name, it in _pairs(options.header_env).items()}
    optional = {name: os.environ.get(it, "") for name, it in _pairs(options.optional_header_env).items()}
    headers |= {name: value for name, value in optional.items() if value.strip()}
    if options.bearer_env:
        headers["Authorization"] = f"Bearer {_required(options.bearer_env, '--bearer-env')}"
    settings = dict(setting.partition("=")[::2] for setting in options.oauth)
    settings |= {key: _required(it, "--oauth-env") for key, it in _pairs(options.oauth_env).items()}
    helper = _required(options.headers_helper_env, "--headers-helper-env") if options.headers_helper_env else ""
    target = Target((), options.url or _required(options.url_env, "--url-env"), headers)
    is_sse = options.transport == "sse"
    target.access = Access(is_sse, helper, read_oauth(settings), options.server_name, options.login_config or "")
    return target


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
    target.cwd, target.withheld, target.folder = entry.get("cwd"), entry.get("unset", ()), entry.get("folder")
    target.disabled_tools, target.only_tools = entry["tools"]["disabled"], entry["tools"]["only"]
    if "url" in entry:
        import msgspec

        from daemon_runtime.mcp.remote.access import Access

        target.access = msgspec.convert(entry["access"], Access)
    return target
