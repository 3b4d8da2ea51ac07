"""A Streamable HTTP server, made to look like a stdio one so that the same session gates both."""

import sys

# httpx loads its own command line, and with it `rich`, wherever that is installed. It does without when this fails.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]

from mcp_tool_grant_proxy.remote.server import RemoteServer  # noqa: E402

__all__ = ["RemoteServer"]
