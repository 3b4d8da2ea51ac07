"""Downloads through the sandbox's proxy, what a connection costs there, and the rules for files and hosts."""

import socket
import statistics
import threading
from contextlib import closing
from functools import partial

from daemon_runtime.base.real_paths import resolve_path
from daemon_runtime.dispatch.egress import Egress
from daemon_runtime.policy.calls import BUILTIN, Call, Workspace
from daemon_runtime.policy.confinement import Confinement
from daemon_runtime.policy.reach import parse_reach
from tests.benchmarks._measure import report, timed

MEGABYTE = bytes(1_000_000)
MEGABYTES = 500


def serve(listener):
    """Answers `GET /N` with N megabytes."""
    while True:
        with listener.accept()[0] as connection:
            count = int(connection.recv(4096).split()[1][1:])
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (count * len(MEGABYTE)))
            for _ in range(count):
                connection.sendall(MEGABYTE)


def download(address, request, megabytes):
    received, buffer = 0, bytearray(1 << 20)
    with socket.create_connection(address) as connection:
        connection.sendall(request.format(megabytes).encode())
        while count := connection.recv_into(buffer):
            received += count
    assert received > megabytes * len(MEGABYTE)


def run(folder):
    site, proxy = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    threading.Thread(target=serve, args=(site,), daemon=True).start()
    host = f"127.0.0.1:{site.getsockname()[1]}"
    reach = parse_reach({"files": {"read": ["/opt/tools"], "deny": ["**/.env", "~/.ssh"]}, "hosts": [host]})
    workspace = Workspace(str(folder), "/home/someone")
    rules = Confinement(workspace, resolve_path, stated=[reach], ended=[], builtins={"*": ()})
    plain = "GET /{} HTTP/1.0\r\n\r\n"
    ways = {
        "without the proxy": (site, plain, ""),
        "through a tunnel": (proxy, f"CONNECT {host} HTTP/1.0\r\n\r\n{plain}", "200"),
        "as plain HTTP": (proxy, plain.replace("/", f"http://{host}/", 1), "200"),
    }
    with closing(Egress(rules.refusal, None, {})) as egress:
        egress.serve(egress.ports[0], proxy)
        for name, (listener, request, goal) in ways.items():
            get = partial(download, listener.getsockname(), request)
            seconds = statistics.median(timed(partial(get, MEGABYTES)) for _ in range(3))
            report(f"a download {name}", MEGABYTES / seconds, "MB/s", goal)
            seconds = statistics.median(timed(partial(get, 0)) for _ in range(200))
            report(f"an empty request {name}, unrecorded", seconds * 1e6, "µs")
    (folder / "notes.txt").touch()
    for call in (
        Call(BUILTIN, "Edit", {"file_path": "notes.txt"}, kind="builtin"),
        Call(BUILTIN, "WebFetch", {"url": f"http://{host}/page"}, kind="builtin"),
        Call("bank", "send", {"amount_sats": 1}),
    ):
        times = (timed(lambda call=call: rules.denial(call) or rules.refusal(call)) for _ in range(2000))
        report(f"files and hosts judge {call.label}", statistics.median(times) * 1e6, "µs")
