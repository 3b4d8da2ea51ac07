"""The commands that run a fleet, with one agent and with many, and a freeze that binds three homes."""

import time
from contextlib import ExitStack, closing

from daemon_runtime.admin.freeze import freeze, unfreeze
from daemon_runtime.admin.grants.export import as_yaml
from daemon_runtime.sync.refresh import refresh
from tests.benchmarks._commands import command, scaled
from tests.benchmarks._measure import made_up_record, report, timed
from tests.support.host import Host
from tests.support.postgres import Postgres
from tests.support.wire import eventually

AGENTS = scaled(10_000)
ROWS = AGENTS // 10
TEAMS = 100
RECORDS = 2000
TOOLS = ["tool:bank:balance", "tool:github:get_issue", "tool:github:list_issues", "builtin:Read"]
_READER = {"role": "reader", "capabilities": TOOLS}


def run(folder):
    with closing(Host(folder / "one")) as one:
        one.apply(_READER, _grant(1))
        _commands(one, "one agent", runs=3)
    with Postgres(durable=True) as postgres, closing(Host(folder / "many")) as many:
        _apply(many)
        _commands(many, f"{AGENTS:,} agents", runs=1)
        url = postgres.database()
        command(many, f"{AGENTS:,} agents: store copy to PostgreSQL", "store", "copy", "embedded", url)
        _freeze(folder, postgres, url)


def _agent(number):
    return f"agent-{number}@example.org"


def _grant(number, cap=0):
    pay = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": cap or 5000 + number % 50}}
    return {"match_sub": _agent(number), "roles": ["reader"], "capabilities": [pay]}


def _write(folder, tools, tightened=0):
    folder.mkdir(exist_ok=True)
    (folder / "roles.yaml").write_text(as_yaml([{"role": "reader", "capabilities": tools}]))
    rows = ({"operator": "*", "agent": f"agent-{n}*", "tool": f"bank:wipe_{n}", "effect": "deny"} for n in range(ROWS))
    (folder / "acl.yaml").write_text(as_yaml(rows))
    for team in range(TEAMS):
        grants = (_grant(number, 500 * (number < tightened)) for number in range(team, AGENTS, TEAMS))
        (folder / f"team-{team}.yaml").write_text(as_yaml(grants))


def _apply(host):
    def measure(what, *flags, goal=""):
        command(host, what, "grant", "apply", policy, "--prune", *flags, goal=goal)

    _write(policy := host.folder / "policy", TOOLS)
    measure(f"apply a folder of {AGENTS:,} new agents and {ROWS:,} ACL rows")
    with host.store() as store:
        store.deliver([made_up_record(n, time.time() - RECORDS + n, _agent(n % 200)) for n in range(RECORDS)])
    _write(policy, TOOLS, tightened=100)
    measure(f"a dry run over them: 100 change, {RECORDS:,} calls", "--dry-run", goal="2,000")
    _write(policy, [*TOOLS, "tool:github:*"], tightened=100)
    measure("  and so does a role that they all have", "--dry-run", goal="2,000")


def _commands(host, size, runs):
    """Those that change something can run only once."""
    reading = ["check SUB bank:balance", "grant show SUB", "grant history SUB", "grant history", "grant list"]
    reading += ["grant export", "acl list", "doctor"]
    writing = ["grant allow SUB tool:bank:refund --for 1h", "grant suspend SUB", "grant restore SUB"]
    writing += ["acl add --operator * --agent x --tool a:b --effect deny", "freeze --reason drill", "unfreeze"]
    writing += ["home backup home.zip", "home restore home.zip"]
    for words in (*reading, *writing):
        name, arguments = " ".join(words.split()[:3]), words.replace("SUB", _agent(1)).split()
        command(host, f"{size}: {name}", *arguments, runs=runs if words in reading else 1)


def _freeze(folder, postgres, url):
    with ExitStack() as stack:
        operator = stack.enter_context(closing(Host(folder / "operator", GRANTGATE_STORE=url)))
        agent_url = postgres.agent_url(url)
        hosts = [stack.enter_context(closing(Host(folder / name, GRANTGATE_STORE=agent_url))) for name in "abc"]
        gates = [host.gate(sub) for host, sub in zip(hosts, [_agent(0), _agent(1), "no-grant"], strict=True)]

        def until(allowed):
            eventually(lambda: all(gate.authorize("bank", "balance").allowed == allowed for gate in gates))

        seconds = []
        with operator.store() as store:
            # Or the first freeze would also fill this new home's copy, long after it has bound the others.
            refresh(store)
            for _ in range(3):
                until(True)
                time.sleep(2)
                seconds.append(timed(lambda: (freeze(store, "*", "drill", "ops"), until(False))))
                unfreeze(store, "*")
        report(f"a freeze binds three homes, {AGENTS:,} agents, worst of 3", max(seconds) * 1000, "ms", "under 1,000")
