"""What the policy means for MCP messages. The proxy and the in-server gate share it; it does no I/O."""
