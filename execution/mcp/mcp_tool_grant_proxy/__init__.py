"""The MCP proxy: an I/O-free session between thin transports."""
