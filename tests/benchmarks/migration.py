"""`migrate` over a long history, in which no two calls have the same arguments, and over a large fleet."""

import hashlib
import json
import os
import pty
import threading
import time
from contextlib import suppress

from tests.benchmarks._measure import made_up_record, report, time_and_memory
from tests.support.host import AGENT, Host
from tests.support.peers import GRANTGATE

RECORDS = int(os.environ.get("BENCH_RECORDS", 1_000_000))
AGENTS = int(os.environ.get("BENCH_AGENTS", 10_000))


def _record(number, at):
    tool, arguments = [
        ("send", {"amount_sats": number, "memo": f"invoice {number}", "to": f"bc1q{number % 7}"}),
        ("read", {"data_type": f"table{number % 3}", "limit": number % 100, "offset": number}),
        ("search", {"query": f"report {number}"}),
        ("login", {"password": "[redacted]", "user": f"user{number}"}),
    ][number % 4]
    summary = json.dumps(arguments, separators=(",", ":"))
    digest = hashlib.sha256(summary.replace("[redacted]", "hidden").encode()).hexdigest()
    return made_up_record(number, at, AGENT, tool, summary, args_digest=digest)


def _measure(host, what, *arguments, goal=False):
    """With standard error on a terminal, so that the progress bar is drawn. Returns what was drawn."""
    screen, terminal = pty.openpty()
    drawn = bytearray()

    def watch():
        with suppress(OSError):
            while data := os.read(screen, 65536):
                drawn.extend(data)

    watcher = threading.Thread(target=watch)
    watcher.start()
    command = [GRANTGATE, "migrate", *map(str, arguments)]
    seconds, megabytes, status = time_and_memory(command, host.env | {"TERM": "xterm"}, stderr=terminal)
    os.close(terminal)
    watcher.join()
    os.close(screen)
    assert status == 0, drawn.decode()
    report(f"{what}: time", seconds, "s", "under 10" if goal else "")
    report(f"{what}: peak memory", megabytes, "MB", "under 200" if goal else "")
    return drawn.decode()


def run(folder):
    host = Host(folder / "history")
    start = time.time() - 7 * 86400
    with host.store() as store:
        for first in range(0, RECORDS, 10_000):
            numbers = range(first, min(first + 10_000, RECORDS))
            store.deliver([_record(number, start + 7 * 86400 * number / RECORDS) for number in numbers])
    for what, *arguments in [("learn", AGENT, "--apply"), ("enforce", AGENT)]:
        drawn = _measure(host, f"{what} over {RECORDS:,} records", what, *arguments, goal=True)
        assert " records" in drawn and "%" in drawn, "no progress bar was drawn"
    assert f"Calls replayed: {RECORDS:,}" in drawn
    host.run("check", AGENT, "bank:send", '{"to": "bc1qmallory", "amount_sats": 1}', status=1)
    _measure(host, f"status over {RECORDS:,} records", "status")

    host = Host(folder / "fleet")
    (definitions := host.folder / "agents").mkdir()
    for number in range(AGENTS):
        tools = ", ".join(f"mcp__server{number % 20}__tool{tool}" for tool in range(8))
        (definitions / f"{number}.md").write_text(f"---\nname: agent{number}\ntools: Read, {tools}\n---\n")
    with host.store() as store:
        store.deliver(
            [
                made_up_record(it, time.time(), f"agent{it}", "tool0", mcp_server=f"server{it % 20}")
                for it in range(AGENTS)
            ]
        )
    for what, *arguments in [
        ("derive", definitions, "--apply"),
        ("status",),
        ("enforce", "--all"),
        ("rollback", "--all"),
    ]:
        _measure(host, f"{what} for {AGENTS:,} agents", what, *arguments)
