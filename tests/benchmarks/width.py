"""The proxy at ten times its usual size: many agents, tools, ACL rows, bytes, proxies and calls."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from daemon_runtime.store.protocol import ACL, Change, RecordQuery
from tests.benchmarks._calling import CAPPED, SERVER, Caller, interleaved, prose
from tests.benchmarks._commands import command, scaled
from tests.benchmarks._measure import report, timed
from tests.support.host import AGENT, Host

AGENTS = ROWS = CAPABILITIES = scaled(10_000)
CALLS = scaled(50_000)
PROXIES = scaled(64)
IDLE_SECONDS = 5


def caller(host, tools=1):
    return Caller(host.proxy_command(*SERVER, str(tools)), host.env | {"AGENT_SUB": AGENT}, host.folder)


def fleet(folder):
    small, large, broad = (Host(folder / name) for name in ("small", "large", "broad"))
    for host in (small, large):
        host.grant(CAPPED)
    broad.grant(CAPPED, *(CAPPED | {"op": f"tool:bank:tool_{number}"} for number in range(CAPABILITIES)))
    large.apply(*({"match_sub": f"agent-{n}@example.org", "capabilities": [CAPPED]} for n in range(AGENTS)))
    with large.store() as store:
        rows = (
            {"rule_id": str(n), "operator": "*", "agent": "*", "tool": f"s{n}:*", "effect": "deny"} for n in range(ROWS)
        )
        store.write([Change(ACL, row) for row in rows])

    hosts = {"one capability": small, f"{AGENTS:,} agents and ACL rows": large, f"{CAPABILITIES:,} capabilities": broad}
    callers = {name: caller(host) for name, host in hosts.items()}
    for name, seconds in interleaved(callers, rounds=20, calls=100).items():
        report(f"{name}: a whole call through the proxy", seconds * 1e6, "µs")
        report(f"{name}: the proxy's start-up", callers[name].startup * 1e3, "ms")
        callers[name].close()
    for name, host in hosts.items():
        gate, arguments = host.gate(), {"to": "bc1qalice", "amount": 1}
        times = [timed(lambda: gate.authorize("bank", "send", arguments)) for _ in range(2000)]  # noqa: B023
        report(f"{name}: Gate.authorize", statistics.median(times) * 1e6, "µs")
    listing = caller(large, tools=1000)
    report("list 1,000 tools under those ACL rows", listing.request("tools/list", {}) * 1e3, "ms")
    listing.close()
    for host in hosts.values():
        host.close()


def limits(folder):
    plain, limited = Host(folder / "plain"), Host(folder / "limited")
    plain.grant(CAPPED)
    limited.grant(CAPPED | {"limits": [{"sum": "amount_sats", "max": 10**12, "per": "24h"}]})
    callers = {"without limits": caller(plain), "with a budget, synced to disk": caller(limited)}
    for name, seconds in interleaved(callers, rounds=20, calls=50).items():
        report(f"a whole call {name}", seconds * 1e6, "µs")
        callers[name].close()
    plain.close()
    limited.close()


def sizes(folder):
    host = Host(folder / "sizes")
    host.grant(CAPPED)
    direct, proxied = Caller(SERVER, host.env, host.folder), caller(host)
    for megabytes in (5, 50):
        seconds = interleaved({"direct": direct, "proxied": proxied}, rounds=2, calls=1, memo=prose(megabytes * 10**6))
        report(f"{megabytes} MB each way: the proxy adds", (seconds["proxied"] - seconds["direct"]) * 1e3, "ms")
    report("resident memory after those", proxied.megabytes(), "MB")
    direct.close()
    proxied.close()

    def work(_):
        one = caller(host)
        for _ in range(200):
            one.call()
        one.close()

    before = len(host.records())
    with ThreadPoolExecutor(PROXIES) as pool:
        seconds = timed(lambda: list(pool.map(work, range(PROXIES))))
    report(f"{PROXIES} proxies at once start and make 200 calls each", seconds, "s")
    assert len(host.records()) - before == PROXIES * 200
    host.close()


def long_run(folder):
    host = Host(folder / "long")
    host.grant(CAPPED)
    one = caller(host)
    for number in range(1, CALLS + 1):
        one.call()
        if number in (CALLS // 10, CALLS):
            report(f"resident memory after {number:,} calls", one.megabytes(), "MB")
    process = psutil.Process(one.process.pid)
    [worker] = [child for child in process.children() if "grantgate-worker" in child.cmdline()]
    report("the worker's resident memory", worker.memory_info().rss / 1e6, "MB")
    command(host, "ship what the worker had left", "sync")
    before = [sum(it.cpu_times()[:2]) for it in (process, worker)]
    time.sleep(IDLE_SECONDS)
    for name, it, earlier in zip(("proxy", "worker"), (process, worker), before, strict=True):
        report(
            f"an idle {name}'s CPU time in each second", (sum(it.cpu_times()[:2]) - earlier) * 1e3 / IDLE_SECONDS, "ms"
        )
    one.close()
    with host.store() as store:
        assert store.count(RecordQuery()) == CALLS
    host.close()


def run(folder):
    for part in (fleet, limits, sizes, long_run):
        part(folder)
