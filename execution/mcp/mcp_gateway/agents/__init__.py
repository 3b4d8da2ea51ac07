"""The per-agent gateway: MCP servers and the built-in-tool hook over HTTP, for agents that hold only a run token."""

from mcp_gateway.agents.gateway import Gateway

__all__ = ["Gateway"]
