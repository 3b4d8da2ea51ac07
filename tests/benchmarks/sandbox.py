"""What the sandbox adds to the start of a command, beside `srt`, and how fast a download through it runs."""

import json
import statistics
import subprocess
import threading
from http.server import BaseHTTPRequestHandler

from daemon_runtime.dispatch.command import AgentCommand
from daemon_runtime.dispatch.gated_run import GatedRun
from tests.benchmarks._measure import report, timed
from tests.dispatch.support import Bench
from tests.support.host import AGENT, Host
from tests.support.peers import npm_program
from tests.support.scripted_api import Loopback

ROUNDS, MEGABYTES = 11, 1000


class _Download(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(MEGABYTES * 10**6))
        self.end_headers()
        megabyte = bytes(10**6)
        for _ in range(MEGABYTES):
            self.wfile.write(megabyte)

    def log_message(self, *arguments):
        pass


def run(folder):
    bench = Bench(Host(folder))
    subprocess.run(["git", "init", "--quiet", bench.work], check=True)
    rules = {"denyRead": [], "allowWrite": ["."], "denyWrite": []}
    settings = folder / "srt.json"
    settings.write_text(json.dumps({"network": {"allowedDomains": [], "deniedDomains": []}, "filesystem": rules}))
    with bench.api, Loopback(_Download, "127.0.0.2") as site:
        bench.host.grant("builtin:Bash", hosts=[site.address])

        def library(no_sandbox):
            options = dict.fromkeys(["mcp_config", "gateway", "grant_id", "timeout"])
            with GatedRun(AGENT, **options, cwd=bench.work, no_sandbox=no_sandbox, environ=bench.env) as gated:
                assert AgentCommand(gated, ["true"]).run(None, threading.Event()).exit_status == 0

        def srt():
            command = [npm_program("srt"), "--settings", settings, "true"]
            subprocess.run(command, env=bench.env, cwd=bench.work, check=True)

        ways = [
            lambda: bench.shell(":"),
            lambda: bench.shell(":", "--no-sandbox"),
            lambda: library(False),
            lambda: library(True),
            srt,
        ]
        rounds = [[timed(way) for way in ways] for _ in range(ROUNDS)]
        confined, plain, confined_here, plain_here, peer = map(statistics.median, zip(*rounds, strict=True))
        report("srt, running `true`", peer * 1000, "ms")
        report("grantgate run, unconfined", plain * 1000, "ms")
        for label, added in (("grantgate run", confined - plain), ("a running dispatcher", confined_here - plain_here)):
            report(f"added by the sandbox, in {label}", added * 1000, "ms")
            report("  of what srt takes", added / peer * 100, "%", "under 25")

        for label, flag in (("a plain request", ""), ("a tunnel, as HTTPS uses", "--proxytunnel")):
            printed = bench.shell(f"curl -sf {flag} -o /dev/null -w '%{{speed_download}}' {site.url}").stdout
            report(f"download by {label}", float(printed) / 1e6, "MB/s", "200 or more")
