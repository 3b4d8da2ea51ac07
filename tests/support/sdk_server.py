"""A server on the official SDK, which speaks every protocol revision."""

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

app = MCPServer("bank", log_level="WARNING")


@app.tool()
def send(to: str, amount_sats: int) -> str:
    """Pay someone."""
    return f"sent {amount_sats} to {to}"


@app.tool(annotations=ToolAnnotations(read_only_hint=True))
def balance() -> dict[str, int]:
    """Say what is left."""
    return {"sats": 21}


@app.tool()
def wipe() -> str:
    """Delete everything."""
    return "wiped"


@app.resource("bank://public/rates")
def rates() -> str:
    return "2%"


@app.resource("bank://private/keys")
def keys() -> str:
    return "hidden"


@app.prompt()
def greet() -> str:
    return "hello"


@app.prompt()
def internal() -> str:
    return "hidden"


if __name__ == "__main__":
    app.run()
