"""An SDK server with cache hints, rounds of input and tasks: `rules_server.py FOLDER [protected]`.

Its tool `sync` is read-only until FOLDER/mutating exists, and changes without a notice.
"""

import sys
import uuid
from pathlib import Path

import anyio
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

SCHEMA = {"type": "object", "properties": {"count": {"type": "integer", "default": 2}}}


def text(value):
    return types.CallToolResult(content=[types.TextContent(text=value)])


def build(folder, protected):
    async def list_tools(ctx, params):
        hints = types.ToolAnnotations(read_only_hint=not (folder / "mutating").exists())
        if not hints.read_only_hint:
            (folder / "listed-as-mutating").touch()
        names = ("sync", "rounds", "export", "roots")
        return types.ListToolsResult(
            tools=[types.Tool(name=name, input_schema=SCHEMA, annotations=hints) for name in names]
        )

    async def call_tool(ctx, params):
        if params.name == "rounds" and (done := int(params.request_state or 0)) < params.arguments["count"]:
            return types.InputRequiredResult(request_state=str(done + 1))
        if params.name == "roots" and ctx.protocol_version < "2026":
            try:
                return text(f"{len((await ctx.session.list_roots()).roots)} roots")
            except MCPError:
                return text("0 roots")
        if params.name == "roots" and params.input_responses:
            return text(f"{len(params.input_responses['r'].roots)} roots")
        if params.name == "roots":
            return types.InputRequiredResult(input_requests={"r": types.ListRootsRequest()})
        return text("ran")

    async def read_resource(ctx, params):
        contents = [types.TextResourceContents(uri=params.uri, text="2%")]
        return types.ReadResourceResult(contents=contents, ttl_ms=600_000, cache_scope="public")

    async def tasks(ctx, call_next):
        """Every process of this server shares its tasks, as one with a database would."""
        if ctx.method == "tools/call" and ctx.params["name"] == "export":
            (folder / f"{(id := uuid.uuid4().hex)}.task").touch()
            handle = {"taskId": id, "status": "working"}
            return {"task": handle} if "task" in ctx.params else {"resultType": "task", **handle}
        if ctx.method == "tasks/list":
            return {"tasks": [{"taskId": path.stem} for path in folder.glob("*.task")], "nextCursor": "n"}
        if ctx.method.startswith("tasks/"):
            return {"taskId": ctx.params["taskId"], "status": "completed"}
        return await call_next(ctx)

    server = Server("bank", on_list_tools=list_tools, on_call_tool=call_tool, on_read_resource=read_resource)
    if protected:
        from daemon_runtime.in_server import protect

        protect(server)
    server.middleware.append(tasks)
    return server


async def main(folder, *protected):
    server = build(Path(folder), protected)
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
