"""How soon a revocation made in Neotoma stops a proxy, and what arrives after an outage.

With NEOTOMA_TEST_URL (plain HTTP) and NEOTOMA_TEST_TOKEN it uses that server; without them, the fake.
"""

import contextlib
import os
import socket
import socketserver
import statistics
import threading
import time
from urllib.parse import urlsplit

import httpx

from daemon_runtime.admin.grants.registry import apply_grants
from daemon_runtime.audit.shipper import backlog
from daemon_runtime.store.protocol import RECORD, RecordQuery
from tests.benchmarks._measure import report, timed
from tests.store.neotoma.fake import TOKEN, FakeNeotoma, serving
from tests.support.host import Host
from tests.support.wire import denial_of, eventually

CALLS = 10_000
AGENTS = 10_000
ROUNDS = 7


class Link(socketserver.ThreadingTCPServer):
    """Forwards to the store, and drops the connections whose requests hold `cut`."""

    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), None)
        self._store = urlsplit(url).hostname, urlsplit(url).port
        self._cut, self._last_requests = None, {}
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def cut(self, text):
        self._cut = text
        for client, request in list(self._last_requests.items()):
            if text is not None and text in request:
                with contextlib.suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)

    def finish_request(self, client, address):
        with contextlib.suppress(OSError), socket.create_connection(self._store) as store:
            for end in (client, store):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._answer, args=(store, client), daemon=True).start()
            while (request := client.recv(1 << 16)) and (self._cut is None or self._cut not in request):
                self._last_requests[client] = request
                store.sendall(request)
            store.shutdown(socket.SHUT_RDWR)
        self._last_requests.pop(client, None)

    def _answer(self, store, client):
        with contextlib.suppress(OSError):
            while answer := store.recv(1 << 16):
                client.sendall(answer)
            client.shutdown(socket.SHUT_RDWR)


def new_agent(host):
    sub = f"bench-{os.urandom(4).hex()}@example.org"
    return sub, host.grant("tool:bank:echo", sub=sub)


def start(host, sub):
    proxy = host.proxy(sub=sub)
    assert denial_of(proxy.call("echo")) is None
    return proxy


def revocation_ms(host, neotoma, agent, pause):
    proxy = start(host, agent[0])
    time.sleep(pause)
    started = time.perf_counter()
    neotoma.post(f"/agents/grants/{agent[1]}/revoke", json={}).raise_for_status()
    eventually(lambda: denial_of(proxy.call("echo")) == "revoked", 120)
    seconds = time.perf_counter() - started
    proxy.close()
    return seconds * 1000


def revocations(what, goal, host, neotoma, agents):
    # The pauses spread the revocations over the worker's polling.
    times = [revocation_ms(host, neotoma, agent, 0.5 + 0.4 * number) for number, agent in enumerate(agents)]
    report(f"revocation to denial, {what}: median of {len(times)}", statistics.median(times), "ms")
    report(f"revocation to denial, {what}: worst", max(times), "ms", goal)


def call_times(proxy, count):
    return [timed(lambda number=number: proxy.call("echo", {"number": number})) * 1e6 for number in range(count)]


def outage(host, link, neotoma):
    (steady, _), (sub, _), others = new_agent(host), new_agent(host), [new_agent(host) for _ in range(2)]
    report("a call, store up: median", statistics.median(call_times(start(host, steady), 500)), "µs")
    eventually(lambda: not backlog(host.home), 300)
    link.cut(b"")
    proxy = host.proxy(sub=sub)
    report("a call, store down: median", statistics.median(call_times(proxy, CALLS)), "µs", "as with the store up")
    assert len(proxy.calls_run()) == CALLS
    proxy.close()
    link.cut(None)
    started = time.perf_counter()
    eventually(lambda: backlog(host.home) < CALLS, 300)
    revocations("during the catch-up", "under 1,000", host, neotoma, others)
    while backlog(host.home):
        time.sleep(1)
    report(f"shipping {CALLS:,} calls within half the rate limit", time.perf_counter() - started, "s")
    with host.store() as store:
        records = list(store.records(RecordQuery(agent=sub)))
    terms = {"entity_type": RECORD, "snapshot_filters": {"agent_sub": {"op": "eq", "value": sub}}, "limit": 1}
    counted = neotoma.post("/entities/query", json=terms).json()["total"]
    report(f"entities for {CALLS:,} calls made in the outage", len(records), "", f"exactly {CALLS:,}")
    assert counted == len(records) == len({it["args_digest"] for it in records if it["outcome"] == "ok"}) == CALLS


def fleet(host, neotoma):
    agents = [new_agent(host) for _ in range(3)]
    grants = [{"match_sub": f"fleet-{number}@example.org", "capabilities": ["tool:bank:*"]} for number in range(AGENTS)]
    with host.store() as store:
        report(f"applying {AGENTS:,} grants", timed(lambda: apply_grants(store, grants)), "s")
    report(f"`grantgate sync` with {AGENTS:,} agents", timed(lambda: host.run("sync", status=None)), "s")
    revocations(f"{AGENTS:,} agents", "under 1,000", host, neotoma, agents)


def run(folder):
    with contextlib.ExitStack() as stack:
        url, token = os.environ.get("NEOTOMA_TEST_URL"), os.environ.get("NEOTOMA_TEST_TOKEN", TOKEN)
        print(f"store: {'a real Neotoma' if url else 'the fake Neotoma'}")
        url = url or stack.enter_context(serving(FakeNeotoma()))
        link = stack.enter_context(Link(url))
        headers = {"Authorization": f"Bearer {token}"}
        neotoma = stack.enter_context(httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60))
        host = Host(folder, NEOTOMA_BASE_URL=link.url, NEOTOMA_BEARER_TOKEN=token)
        stack.callback(host.close)

        # Keeps one worker running throughout.
        start(host, new_agent(host)[0])
        report("`grantgate sync`", min(timed(lambda: host.run("sync", status=None)) for _ in range(3)) * 1000, "ms")
        revocations("by the stream", "under 1,000", host, neotoma, [new_agent(host) for _ in range(ROUNDS)])
        link.cut(b"/events/stream")
        revocations("stream cut", "under 5,000", host, neotoma, [new_agent(host) for _ in range(ROUNDS)])
        link.cut(None)
        outage(host, link, neotoma)
        fleet(host, neotoma)
