"""Protected servers on the official SDK: `servers.py MODE`. Each tool that runs says so on stderr."""

import json
import subprocess
import sys

import anyio
from mcp import Client, types
from mcp.server.lowlevel import Server
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.stdio import stdio_server

from daemon_runtime.in_server import ask_consent, protect

app = MCPServer("bank", log_level="WARNING")


def ran(text):
    print(f"ran: {text}", file=sys.stderr, flush=True)
    return text


@app.tool()
def send(amount_sats: int) -> str:
    return ran(f"sent {amount_sats}")


@app.tool()
def pay(sats: int) -> str:
    return ran(f"paid {sats}")


@app.tool(annotations=types.ToolAnnotations(read_only_hint=True))
def balance() -> str:
    return "21"


@app.tool()
def fail() -> str:
    raise ValueError


@app.tool()
async def wipe(account: str = "") -> str:
    return ran(f"wiped {account}") if await ask_consent() else "refused"


@app.tool()
def wipe_in_thread() -> str:
    return "agreed" if anyio.from_thread.run(ask_consent) else "refused"


@app.tool()
def two_steps(ctx: Context) -> str | types.InputRequiredResult:
    return ran("second step") if ctx.request_state else types.InputRequiredResult(request_state="halfway")


@app.tool()
async def through_memory() -> str:
    async with Client(app, mode="legacy") as client:
        return (await client.call_tool("send", {"amount_sats": 1})).content[0].text


@app.resource("bank://public/rates")
def rates() -> str:
    return "2%"


@app.resource("bank://private/keys")
def keys() -> str:
    return ran("keys")


async def serve_low_level():
    async def call_tool(ctx, params):
        text = "agreed" if await ask_consent() else "refused"
        return types.CallToolResult(content=[types.TextContent(text=text)])

    async def list_tools(ctx, params):
        first = params is None or params.cursor is None
        tool = types.Tool(name="other" if first else "wipe", input_schema={"type": "object"})
        return types.ListToolsResult(tools=[tool], next_cursor="2" if first else None)

    server = Server("bank", on_call_tool=call_tool, on_list_tools=list_tools)
    protect(server)
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


async def serve_stdio_and_http(port):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: app.run_streamable_http_async(host="127.0.0.1", port=port))
        await app.run_stdio_async()
        tasks.cancel_scope.cancel()


def relay_to_a_child():
    """The child inherits our variables, and gets a pipe of its own."""
    with subprocess.Popen([sys.executable, __file__, "stdio"], stdin=subprocess.PIPE) as child:
        for line in sys.stdin:
            child.stdin.write(json.dumps(json.loads(line)).encode() + b"\n")
            child.stdin.flush()


if __name__ == "__main__":
    mode, *arguments = sys.argv[1:]
    protect(app)
    if mode == "low-level":
        anyio.run(serve_low_level)
    elif mode == "stdio-and-http":
        anyio.run(serve_stdio_and_http, int(arguments[0]))
    elif mode == "relay":
        relay_to_a_child()
    else:
        app.run()
