"""What dispatch adds to a scripted run of the real `claude`, and whether many runs at once lose a record."""

import asyncio
import statistics
import subprocess
import sys
import time

import psutil

from daemon_runtime import run_agent_async
from daemon_runtime.admin.grants.registry import apply_grants
from tests.benchmarks._measure import report, timed
from tests.dispatch.support import Bench
from tests.support.host import AGENT, SDK_SERVER, Host
from tests.support.peers import npm_program
from tests.support.scripted_api import claude, use

MORE_SERVERS = 8
ROUNDS, AT_ONCE, AGENTS, BUILT_IN_CALLS = 15, 20, 10_000, 50


def _compare(bench, label, goal=""):
    def bare():
        flags = ["--print", "--output-format=stream-json", "--verbose", "--strict-mcp-config", "--setting-sources="]
        flags += [f"--mcp-config={bench.config}", "--allowedTools=mcp__bank,mcp__files,mcp__everything", "--tools=Read"]
        env = bench.env | {"ENABLE_TOOL_SEARCH": "false"}
        subprocess.run([claude(), *flags], input=b"go", env=env, cwd=bench.work, check=True, capture_output=True)

    def command():
        bench.host.run(*bench.arguments(), input="go", **bench.env)

    def library():
        assert bench.run(*bench.api.turns).ok

    ways = {bare: [], command: [], library: []}
    for _ in range(ROUNDS):
        for way, seconds in ways.items():
            seconds.append(timed(way))
            assert [it.is_error for it in bench.api.results()] == [False] * len(bench.api.turns)
    alone, by_command, by_library = map(statistics.median, ways.values())
    report(f"bare claude, {label}", alone * 1000, "ms")
    report("  added by grantgate dispatch", (by_command / alone - 1) * 100, "%", goal)
    report("  added by run_agent", (by_library / alone - 1) * 100, "%", goal)
    return alone, by_library - alone


def _megabytes(bench, count):
    """The proportional set size of all that we add to a run, which leaves out `claude` and the servers."""
    sizes = []

    def measure():
        lines = {it: " ".join(it.cmdline()) for it in psutil.Process().children(recursive=True)}
        ours = (it for it, line in lines.items() if it.name() != "claude" and "scripted_server" not in line)
        sizes.extend(it.memory_full_info().pss for it in ours)
        return "done"

    bench.servers(**{f"s{number}": bench.scripted(f"s{number}") for number in range(count)})
    bench.run([use(f"mcp__s{number}__echo") for number in range(count)], measure)
    return sum(sizes) / 1e6


async def _many(bench):
    return await asyncio.gather(*(run_agent_async(AGENT, "go", **bench.options()) for _ in range(AT_ONCE)))


def run(folder):
    bench = Bench(Host(folder))
    with bench.api:
        with bench.host.store() as store:
            apply_grants(store, [{"match_sub": f"{n}@example.org", "capabilities": ["tool:*"]} for n in range(AGENTS)])
        bench.host.grant("tool:*", "builtin:Read")
        read = use("Read", file_path=str(bench.write("notes.txt", "the invoice")))

        bench.servers(
            bank={"command": sys.executable, "args": [SDK_SERVER]},
            files={"command": npm_program("mcp-server-filesystem"), "args": [str(bench.work)]},
            everything={"command": npm_program("mcp-server-everything")},
        )
        calls = [use("mcp__bank__balance"), use("mcp__files__list_allowed_directories")]
        bench.api.turns[:] = [*calls, use("mcp__everything__echo", message="hello"), read]
        _compare(bench, "three servers on the official SDKs", "under 50")

        names = ("bank", "files", "everything")
        bench.servers(**{name: bench.scripted(name) for name in names})
        bench.api.turns[:] = [*(use(f"mcp__{name}__echo") for name in names), read]
        _compare(bench, "three servers that start at once", "under 40")

        alone, with_more = _megabytes(bench, 1), _megabytes(bench, 1 + MORE_SERVERS)
        report("  memory for each further server", (with_more - alone) / MORE_SERVERS, "MB", "under 5")
        bench.servers(**{name: bench.scripted(name) for name in names})
        bench.api.turns[:] = [*(use(f"mcp__{name}__echo") for name in names), read]

        started = time.perf_counter()
        results = asyncio.run(_many(bench))
        report(f"{AT_ONCE} runs at once", time.perf_counter() - started, "s")
        stored = [it["run_id"] for it in bench.host.records() if it.get("outcome") == "ok"]
        complete = sum(it.ok and len(it.allowed) == stored.count(it.run_id) == len(bench.api.turns) for it in results)
        report("  finished with complete records", complete, "runs", str(AT_ONCE))

        bench.servers()
        bench.api.turns[:] = [read]
        alone_once, added_once = _compare(bench, "one built-in call")
        bench.api.turns[:] = [read] * (1 + BUILT_IN_CALLS)
        alone, added = _compare(bench, f"{1 + BUILT_IN_CALLS} built-in calls")
        report("  added to each built-in call", (added - added_once) / BUILT_IN_CALLS * 1000, "ms")
        report("    of claude's own time for it", (added - added_once) / (alone - alone_once) * 100, "%", "under 50")
