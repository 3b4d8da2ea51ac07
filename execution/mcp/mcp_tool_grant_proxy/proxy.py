"""`grantgate proxy`, also runnable as a script. It starts the server first, and loads itself while that starts."""

import argparse
import gc
import os
import signal
import sys

if not __package__:
    # Run by path from a checkout, as older launch configs do.
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:1] = [os.path.dirname(_here), os.path.join(_here, "..", "..", "..", "lib")]

from daemon_runtime.base import environment
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.base.server_name import check_server_name
from mcp_tool_grant_proxy import target
from mcp_tool_grant_proxy.server_process import STOP_SIGNALS, ServerProcess

TYPE_CHECKING = False  # spares the import of `typing`
if TYPE_CHECKING:
    from collections.abc import Callable

    from daemon_runtime.gate.gate import Gate
    from mcp_tool_grant_proxy.relay import Relay, Upstream

_FOR_COMMANDS = ("pass_env", "cwd", "env_file")
_FOR_URLS = ("header_env", "optional_header_env", "bearer_env", "headers_helper_env", "transport", "oauth", "oauth_env")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="grantgate proxy",
        usage="%(prog)s --server-name NAME (-- COMMAND... | --url URL)",
        description="Stand between an MCP client and one server: enforce the grant of AGENT_SUB, and record each call.",
        epilog="example: AGENT_SUB=heron@example.org grantgate proxy --server-name files -- mcp-server-filesystem /srv",
        allow_abbrev=False,
        # Asking for the terminal's width loads three compression libraries.
        formatter_class=lambda prog: argparse.HelpFormatter(prog, width=100),
    )
    add = parser.add_argument
    add("--server-name", required=True, metavar="NAME", help="the <server> of tool:<server>:<tool>")
    add("--pass-env", action="append", default=[], metavar="NAME[=VARIABLE]",
        help="give the server this variable, even if it is a store credential")  # fmt: skip
    add("--cwd", metavar="FOLDER", help="start the server there")
    add("--env-file", metavar="FILE", help="give the server the NAME=VALUE lines of this file")
    add("--disable-tool", action="append", default=[], metavar="TOOL", help="hide and deny it, whatever the grant")
    add("--only-tool", action="append", metavar="TOOL", help="the same for every tool but these")
    add("--url", help="a remote server, in place of a command")
    add("--url-env", metavar="VARIABLE", help="the same, for a URL that holds a secret")
    add("--header-env", action="append", default=[], metavar="HEADER=VARIABLE",
        help="send this header, with the value of that variable")  # fmt: skip
    add("--optional-header-env", action="append", default=[], metavar="HEADER=VARIABLE",
        help="the same, but only if the variable is set")  # fmt: skip
    add("--bearer-env", metavar="VARIABLE", help="send this variable as a bearer token")
    add("--headers-helper-env", metavar="VARIABLE", help="holds a shell command that prints headers as JSON")
    add("--transport", choices=["http", "sse"], help="sse: do not try Streamable HTTP first")
    add("--oauth", action="append", default=[], metavar="KEY=VALUE", help="a key of an entry's `oauth`")
    add("--oauth-env", action="append", default=[], metavar="KEY=VARIABLE", help="the same, for a secret")
    add("--login-config", metavar="FILE", help="the config to name when the server needs `grantgate login`")
    add("--control-socket", help=argparse.SUPPRESS)  # a dispatcher's socket, which hands the server over
    add("command", nargs=argparse.REMAINDER, help="the server's command, after --")
    options = parser.parse_args(arguments)
    options.command = options.command[options.command[:1] == ["--"] :]
    if sum(map(bool, (options.command, options.url, options.url_env, options.control_socket))) != 1:
        parser.error("give the server's command after --, or its --url, and only one of them")
    for name in _FOR_URLS if options.command else _FOR_COMMANDS:
        if getattr(options, name):
            parser.error(f"--{name.replace('_', '-')} goes with a {'URL' if options.command else 'command'}")
    return options


def _target(options: argparse.Namespace) -> target.Target:
    if options.control_socket:
        return target.handed_over(options.control_socket)
    behind = target.local(options) if options.command else target.remote(options)
    behind.disabled_tools, behind.only_tools = options.disable_tool, options.only_tool
    return behind


def _start(name: str, behind: target.Target) -> "Upstream":
    if behind.url is not None:
        from mcp_tool_grant_proxy.remote import RemoteServer

        _adopt(behind)
        return RemoteServer(behind.url, behind.given, behind.access)
    environ = behind.server_environ(name)
    if "PATH" in environ:
        os.putenv("PATH", environ["PATH"])  # where the command is looked for
    server = ServerProcess(behind.command, environ, behind.cwd)
    _adopt(behind)
    return server


def _adopt(behind: target.Target) -> None:
    """Libraries read their settings from the process. What is set here shows in no listing of processes."""
    if behind.gate_environ is not None:
        session = {name: os.environ[name] for name in ["CLAUDE_CODE_SESSION_ID"] if name in os.environ}
        os.environ.clear()
        os.environ.update({**behind.gate_environ, **session})


def _gate(name: str, behind: target.Target) -> "Gate":
    from daemon_runtime.gate.gate import Gate
    from daemon_runtime.identity.claim import Claim
    from daemon_runtime.store.location import locate

    proof = {**behind.identity, environment.RUN_TOKEN: behind.token} if behind.identity else os.environ
    location, guard = locate(os.environ), None
    if location.is_remote:
        from daemon_runtime.gate.guard_store import guard_for

        guard = guard_for(location, url=behind.url, given=[name, *behind.command, *behind.given.values()])
    return Gate(claim=Claim.from_environment(proof, of_client=True), location=location, guard=guard)


def _relay(gate: "Gate", name: str, server: "Upstream", behind: target.Target) -> "Relay":
    from daemon_runtime.gate.gate import own_workspace
    from daemon_runtime.mcp.roots import Roots
    from daemon_runtime.mcp.tool_filter import ToolFilter
    from daemon_runtime.policy.calls import Workspace
    from mcp_tool_grant_proxy.relay import Relay

    workspace = own_workspace(os.environ)
    if workspace and behind.folder:
        workspace = Workspace(behind.folder, workspace.home)
    tools = ToolFilter(tuple(behind.disabled_tools), None if behind.only_tools is None else tuple(behind.only_tools))
    return Relay(gate, name, server, tools, Roots(workspace, behind.command, behind.cwd))


def _run(options: argparse.Namespace, await_client: "Callable[[], None] | None") -> int:
    name = options.server_name
    check_server_name(name)
    behind = _target(options)
    # Held until the relay can act on them, so that no signal leaves the server behind.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    server = _start(name, behind)
    try:
        with _gate(name, behind) as gate:
            if await_client:
                await_client()
            return _relay(gate, name, server, behind).run()
    finally:
        server.stop()


def main(arguments: list[str] | None = None, await_client: "Callable[[], None] | None" = None) -> int:
    """A dispatcher may start us before its client asks. `await_client` then returns once we have its streams."""
    gc.disable()  # Loading makes no garbage. The relay starts the collector again.
    try:
        return _run(_parse(sys.argv[1:] if arguments is None else arguments), await_client)
    except GrantgateError as error:
        print(f"grantgate: {error}", file=sys.stderr)
        return 2
    finally:
        gc.enable()


if __name__ == "__main__":
    sys.exit(main())
