"""A stdio MCP server whose tools all answer "done". Usage: panel_server.py TOOL..."""

import json
import sys

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "serverInfo": {"name": "panel", "version": "1"},
    },
    "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in sys.argv[1:]]},
    "tools/call": {"content": [{"type": "text", "text": "done"}]},
}

if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = RESULTS.get(request["method"])
            answer = {"result": result} if result else {"error": {"code": -32601, "message": "no such method"}}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
