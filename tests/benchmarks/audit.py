"""Reading a long trail: the commands, and the queries behind the console's pages."""

import time
from contextlib import closing

from daemon_runtime.audit.chain import all_journal_ids, read_journal
from daemon_runtime.audit.counts import count_calls
from daemon_runtime.audit.journal import Journal
from daemon_runtime.audit.trail import read_trail
from daemon_runtime.base.exact_json import encode
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.calls import Call
from daemon_runtime.store.protocol import RecordQuery
from tests.benchmarks._commands import command, scaled
from tests.benchmarks._measure import report, timed
from tests.support.host import Host

CALLS = scaled(1_000_000)
RUNS = 20


def record_calls(host, count):
    """Runs of two teams, in which one call in fifty is denied. Copying a gate's lines is quicker than making calls."""
    host.grant("tool:bank:pay")
    with host.gate() as gate:
        for tool in ("wipe", "pay"):
            gate.finish(gate.begin(Call("bank", tool, {"to": "bc1qalice", "amount_sats": 1})), "ok", b"{}")
    lines = (line.record for it in all_journal_ids(host.home) for line in read_journal(host.home, it) if line.record)
    denied, allowed, outcome = ({k: v for k, v in it.items() if not k.startswith("chain_")} for it in lines)
    for run in range(RUNS):
        with closing(Journal(host.home)) as journal:
            for number in range(count // RUNS):
                call = {"call_id": f"{run:020x}-{number}"}
                own = {
                    "observed_at": format_time(time.time()), "agent_sub": f"{'ab'[run % 2]}-{run}",
                    "run_id": f"run-{run}", "args_summary": f'{{"amount_sats":{number},"to":"bc1qalice"}}',
                }  # fmt: skip
                for record in [allowed | call | own, outcome | call] if number % 50 else [denied | call | own]:
                    journal.append(encode(record))


def run(folder):
    for part, count in (_reading, CALLS), (_upkeep, CALLS // 10):
        with closing(Host(folder / str(count))) as host, host.home.locked("worker"):
            record_calls(host, count)
            command(host, f"{count:,} records: sync", "sync")
            part(host)


def _reading(host):
    with host.store() as store:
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
    for words, goal in [
        ("audit", "300"), ("audit --agent a-0 --result denied", ""), ("audit --operator nobody", ""),
        ("audit --tool unused", ""), (f"audit show {0:020x}-1", ""), ("audit --local", "300"),
        ("audit --local --tool unused", ""), ("audit verify", "6,000"),
    ]:  # fmt: skip
        command(host, f"{CALLS:,} records: {words}", *words.split(), goal=goal)


def _upkeep(host):
    for words in [
        "audit --json", "audit verify --local", "doctor", "home backup home.zip", "home restore home.zip",
        "audit prune --older-than 0s",
    ]:  # fmt: skip
        command(host, f"{CALLS // 10:,} records: {words}", *words.split())
