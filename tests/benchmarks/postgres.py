"""PostgreSQL on loopback, with fsync on, under the agent-host role: records in, policy out, budgets, and a copy."""

import statistics
import time
from contextlib import ExitStack, closing

from daemon_runtime import Gate
from daemon_runtime.admin.grants.registry import apply_grants
from daemon_runtime.audit.shipper import ship
from daemon_runtime.store.protocol import ACL, GRANT, Change, RecordQuery
from tests.benchmarks._measure import made_up_record, report, time_and_memory, timed
from tests.support.host import AGENT, Host
from tests.support.peers import GRANTGATE
from tests.support.postgres import Postgres
from tests.support.wire import eventually

CALLS = 100_000
RECORDS = 1_000_000
AGENTS = 10_000
BUDGETED = {"op": "tool:bank:send", "limits": [{"sum": "amount_sats", "max": 10**12, "per": "24h"}]}


def run(folder):
    with Postgres(durable=True) as postgres, ExitStack() as stack:
        url = postgres.database()
        operator = Host(folder / "operator", GRANTGATE_STORE=url)
        grant_id = operator.grant(BUDGETED, "tool:bank:echo")
        agent_url = postgres.agent_url(url)
        _shipping(folder / "shipping", agent_url)
        hosts = [stack.enter_context(closing(Host(folder / name, GRANTGATE_STORE=agent_url))) for name in "abc"]
        gates = [host.gate() for host in hosts]
        seconds = [timed(lambda: _pay(gates[0])) for _ in range(500)]
        report("a call with a shared budget, median", statistics.median(seconds) * 1000, "ms")
        with operator.store() as store:
            _revocation(store, grant_id, gates, "1 agent")
            grants = [{"match_sub": f"agent-{n}@example.org", "capabilities": [BUDGETED]} for n in range(AGENTS)]
            report(f"apply {AGENTS:,} grants", timed(lambda: apply_grants(store, grants)), "s")
            rows = ({"rule_id": f"r{n}", "operator": "*", "agent": f"agent-{n}@example.org"} for n in range(AGENTS))
            store.write([Change(ACL, row | {"tool": "wipe", "effect": "deny"}) for row in rows])
            _revocation(store, grant_id, gates, f"{AGENTS:,} agents and ACL rows")
        stack.close()
        _copy(folder / "copy", postgres.empty_database())


def _pay(gate):
    assert gate.authorize("bank", "send", {"amount_sats": 1}).allowed


def _shipping(folder, url):
    """Real journals. The gate that writes them has no credentials, so that no worker ships them first."""
    host = Host(folder, GRANTGATE_STORE=url)
    host.run("sync")
    with Gate(AGENT, environ=Host(folder).env) as gate:
        for number in range(CALLS):
            gate.finish(gate.authorize("bank", "echo", {"to": "bc1qalice", "number": number}), "ok")
    with host.store() as store:
        seconds = timed(lambda: ship(store))
        assert sum(record["outcome"] == "ok" for record in store.records(RecordQuery())) == CALLS
    report("observations from journals into PostgreSQL", CALLS / seconds, "a second", "10,000 or more")


def _revocation(store, grant_id, gates, size):
    def change(status):
        store.write([Change(GRANT, {"status": status}, grant_id)])
        eventually(lambda: all(gate.authorize("bank", "echo").allowed == (status == "active") for gate in gates))

    seconds = []
    for _ in range(5):
        time.sleep(2)
        seconds.append(timed(lambda: change("suspended")))
        change("active")
    report(f"a revocation binds three homes, {size}, worst of 5", max(seconds) * 1000, "ms", "under 1,000")


def _copy(folder, url):
    host = Host(folder)
    host.grant(BUDGETED)
    with host.store() as store:
        for start in range(0, RECORDS, 10_000):
            numbers = range(start, start + 10_000)
            store.deliver([made_up_record(n, 1.7e9 + n, f"agent-{n % 100}@example.org") for n in numbers])
    seconds, megabytes, status = time_and_memory([GRANTGATE, "store", "copy", "embedded", url], host.env)
    assert status == 0
    report(f"`store copy` of {RECORDS:,} records, with its check", seconds, "s")
    report("  its peak memory", megabytes, "MB")
    with Host(folder, GRANTGATE_STORE=url).store() as store:
        query = RecordQuery(agent="agent-7@example.org", operator="ops", newest_first=True, limit=100)
        store.policy_stamp()
        report("one agent's newest 100 of those", timed(lambda: list(store.records(query))) * 1000, "ms", "under 100")
