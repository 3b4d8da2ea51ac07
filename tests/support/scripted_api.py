"""A Messages API on loopback that plays a script, and the clean environment in which the real `claude` talks to it.

    with ScriptedApi(use("Read", file_path="notes.txt"), use("mcp__bank__send", amount_sats=5), "All done.") as api:
        subprocess.run([claude(), "--print"], input="go", env=host.env | api.env(tmp_path), text=True)
        read, send = api.results()

A turn is a `use`, a list of them, a final text, or a function that returns one of these when its turn comes.
The turn is chosen by counting the assistant's messages, so any number of runs can share one script.
A sub-agent whose prompt is a key of `api.subagents` plays the turns under that key.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from tests.support.peers import PATH, npm_program

_QUIET = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_AUTOUPDATER",
)


def claude():
    return npm_program("claude")


def use(tool, /, **arguments):
    return {"type": "tool_use", "name": tool, "input": arguments}


class ToolResult(NamedTuple):
    text: str
    is_error: bool


def _events(blocks, turn, model):
    usage = {"input_tokens": 100, "output_tokens": 10}
    message = {"id": f"msg_{turn}", "type": "message", "role": "assistant", "model": model, "content": []}
    yield {"type": "message_start", "message": message | {"usage": usage}}
    for index, block in enumerate(blocks):
        if isinstance(block, str):
            start, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": block}
        else:
            start = block | {"id": f"toolu_{turn}_{index}", "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    reason = "end_turn" if all(isinstance(block, str) for block in blocks) else "tool_use"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        api = self.server.api
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api.requests.append(request)
        api.keys.add(self.headers["x-api-key"] or self.headers["Authorization"])
        number = sum(message["role"] == "assistant" for message in request["messages"])
        name = next((it for it in api.subagents if f'{it}"' in json.dumps(request["messages"][0])), "")
        turns = api.subagents.get(name, api.turns)
        turn = turns[number] if number < len(turns) else "done"
        turn = turn() if callable(turn) else turn
        events = _events(turn if isinstance(turn, list) else [turn], f"{name}{number}", request["model"])
        body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()
        try:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:
            return  # The run was stopped.

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class Loopback:
    """Serves HTTP on a thread. Its handler finds this object as `self.server.api`."""

    def __init__(self, handler, address="127.0.0.1"):
        self._server = _Server((address, 0), handler)
        self._server.api = self
        self.address = f"{address}:{self._server.server_port}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class ScriptedApi(Loopback):
    def __init__(self, *turns):
        self.turns, self.requests, self.keys = list(turns), [], set()
        self.subagents = {}
        super().__init__(_Handler)

    def env(self, folder):
        """All that `claude` needs, with a scratch home in `folder`. Never add the real environment to it."""
        home = Path(folder) / "claude-home"
        (home / "tmp").mkdir(parents=True, exist_ok=True)
        return {
            "PATH": PATH,
            "HOME": str(home),
            "TMPDIR": str(home / "tmp"),
            "CLAUDE_CONFIG_DIR": str(home / ".claude"),
            "ANTHROPIC_API_KEY": "dummy-key-for-the-scripted-api",
            "ANTHROPIC_BASE_URL": self.url,
            **dict.fromkeys(_QUIET, "1"),
        }

    def tools(self):
        """The names of the tools that the model was first offered."""
        return [tool["name"] for tool in self.requests[0].get("tools", [])]

    def results(self):
        """What the model was told of each call, in order, as of the last request."""
        contents = (message["content"] for message in self.requests[-1]["messages"])
        blocks = (block for content in contents if isinstance(content, list) for block in content)
        return [
            ToolResult(_text(block.get("content", "")), bool(block.get("is_error")))
            for block in blocks
            if block["type"] == "tool_result"
        ]


def _text(content):
    return content if isinstance(content, str) else "\n".join(block.get("text", "") for block in content)
