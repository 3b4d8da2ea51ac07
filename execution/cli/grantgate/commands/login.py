import asyncio
import os
from pathlib import Path

import click

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import suggestion
from daemon_runtime.mcp.config import Config, HttpServer
from daemon_runtime.mcp.remote.access import OAuthClient
from grantgate.shell import PATH, note


@click.command()
@click.argument("name", metavar="SERVER", help="A remote server, as the config names it.")
@click.option("--mcp-config", "config", metavar="FILE", type=PATH, required=True, help="The config that lists it.")
@click.option("--scope", "scopes", metavar="SCOPE", multiple=True, help="Ask for this scope too. May be repeated.")
@click.option("--logout", is_flag=True, help="Revoke and forget its tokens instead.")
def app(name: str, config: Path, scopes: tuple[str, ...], logout: bool) -> None:
    """Sign in to a remote server in the browser. All of this home's proxies then use that sign-in, and renew it."""
    server = _remote_server(name, Config(config))
    client = server.access.oauth
    if not logout and client == OAuthClient() and any(it.lower() == "authorization" for it in server.headers):
        raise InputError(
            f"server `{name}` is sent an Authorization header, which a sign-in would not replace; remove it"
        )
    if scopes and client.is_headless:
        raise InputError(f"server `{name}` has client credentials, which take no --scope; list them in `oauth.scopes`")
    from daemon_runtime.mcp.remote.sign_in import SignIn  # loads the SDK

    sign_in = SignIn(server.url, server.access, os.environ)
    if logout:
        is_revoked = asyncio.run(sign_in.log_out())
        note(f"Signed out of `{name}`. " + ("Its tokens are revoked." if is_revoked else "No token was revoked."))
        return
    tokens = asyncio.run(sign_in.log_in([scope for given in scopes for scope in given.split()]))
    granted = f", for {' '.join(tokens.scopes)}" if tokens.scopes else ""
    note(f"Signed in to `{name}` at {tokens.authorization_server.issuer}{granted}.")
    if tokens.expires_at and not (tokens.refresh_token or client.is_headless):
        note("The sign-in cannot be renewed, so it ends with its token. Some servers need `--scope offline_access`.")


def _remote_server(name: str, config: Config) -> HttpServer:
    if name in config.ungated:
        raise config.ungated[name]
    by_name = {it.alias: it for it in config.servers.values() if it.alias} | config.servers
    if (server := by_name.get(name)) is None:
        raise InputError(
            f"{config.name} has no server `{name}` switched on{suggestion(name, by_name)}; name one it has"
        )
    if not isinstance(server, HttpServer):
        raise InputError(f"server `{name}` is started by a command, and has no sign-in; put its credentials in `env`")
    return server.expanded(os.environ)
