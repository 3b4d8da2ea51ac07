"""A dry run over a large folder, and a freeze that binds three homes through PostgreSQL."""

import time
from contextlib import ExitStack, closing

from daemon_runtime.admin.freeze import freeze, unfreeze
from daemon_runtime.admin.grants.export import as_yaml
from tests.benchmarks._measure import made_up_record, report, time_and_memory, timed
from tests.support.host import Host
from tests.support.peers import GRANTGATE
from tests.support.postgres import Postgres
from tests.support.wire import eventually

AGENTS = 10_000
TEAMS = 100
RECORDS = 2000
TOOLS = ["tool:bank:balance", "tool:github:get_issue", "tool:github:list_issues", "builtin:Read"]


def run(folder):
    _dry_run(Host(folder / "review"))
    _freeze(folder)


def _agent(number):
    return f"agent-{number}@example.org"


def _grant(number, cap=0):
    pay = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": cap or 5000 + number % 50}}
    return {"match_sub": _agent(number), "roles": ["reader"], "capabilities": [pay]}


def _write(folder, tools, tightened=0):
    folder.mkdir(exist_ok=True)
    (folder / "roles.yaml").write_text(as_yaml([{"role": "reader", "capabilities": tools}]))
    for team in range(TEAMS):
        grants = (_grant(number, 500 * (number < tightened)) for number in range(team, AGENTS, TEAMS))
        (folder / f"team-{team}.yaml").write_text(as_yaml(grants))


def _dry_run(host):
    def measure(what, *flags, goal=""):
        seconds, _, status = time_and_memory([GRANTGATE, "grant", "apply", str(policy), "--prune", *flags], host.env)
        assert status == 0
        report(what, seconds, "s", goal)

    _write(policy := host.folder / "policy", TOOLS)
    measure(f"apply a folder of {AGENTS:,} new agents")
    with host.store() as store:
        store.deliver([made_up_record(n, time.time() - RECORDS + n, _agent(n % 200)) for n in range(RECORDS)])
    _write(policy, TOOLS, tightened=100)
    measure(f"a dry run over them: 100 change, {RECORDS:,} calls", "--dry-run", goal="under 2")
    _write(policy, [*TOOLS, "tool:github:*"], tightened=100)
    measure("  and so does a role that they all have", "--dry-run", goal="under 2")


def _freeze(folder):
    with Postgres(durable=True) as postgres, ExitStack() as stack:
        operator = Host(folder / "operator", GRANTGATE_STORE=(url := postgres.database()))
        operator.apply({"role": "reader", "capabilities": TOOLS}, *map(_grant, range(AGENTS)))
        agent_url = postgres.agent_url(url)
        hosts = [stack.enter_context(closing(Host(folder / name, GRANTGATE_STORE=agent_url))) for name in "abc"]
        gates = [host.gate(sub) for host, sub in zip(hosts, [_agent(0), _agent(1), "no-grant"], strict=True)]

        def until(allowed):
            eventually(lambda: all(gate.authorize("bank", "balance").allowed == allowed for gate in gates))

        seconds = []
        with operator.store() as store:
            for _ in range(5):
                until(True)
                time.sleep(2)
                seconds.append(timed(lambda: (freeze(store, "*", "drill", "ops"), until(False))))
                unfreeze(store, "*")
        report(f"a freeze binds three homes, {AGENTS:,} agents, worst of 5", max(seconds) * 1000, "ms", "under 1,000")
