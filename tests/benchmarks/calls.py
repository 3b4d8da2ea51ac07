"""What a proxy adds to a call: ours and two peers, each with its audit log on, against a direct connection."""

import statistics
import sys

from tests.benchmarks._calling import CAPPED, SERVER, Caller, interleaved, prose
from tests.benchmarks._measure import report
from tests.support.host import AGENT, Host
from tests.support.peers import ROOT

PEERS = ROOT / ".venv-peers/bin"
META = {"progressToken": 2, "claudecode/toolUseId": "toolu_0123456789abcdefghijklmn"}
VEX_CONFIG = """
[server]
id = "bank"
[policy]
default_action = "deny"
allowed_tools = ["send"]
[audit]
path = "vex-audit.log"
"""
CLAYSEAL_POLICY = """
version: 1
goal: {id: bench, summary: Pay bc1qalice}
expires_at: 2099-01-01T00:00:00Z
profile: supervised
tools: {allow: [send], effects: {send: read}, harmless: [send]}
paths: {allow: ["out/**"], pathless: [send]}
"""
LEAST_RELAY = [sys.executable, ROOT / "tests/benchmarks/_least_relay.py"]


def contenders(host):
    (host.folder / "vex.toml").write_text(VEX_CONFIG)
    (host.folder / "clayseal.yaml").write_text(CLAYSEAL_POLICY)
    return {
        "direct": SERVER,
        "bare relay": [*LEAST_RELAY, "bare", *SERVER],
        "recording relay": [*LEAST_RELAY, "recording", *SERVER],
        "grantgate": host.proxy_command(*SERVER),
        "vex-mcp": [PEERS / "vex-mcp", *SERVER],
        "clayseal": [PEERS / "clayseal", "proxy", "--policy", "clayseal.yaml", "--", *SERVER],
    }


def show(what, seconds, scale, unit):
    report(f"{what}: direct", seconds["direct"] * scale, unit)
    for name in list(seconds)[1:]:
        report(f"{what}: {name} adds", (seconds[name] - seconds["direct"]) * scale, unit)


def share(what, seconds, peer, goal):
    added = {name: value - seconds["direct"] for name, value in seconds.items()}
    report(f"{what}: grantgate's share of {peer}'s", 100 * added["grantgate"] / added[peer], "%", goal)


def run(folder):
    host = Host(folder, AGENT_SUB=AGENT, CLAYSEAL_DECISION_LOG_PATH=str(folder / "clayseal-audit.log"))
    host.grant(CAPPED)
    commands = contenders(host)

    startups, first_calls = ({name: [] for name in commands} for _ in range(2))
    for seed in range(15):
        for name, command in commands.items():
            caller = Caller(command, host.env, folder, seed)
            startups[name].append(caller.startup)
            first_calls[name].append(statistics.mean(caller.call() for _ in range(100)))
            caller.close()
    startup = {name: statistics.median(times) for name, times in startups.items()}
    show("start-up", startup, 1e3, "ms")
    share("start-up", startup, "clayseal", "50")
    first = {name: statistics.median(means) for name, means in first_calls.items()}
    show("mean of a fresh proxy's first 100 calls", first, 1e6, "µs")
    share("mean of a fresh proxy's first 100 calls", first, "vex-mcp", "50")

    callers = {name: Caller(command, host.env, folder) for name, command in commands.items()}
    small = interleaved(callers, rounds=40, calls=100)
    show("small call", small, 1e6, "µs")
    share("small call", small, "vex-mcp", "50; at most 100")
    spaced = interleaved(callers, rounds=20, calls=20, pause=0.005)
    show("small call, after a pause of 5 ms", spaced, 1e6, "µs")
    share("small call, after a pause of 5 ms", spaced, "vex-mcp", "50")
    worded = interleaved(
        callers, rounds=20, calls=100, memo=f"See https://example.org/a?b=c. {prose(2000)}", _meta=META
    )
    show("2 kB of prose, with _meta", worded, 1e6, "µs")
    share("2 kB of prose, with _meta", worded, "vex-mcp", "50")
    for name in list(callers)[3:]:
        report(f"resident memory: {name}", callers[name].megabytes(), "MB", "under 30" if name == "grantgate" else "")

    large = interleaved(callers, rounds=12, calls=3, memo=prose(1_000_000))
    show("1 MB each way", large, 1e3, "ms")
    share("1 MB each way", large, "vex-mcp", "50")
    report("resident memory after those: grantgate", callers["grantgate"].megabytes(), "MB")
    for caller in callers.values():
        caller.close()

    made = 15 * 100 + 41 * 100 + 21 * 20 + 21 * 100 + 13 * 3
    assert sum(record["outcome"] == "ok" for record in host.records()) == made
    for log in ("vex-audit.log", "clayseal-audit.log"):
        assert (folder / log).read_bytes().count(b"\n") >= made, f"{log} is not whole"
