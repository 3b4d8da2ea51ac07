"""MCP configs, what each message means to the gate, and listing a server's tools."""
