"""The SDK's server as an OAuth resource, on a thread. It asks the authorization server about every token."""

import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer


@contextmanager
def serving(make_app):
    """Yields the origin, which `make_app` is given too."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(make_app(origin), log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield origin
        finally:
            server.should_exit = True
            thread.join()


class Bank:
    def __init__(self, issuer):
        self.issuer, self.paid_with = issuer, []
        self._http = httpx.Client(auth=("probe", "probe"), trust_env=False, timeout=60)

    async def verify_token(self, token):
        found = self._http.post(f"{self.issuer}/token/introspection", data={"token": token}).json()
        if found["active"] and found["aud"] == self.url:
            return AccessToken(
                token=token, client_id=found["client_id"], scopes=found["scope"].split(), resource=self.url
            )
        return None

    def app(self, origin):
        self.url = f"{origin}/mcp"
        auth = AuthSettings(
            issuer_url=self.issuer, resource_server_url=self.url, required_scopes=["bank"], validate_token_resource=True
        )
        server = MCPServer("bank", token_verifier=self, auth=auth, log_level="WARNING")

        @server.tool()
        async def pay() -> str:
            self.paid_with.append(get_access_token().token)
            return f"paid with {self.paid_with[-1]}"

        return server.streamable_http_app()
