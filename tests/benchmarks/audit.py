"""Reading a long trail: the commands, and the queries behind the console's pages."""

import time

from daemon_runtime.audit.counts import count_calls
from daemon_runtime.audit.shipper import ship
from daemon_runtime.audit.trail import read_trail
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.calls import Call
from daemon_runtime.store.protocol import RecordQuery
from tests.benchmarks._measure import report, time_and_memory, timed
from tests.support.host import Host
from tests.support.peers import GRANTGATE

CALLS = 1_000_000
RUNS = 20


def record_calls(host):
    """Runs of two teams, in which one call in fifty is denied."""
    for run in range(RUNS):
        host.grant("tool:bank:pay", sub=(subject := f"{'ab'[run % 2]}-{run}"))
        with host.gate(subject, GRANTGATE_RUN_ID=f"run-{run}") as gate:
            for number in range(CALLS // RUNS):
                call = Call("bank", "pay" if number % 50 else "wipe", {"to": "bc1qalice", "amount_sats": number})
                gate.finish(gate.begin(call), "ok", b"{}")


def run(folder):
    host = Host(folder)
    with host.home.locked("worker"), host.store() as store:
        record_calls(host)
        ship(store)
        team = frozenset(it for it in store.recorded_subjects() if it.startswith("a-"))
        pages = {
            "one run": RecordQuery(run="run-0", limit=100),
            "a team": RecordQuery(agents=team, newest_first=True, limit=100),
            "a team's denials": RecordQuery(agents=team, result="denied", newest_first=True, limit=100),
        }
        for name, query in pages.items():
            report(
                f"{CALLS:,} records: a page of {name}", timed(lambda q=query: list(read_trail(store, q))) * 1e3, "ms"
            )
        for name, agents in ("all agents", None), ("a team", team):
            day = RecordQuery(agents=agents, since=format_time(time.time() - 86400))
            seconds = timed(lambda query=day: count_calls(store, query, time.time()))
            report(f"{CALLS:,} records: a day's counts for {name}", seconds * 1e3, "ms")
    for arguments, goal in (["--local"], "0.3"), (["verify"], "6"):
        seconds, _, status = time_and_memory([GRANTGATE, "audit", *arguments], host.env)
        assert status == 0
        report(f"{CALLS:,} records: audit {arguments[0]}", seconds, "s", goal)
    host.close()
