"""A server whose tools answer with the arguments that they got. With `protected`, it has the gate inside."""

import json
import sys


def tool(name, **properties):
    return {"name": name, "inputSchema": {"type": "object", "properties": properties}}


TOOLS = [
    tool("pay", amount={}, to={}),
    tool("send", amount_sats={}, to={}),
    tool("write", path={}),
    tool("order", items={}),
    tool("log", count={"default": 10}, branch={}),
    tool("book", passengers={}),
    *map(tool, ["list", "echo", "wipe"]),
]


def serve_plainly():
    for line in sys.stdin:
        message = json.loads(line)
        params = message.get("params", {})
        info = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
        results = {
            "initialize": info | {"protocolVersion": params.get("protocolVersion")},
            "tools/list": {"tools": TOOLS},
            "tools/call": {"content": [{"type": "text", "text": json.dumps(params.get("arguments", {}))}]},
        }
        if "id" in message:
            print(
                json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": results.get(message["method"], {})}),
                flush=True,
            )


async def serve_protected():
    from mcp import types
    from mcp.server.lowlevel import Server
    from mcp.server.stdio import stdio_server

    from daemon_runtime.in_server import protect

    async def call_tool(ctx, params):
        return types.CallToolResult(content=[types.TextContent(text=json.dumps(params.arguments or {}))])

    async def list_tools(ctx, params):
        return types.ListToolsResult(tools=[types.Tool.model_validate(it) for it in TOOLS])

    server = Server("s", on_call_tool=call_tool, on_list_tools=list_tools)
    protect(server)
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


if __name__ == "__main__":
    if sys.argv[1:] == ["protected"]:
        import anyio

        anyio.run(serve_protected)
    else:
        serve_plainly()
