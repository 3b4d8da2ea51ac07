"""The gate inside a server that is built on the official `mcp` SDK.

app = MCPServer("wallet")
protect(app)

@app.tool()
async def send(to: str, amount_sats: int) -> str:
    if amount_sats > 10_000 and not await ask_consent():
        raise ToolError("the operator did not agree")
    ...
"""

from daemon_runtime.in_server.middleware import ask_consent, protect

__all__ = ["ask_consent", "protect"]
