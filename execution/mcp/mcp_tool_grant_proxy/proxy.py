"""`grantgate proxy`, also runnable as a script. It starts the server first, and loads itself while that starts."""

import argparse
import os
import signal
import sys

if not __package__:
    # Run by path from a checkout, as older launch configs do.
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:1] = [os.path.dirname(_here), os.path.join(_here, "..", "..", "..", "lib")]

from daemon_runtime import environment
from daemon_runtime.errors import GrantgateError, InputError
from mcp_tool_grant_proxy.server_process import STOP_SIGNALS, ServerProcess


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="grantgate proxy",
        usage="%(prog)s --server-name NAME (-- COMMAND... | --url URL)",
        description="Stand between an MCP client and one server: enforce the grant of AGENT_SUB, and record each call.",
        epilog="example: AGENT_SUB=heron@example.org grantgate proxy --server-name files -- mcp-server-filesystem /srv",
        allow_abbrev=False,
    )
    parser.add_argument("--server-name", required=True, metavar="NAME", help="the <server> of tool:<server>:<tool>")
    parser.add_argument(
        "--pass-env", action="append", default=[], metavar="VARIABLE", help="give the server this store credential"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the server's command, after --")
    options = parser.parse_args(arguments)
    options.command = options.command[options.command[:1] == ["--"] :]
    if not options.command:
        parser.error("give the server's command after --")
    return options


def check_server_name(name: str) -> None:
    if not name or name != name.strip() or ":" in name or "*" in name or not name.isprintable():
        raise InputError(f"{name!r} cannot name a server; choose a name without a colon, a star or outer spaces")


def _run(options: argparse.Namespace) -> int:
    check_server_name(options.server_name)
    passed = {name: os.environ[name] for name in options.pass_env if name in os.environ}
    # Held until the relay can act on them, so that no signal leaves the server behind.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    server = ServerProcess(options.command, environment.without_store_credentials(os.environ) | passed)
    try:
        from daemon_runtime.gate import Gate
        from mcp_tool_grant_proxy.relay import Relay

        with Gate() as gate:
            return Relay(gate, options.server_name, server).run()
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
