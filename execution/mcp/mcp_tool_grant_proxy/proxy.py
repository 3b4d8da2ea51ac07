"""`grantgate proxy`, also runnable as a script. It starts the server first, and loads itself while that starts."""

import argparse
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
    from daemon_runtime.gate.gate import Gate
    from mcp_tool_grant_proxy.relay import Upstream


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="grantgate proxy",
        usage="%(prog)s --server-name NAME (-- COMMAND... | --url URL)",
        description="Stand between an MCP client and one server: enforce the grant of AGENT_SUB, and record each call.",
        epilog="example: AGENT_SUB=heron@example.org grantgate proxy --server-name files -- mcp-server-filesystem /srv",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--server-name", required=True, metavar="NAME", help="the <server> of tool:<server>:<tool>")
    add("--pass-env", action="append", default=[], metavar="NAME[=VARIABLE]",
        help="give the server this variable, even if it is a store credential")  # fmt: skip
    add("--url", help="a Streamable HTTP server, in place of a command")
    add("--url-env", metavar="VARIABLE", help="the same, for a URL that holds a secret")
    add("--header-env", action="append", default=[], metavar="HEADER=VARIABLE",
        help="send this header, with the value of that variable")  # fmt: skip
    add("--control-socket", help=argparse.SUPPRESS)  # a dispatcher's socket, which hands the server over
    add("command", nargs=argparse.REMAINDER, help="the server's command, after --")
    options = parser.parse_args(arguments)
    options.command = options.command[options.command[:1] == ["--"] :]
    if sum(map(bool, (options.command, options.url, options.url_env, options.control_socket))) != 1:
        parser.error("give the server's command after --, or its --url, and only one of them")
    if options.header_env if options.command else options.pass_env:
        parser.error("--pass-env goes with a command, and --header-env with a URL")
    return options


def _target(options: argparse.Namespace) -> target.Target:
    if options.control_socket:
        return target.handed_over(options.control_socket)
    if options.command:
        return target.local(options.command, options.pass_env)
    return target.remote(options.url or None, options.url_env, options.header_env)


def _start(name: str, behind: target.Target) -> "Upstream":
    if behind.url is not None:
        from mcp_tool_grant_proxy.remote import RemoteServer

        _adopt(behind)
        return RemoteServer(behind.url, behind.given)
    environ = behind.server_environ(name)
    if "PATH" in environ:
        os.putenv("PATH", environ["PATH"])  # where the command is looked for
    server = ServerProcess(behind.command, environ)
    _adopt(behind)
    return server


def _adopt(behind: target.Target) -> None:
    """Libraries read their settings from the process. What is set here shows in no listing of processes."""
    if behind.gate_environ is not None:
        os.environ.clear()
        os.environ.update(behind.gate_environ)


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


def _run(options: argparse.Namespace) -> int:
    name = options.server_name
    check_server_name(name)
    behind = _target(options)
    # Held until the relay can act on them, so that no signal leaves the server behind.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    server = _start(name, behind)
    try:
        from mcp_tool_grant_proxy.relay import Relay

        with _gate(name, behind) as gate:
            return Relay(gate, name, server).run()
    finally:
        server.stop()


def main(arguments: list[str] | None = None) -> int:
    try:
        return _run(_parse(sys.argv[1:] if arguments is None else arguments))
    except GrantgateError as error:
        print(f"grantgate: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
