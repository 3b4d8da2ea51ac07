"""MCP configs, what each message means to the gate, and listing a server's tools."""

# The variable in which a proxy hands its server the key of stamps.py. The proxy needs it before it loads that.
PROXY_KEY = "GRANTGATE_PROXY_KEY"
