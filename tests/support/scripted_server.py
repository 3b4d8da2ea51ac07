"""A stdio MCP server that does as each call tells it, also what no SDK would. Usage: scripted_server.py LOG

It appends every line that it gets to LOG, so that tests can see what really reached it.
"""

import json
import os
import sys


def tool(name, *properties, **more):
    return {"name": name, "inputSchema": {"type": "object", "properties": {key: {} for key in properties}}, **more}


TOOLS = [
    tool("echo", annotations={"readOnlyHint": True}),
    tool("send", "to", "amount_sats", "memo"),
    tool("pay", "sats"),
    tool("delete", "id"),
    *map(tool, ["hold", "release", "raw", "exit", "env", "ask"]),
]
held = []


def write(data):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def send(message):
    write(json.dumps(message).encode() + b"\n")


def answer(id, result):
    send({"jsonrpc": "2.0", "id": id, "result": result})


def text(value):
    return {"content": [{"type": "text", "text": value}], "resultType": "complete"}


def call(id, name, arguments, line):
    if name == "hold":
        held.append(id)
    elif name == "release":
        while held:
            answer(held.pop(), text("released"))
        answer(id, text("done"))
    elif name == "raw":
        # Writes `lines` as they are, with $ID replaced.
        for raw in arguments["lines"]:
            write(raw.replace("$ID", json.dumps(id)).encode() + b"\n")
    elif name == "exit":
        os._exit(arguments.get("status", 3))
    elif name == "env":
        answer(id, text(json.dumps(dict(os.environ))))
    elif name == "ask":
        frame = {"vervain": "consent_request", "call_id": id, "tool": name, "args": arguments}
        send(frame | arguments.get("frame", {}))
        held.append(id)
    else:
        answer(id, text(line.decode().rstrip("\n")))


def main():
    with open(sys.argv[1], "ab", buffering=0) as log:
        for line in sys.stdin.buffer:
            log.write(line)
            message = json.loads(line)
            method, id, params = message.get("method"), message.get("id"), message.get("params") or {}
            if message.get("vervain"):
                answer(held.pop(), text(message["decision"]))
            elif method is None or id is None:
                continue
            elif method == "initialize":
                info = {"name": "scripted", "version": "1"}
                version = params.get("protocolVersion")
                answer(id, {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info})
            elif method == "tools/list":
                answer(id, {"tools": TOOLS})
            elif method == "tools/call":
                call(id, params["name"], params.get("arguments") or {}, line)
            else:
                answer(id, {})


if __name__ == "__main__":
    main()
