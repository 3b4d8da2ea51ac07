import logging
import os
import shlex
import sys
from contextlib import closing
from ipaddress import ip_address

import click

from daemon_runtime.admin.operators import Operators
from daemon_runtime.home import Home
from daemon_runtime.identity.claim import operator_name
from daemon_runtime.store.location import locate
from grantgate.shell import note, refuse_inside_agent, say
from mcp_gateway.address import DEFAULT_HOST, DEFAULT_PORT, PUBLIC_URL, origin_of, url_of

WEBHOOK_URL = "GRANTGATE_WEBHOOK_URL"
WEBHOOK_SECRET = "GRANTGATE_WEBHOOK_SECRET"


def _sign_in_line(home: Home, url: str, shows_link: bool) -> str | None:
    """Whoever reads the link becomes an admin, so a log gets only the command that makes one."""
    with closing(Operators(home)) as operators:
        owner = operators.enrol_owner(operator_name())
        if owner.revoked_at:
            return None
        if shows_link:
            return f"Sign in, once, within 15 minutes: {operators.link(owner.name, url)}"
        return f"For a sign-in link, run: {shlex.join(['grantgate', 'operator', 'link', owner.name, '--url', url])}"


@click.command()
@click.option(
    "--port",
    metavar="N",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    show_default=True,
    help="0 takes a free one.",
)
@click.option("--host", default=DEFAULT_HOST, show_default=True, help="The address to listen on.")
@click.option("--mcp-config", metavar="FILE", help="Serve these MCP servers to agents, through the gate.")
@click.option(
    "--public-url",
    metavar="URL",
    envvar=PUBLIC_URL,
    show_envvar=True,
    help="Where people reach it, as behind a TLS proxy.",
)
@click.option(
    "--webhook",
    metavar="URL",
    envvar=WEBHOOK_URL,
    show_envvar=True,
    help=f"Announce prompts here, signed with {WEBHOOK_SECRET}.",
)
@click.option(
    "--link/--no-link", show_default="only on a terminal", default=None, help="Print a one-time sign-in link."
)
def app(
    port: int, host: str, mcp_config: str | None, public_url: str | None, webhook: str | None, link: bool | None
) -> None:
    """Run the web console, the HTTP API and the agents' gateway, until SIGTERM or Ctrl-C."""
    from mcp_gateway import server
    from mcp_gateway.app import create_app
    from mcp_gateway.webhook import Webhook

    refuse_inside_agent()
    logging.basicConfig(format="%(asctime)s %(message)s")
    # Taken out, so that no MCP server that the gateway starts inherits them.
    os.environ.pop(WEBHOOK_URL, None)
    secret = os.environ.pop(WEBHOOK_SECRET, "").strip()
    location, host = locate(os.environ), host.strip().strip("[]") or DEFAULT_HOST
    with server.listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        local_url = url_of("localhost" if ip_address(address).is_unspecified else host.lower(), port)
        url = origin_of(public_url) if public_url else local_url
        application = create_app(location, url, mcp_config, Webhook(webhook, secret) if webhook else None)

        def announce() -> None:
            say(f"Listening on {url_of(address, port)}")
            if not ip_address(address).is_loopback and not url.startswith("https:"):
                note("Tokens cross the network in the clear. Put a TLS proxy in front, and name it with --public-url.")
            if sign_in:
                say(sign_in)
            sys.stdout.flush()

        sign_in = None if link is False else _sign_in_line(location.home, url, link or sys.stdout.isatty())
        server.serve(application, listener, announce)
