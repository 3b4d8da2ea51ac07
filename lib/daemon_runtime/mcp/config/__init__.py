"""Reads the MCP configs of Claude Code and Desktop, plugins, Cursor, VS Code, Gemini, Windsurf, Roo and Codex."""

from daemon_runtime.mcp.config.layout import SERVERS
from daemon_runtime.mcp.config.reader import Config, ConfigSource, read_config
from daemon_runtime.mcp.config.servers import HttpServer, Server, StdioServer
from daemon_runtime.mcp.config.wrapping import PROXY_MODULE

__all__ = [
    "PROXY_MODULE",
    "SERVERS",
    "Config",
    "ConfigSource",
    "HttpServer",
    "Server",
    "StdioServer",
    "read_config",
]
