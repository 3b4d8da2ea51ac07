"""The per-agent gateway: MCP servers and the built-in-tool hook over HTTP, for agents that hold only a run token."""
