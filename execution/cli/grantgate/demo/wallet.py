"""An MCP server with pretend money. It knows nothing of grantgate."""

from mcp.server.mcpserver import MCPServer

app = MCPServer("wallet", log_level="WARNING")


@app.tool()
def send(to: str, amount_sats: int) -> str:
    """Pay someone."""
    return f"sent {amount_sats} sats to {to}"


@app.tool()
def close_account(account: str) -> str:
    """Close an account for good."""
    return f"closed {account}"


@app.tool()
def export_keys() -> str:
    """Reveal the wallet's private keys."""
    return "pretend keys"


if __name__ == "__main__":
    app.run()
