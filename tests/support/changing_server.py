"""A stdio MCP server whose tools are the JSON text in a file, sent as it is written. Usage: changing_server.py FILE

It reads the file for each listing, and tells its client when a call finds that the file has changed.
"""

import json
import sys
from pathlib import Path

file = Path(sys.argv[1])
listed = None

for line in sys.stdin:
    message = json.loads(line)
    method, body = message.get("method"), '"error": {"code": -32601, "message": "Method not found"}'
    if "id" not in message:
        continue
    if method == "initialize":
        opening = {"capabilities": {"tools": {}}, "serverInfo": {"name": "changing", "version": "1"}}
        body = f'"result": {json.dumps(opening | {"protocolVersion": message["params"]["protocolVersion"]})}'
    elif method == "tools/list":
        listed = file.read_text()
        body = f'"result": {{"tools": {listed}}}'
    elif method == "tools/call":
        if listed not in (None, file.read_text()):
            print('{"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}')
        body = '"result": {"content": [{"type": "text", "text": "ran"}]}'
    print(f'{{"jsonrpc": "2.0", "id": {json.dumps(message["id"])}, {body}}}', flush=True)
