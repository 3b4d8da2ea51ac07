"""A stateful Neotoma 0.22 with its traps. respx puts it behind httpx, and `serving` on loopback."""

import contextlib
import hashlib
import json
import math
import queue
import re
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.store.neotoma.fake_data import Data, Refusal

TOKEN = "token-of-the-fake-neotoma"


def html(status, text="<!DOCTYPE html><pre>Error</pre>", **headers):
    return httpx.Response(status, html=text, headers={name.replace("_", "-"): value for name, value in headers.items()})


def error(status, code, message="it failed"):
    return httpx.Response(status, json={"error_code": code, "message": message})


def down(request):
    raise httpx.ConnectError("Connection refused")


class FakeNeotoma(Data):
    def __init__(self):
        super().__init__()
        self.token = TOKEN
        self.requests = []
        """(path, body) of each."""
        self.pauses = []
        """What clients would have slept between attempts, where a fixture notes that in place of sleeping."""
        self.fault = None
        """Sees each request first, and may answer it, raise, or return None."""
        self.die_after = None
        """The next batch is cut off after so many entities."""
        self.rate_limit, self.rate_window = 120, 60
        self.subscriptions = {}
        self._window_ends, self._writes = 0.0, 0
        self._keys = {}
        self._streams = []
        self._lock = threading.RLock()

    def sent(self, path):
        return [body for at, body in self.requests if at == path]

    def handle(self, request):
        path, body = request.url.path, json.loads(request.content or "null")
        self.requests.append((path, body))
        if self.fault and (response := self.fault(request)):
            return response
        if request.headers.get("authorization") != f"Bearer {self.token}":
            return error(401, "AUTH_INVALID")
        if len(request.content) > 10 << 20:
            return html(413)
        with self._lock:
            try:
                reply = self._route(request.method, path, body or dict(request.url.params))
            except Refusal as refusal:
                return httpx.Response(refusal.status, json=refusal.body)
            return reply if isinstance(reply, httpx.Response) else httpx.Response(200, content=json.dumps(reply))

    def _route(self, method, path, body):
        routes = {
            "POST /entities/query": self.query,
            "POST /store": self._limited_store,
            "POST /entities/([^/]+)/batch_correct": self.batch_correct,
            "GET /entities/([^/]+)/observations": self.list_observations,
            "GET /entities/([^/]+)": self.get,
            "POST /delete_entity": lambda body: self.hide(body["entity_id"], True),
            "POST /restore_entity": lambda body: self.hide(body["entity_id"], False),
            "GET /schemas/([^/]+)": self.get_schema,
            "POST /register_schema": self.register_schema,
            "POST /update_schema_incremental": self.update_schema,
            "POST /agents/grants/([^/]+)/revoke": self.revoke,
            "POST /subscribe": self.subscribe,
            "POST /list_subscriptions": lambda body: {"subscriptions": list(self.subscriptions.values())},
            "GET /events/stream": self._stream,
        }
        for pattern, handler in routes.items():
            if match := re.fullmatch(pattern, f"{method} {path}"):
                return handler(*match.groups(), body)
        return html(404)

    def _limited_store(self, body):
        if time.monotonic() >= self._window_ends:
            self._window_ends, self._writes = time.monotonic() + self.rate_window, 0
        self._writes += 1
        reset = str(math.ceil(self._window_ends - time.monotonic()))
        try:
            over = self._writes > self.rate_limit
            response = html(429, retry_after=reset) if over else httpx.Response(200, text=json.dumps(self.store(body)))
        except Refusal as refusal:
            response = httpx.Response(refusal.status, json=refusal.body)
        response.headers.update(
            {
                "ratelimit-limit": str(self.rate_limit),
                "ratelimit-remaining": str(max(self.rate_limit - self._writes, 0)),
                "ratelimit-reset": reset,
                "ratelimit-policy": f"{self.rate_limit};w={self.rate_window}",
            }
        )
        return response

    def store(self, body):
        if body.keys() - {"idempotency_key", "entities", "observation_source", "commit"}:
            raise Refusal(400, "ERR_UNKNOWN_FIELD")
        for policy in self.snapshots("instance_policy"):
            barred = policy.get("out_of_scope_entity_types", [])
            if denied := [
                {"entity_index": at} for at, it in enumerate(body["entities"]) if it["entity_type"] in barred
            ]:
                raise Refusal(400, "ERR_STORE_POLICY_DENIED", denied=denied)
        if body.get("commit") is False:
            return {"success": True}
        source = hashlib.sha256(json.dumps(body["entities"]).encode()).hexdigest()
        if seen := self._keys.get(body["idempotency_key"]):
            if seen[0] != source:
                raise Refusal(400, "ERR_IDEMPOTENCY_MISMATCH")
            return {"success": True, "replayed": True, "entities": [{"entity_id": it["entity_id"]} for it in seen[1]]}
        # The key is recorded before the work is done.
        written = []
        self._keys[body["idempotency_key"]] = source, written
        for index, (entity_id, basis, fields) in enumerate(self.resolve(body["entities"])):
            if index == self.die_after:
                self.die_after = None
                raise httpx.ReadError("Connection reset by peer")
            self.observe(entity_id, fields, source)
            written.append({"entity_id": entity_id, "observation_index": index, "identity_basis": basis})
        return {"success": True, "replayed": False, "entities": written}

    def put(self, entity_type, **fields):
        """Stores an entity as another client would, and returns its id."""
        with self._lock:
            body = {"idempotency_key": uuid.uuid4().hex, "entities": [{"entity_type": entity_type, **fields}]}
            return self.store(body)["entities"][0]["entity_id"]

    def edit(self, entity_id, **fields):
        with self._lock:
            self.observe(entity_id, fields, uuid.uuid4().hex)

    def snapshots(self, entity_type):
        with self._lock:
            return super().snapshots(entity_type)

    def subscribe(self, body):
        if len(self.subscriptions) >= 50:
            raise Refusal(500, "SUBSCRIPTION_ERROR")
        name = str(uuid.uuid4())
        self.subscriptions[name] = {
            "subscription_id": name,
            "watch_entity_types": body["entity_types"],
            "watch_event_types": body.get("event_types", []),
            "delivery_method": body["delivery_method"],
            "active": True,
        }
        return {"subscription_id": name}

    def announce(self, entity_type):
        for types, events in self._streams:
            if entity_type in types:
                events.put(b'id: 1\nevent: entity.updated\ndata: {"entity_type":"%b"}\n\n' % entity_type.encode())

    def _stream(self, body):
        if body["subscription_id"] not in self.subscriptions:
            raise Refusal(404, "NOT_FOUND")
        events = queue.Queue()
        self._streams.append((self.subscriptions[body["subscription_id"]]["watch_entity_types"], events))
        events.put(b"event: ping\ndata: {}\n\n")
        return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=iter(events.get, None))

    def cut_streams(self):
        with self._lock:
            while self._streams:
                self._streams.pop()[1].put(None)


@contextlib.contextmanager
def serving(fake):
    """Yields the address. Where the fake raises, the connection is dropped."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self):
            content = self.rfile.read(int(self.headers.get("content-length", 0)))
            request = httpx.Request(
                self.command, f"http://fake{self.path}", headers=self.headers.items(), content=content
            )
            try:
                response = fake.handle(request)
                self.send_response(response.status_code)
                for name, value in response.headers.items():
                    if name != "transfer-encoding":
                        self.send_header(name, value)
                self.close_connection = "content-length" not in response.headers
                self.end_headers()
                for chunk in response.iter_bytes():
                    self.wfile.write(chunk)
            except (httpx.TransportError, OSError):
                self.close_connection = True

        do_GET = do_POST = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *request: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            fake.cut_streams()
            server.shutdown()
