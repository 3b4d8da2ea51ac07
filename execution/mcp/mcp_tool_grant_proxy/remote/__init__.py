"""An HTTP server, made to look like a stdio one so that the same session gates both."""

from mcp_tool_grant_proxy.remote.server import RemoteServer

__all__ = ["RemoteServer"]
