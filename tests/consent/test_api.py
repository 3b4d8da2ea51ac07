"""Approvers at the API, and the webhook that tells an orchestrator."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from daemon_runtime.admin.freeze import freeze
from tests.consent.support import LASTING, begin, park, payment, send
from tests.support.serving import serving
from tests.support.wire import PATIENCE


def test_named_approvers_answer_and_the_webhook_announces_it(host, office):
    events = queue.Queue()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            events.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    host.grant({"op": "tool:bank:send", "consent": LASTING}, {"op": "tool:bank:tag", "consent": "always"})
    receiver = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
    threading.Thread(target=receiver.serve_forever, daemon=True).start()
    with receiver, serving(host, "--no-link", "--webhook", f"http://127.0.0.1:{receiver.server_port}") as server:
        ann, bob, eve, ops = map(server.client, ("ann", "bob", "eve", "ops"))
        path = f"/consent/{send(host, GRANTGATE_RUN_ID='run-1').consent.consent_id}"
        assert "asks `ann, bob, cy`" in events.get(timeout=PATIENCE)["text"]
        allow = {"json": {"decision": "allow"}}
        assert eve.get("/consent").json()["prompts"] == []
        assert {it.status_code for it in (eve.get(path), eve.post(path, **allow), ops.post(path, **allow))} == {403}
        assert ann.post(path, **allow).json()["state"] == "pending"
        assert ann.post(path, **allow).status_code == 409
        [listed] = ann.get("/consent").json()["prompts"]
        assert (listed["decisions"], listed["panels"][0]["approved_by"]) == (["deny"], ["ann"])
        assert bob.get(path).json()["arguments"] == payment()
        assert "runs once when the agent sends it again" in bob.post(path, **allow).json()["summary"]
        event = events.get(timeout=PATIENCE)
        assert [event[key] for key in ("event", "state", "run_ids")] == ["consent_answer", "approved", ["run-1"]]
        assert "bc1qalice" not in str(event)
        assert [it["state"] for it in ann.get("/allowances").json()["answered"]] == ["approved"]
        ran = send(host)
        assert ann.get(path).json()["call"]["call_id"] == ran.call_id
        assert eve.get(path).status_code == 403

        consent_id = park(host)
        events.get(timeout=PATIENCE)
        tag = begin(host.gate(), {"label": "a"}, "tag").question.consent_id
        events.get(timeout=PATIENCE)
        office.broker.answer(tag, "allow_for_session", "ops")
        assert [len(it.get("/allowances").json()["allowances"]) for it in (ops, eve)] == [1, 0]
        assert [it.delete(f"/allowances/{tag}").status_code for it in (eve, ops, ops)] == [403, 200, 404]
        with host.store() as store:
            freeze(store, "*", "test", "ops")
        event = events.get(timeout=PATIENCE)
        assert (event["consent_id"], event["state"]) == (consent_id, "withdrawn")
        receiver.shutdown()
