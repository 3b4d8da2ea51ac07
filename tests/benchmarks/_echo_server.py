"""The least that an MCP server can do, so that what stands in front of it shows. Usage: -m _echo_server [TOOLS]"""

import json
import sys

SCHEMA = {
    "type": "object",
    "properties": {"to": {"type": "string"}, "amount_sats": {"type": "integer"}, "memo": {"type": "string"}},
}
names = ["send", *(f"tool_{number}" for number in range(1, int([*sys.argv, 1][1])))]
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "echo", "version": "1"},
    },
    "tools/list": {"tools": [{"name": name, "description": "Pay someone.", "inputSchema": SCHEMA} for name in names]},
}

for line in sys.stdin.buffer:
    message = json.loads(line)
    if "id" in message:
        result = RESULTS.get(message["method"])
        result = result or {"content": [{"type": "text", "text": message["params"]["arguments"]["memo"]}]}
        sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}).encode() + b"\n")
        sys.stdout.buffer.flush()
