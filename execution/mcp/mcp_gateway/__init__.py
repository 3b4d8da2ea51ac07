"""The HTTP API, the web console and the per-agent gateway."""
