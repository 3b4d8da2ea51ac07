"""MCP configs, and a server whose tools a test can change."""

import json
import sys
from pathlib import Path


def write_config(host, file="mcp.json", /, **commands):
    servers = {name: {"command": command[0], "args": list(command[1:])} for name, command in commands.items()}
    (path := host.folder / file).write_text(json.dumps({"mcpServers": servers}))
    return path


def offering(host, tools, name="bank"):
    """The command of a server that has these tools from now on. They may be JSON text."""
    (file := host.folder / f"{name}.tools.json").write_text(tools if isinstance(tools, str) else json.dumps(tools))
    return [sys.executable, "-S", str(Path(__file__).with_name("changing_server.py")), str(file)]


def tool(name, properties=None, **more):
    return {"name": name, "inputSchema": {"type": "object", "properties": properties or {}}, **more}
