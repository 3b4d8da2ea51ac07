"""A Responses API on loopback that plays a script, for the real Codex CLI. A turn is a `call` or a final text."""

import json
from http.server import BaseHTTPRequestHandler

from tests.support.scripted_api import Loopback


def call(name, namespace=None, /, **arguments):
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments)} | (
        {"namespace": namespace} if namespace else {}
    )


class _Responses(BaseHTTPRequestHandler):
    def do_POST(self):
        api = self.server.api
        api.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        api.keys.add(self.headers["Authorization"])
        number = len(api.outputs())
        turn = api.turns[number] if number < len(api.turns) else "done"
        if isinstance(turn, str):
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": turn}]}
        else:
            item = turn | {"call_id": f"call_{number}"}
        events = [
            {"type": "response.created", "response": {"id": f"resp_{number}"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": f"resp_{number}"}},
        ]
        body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class ScriptedResponses(Loopback):
    def __init__(self, *turns):
        self.turns, self.requests, self.keys = list(turns), [], set()
        super().__init__(_Responses)

    def outputs(self):
        """What the model was told of each call, as of the last request."""
        return [
            json.dumps(it["output"]) for it in self.requests[-1]["input"] if it.get("type") == "function_call_output"
        ]
