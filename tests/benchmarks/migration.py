"""`migrate` over a long history, in which no two calls have the same arguments, and over a large fleet."""

import hashlib
import json
import random
import time

from tests.benchmarks._commands import command, scaled
from tests.benchmarks._measure import made_up_record
from tests.support.host import AGENT, Host

RECORDS = scaled(1_000_000)
AGENTS = scaled(10_000)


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


def run(folder):
    host = Host(folder / "history")
    start = time.time() - 7 * 86400
    with host.store() as store:
        for first in range(0, RECORDS, 10_000):
            numbers = range(first, min(first + 10_000, RECORDS))
            store.deliver([_record(number, start + 7 * 86400 * number / RECORDS) for number in numbers])
    for what, *arguments in [("learn", AGENT, "--apply"), ("enforce", AGENT)]:
        name = f"{what} over {RECORDS:,} records"
        drawn = command(host, name, "migrate", what, *arguments, goal="10,000, in 200 MB")
    assert f"Calls replayed: {RECORDS:,}" in drawn
    host.run("check", AGENT, "bank:send", '{"to": "bc1qmallory", "amount_sats": 1}', status=1)
    host.close()

    host = Host(folder / "fleet")
    (definitions := host.folder / "agents").mkdir()
    for number in range(AGENTS):
        # No two are alike, so that none can stand for another.
        tools = ", ".join(
            f"mcp__server{number % 20}__tool{tool}" for tool in (0, *random.Random(number).sample(range(1, 30), 7))
        )
        (definitions / f"{number}.md").write_text(
            f"---\nname: agent{number}\ntools: Read, Bash(git log:*), {tools}\n---\n"
        )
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
        ("log",),
        ("rollback", "--all"),
    ]:
        command(host, f"{what} for {AGENTS:,} agents", "migrate", what, *arguments)
    host.close()
