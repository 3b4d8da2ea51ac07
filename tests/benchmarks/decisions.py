"""The pure decision, from 1 to 10,000 capabilities with roles and denies, and for shell commands."""

import statistics
import time

from daemon_runtime.policy.calls import Call, Workspace
from tests.benchmarks._measure import report
from tests.support.host import Host

COMMANDS = [
    "git status --short -- src/file{n}.py",
    "cd src && python3 -m pytest tests/test_{n}.py -q 2>&1 | tail -5",
    'git add -A && git commit -m "Fix case {n}"',
    "NODE_ENV=test timeout 60 python3 run.py --seed {n} > out{n}.log",
]


def median_us(decider, calls):
    """No two calls are alike, so that nothing is answered from a cache of arguments."""
    times = []
    for call in calls:
        started = time.perf_counter()
        decision = decider.decide(call)
        times.append(time.perf_counter() - started)
        assert decision.allowed, decision.reason
    return statistics.median(times) * 1e6


def run(folder):
    for size in (1, 100, 10_000):
        host = Host(folder / str(size))
        capped = [{"op": f"tool:bank:send_{it}", "param_constraints": {"max_amount": 10**6}} for it in range(size)]
        denied = [{"op": f"tool:bank:send_{it}", "param_constraints": {"allowed_to": ["eve"]}} for it in range(size)]
        shell = {"op": "builtin:Bash", "rules": ["git:*", "python3:*", *(f"tool{it}:*" for it in range(size))]}
        asking = {"op": "builtin:Bash", "rules": ["git push:*"], "consent": "always"}
        force = {"op": "builtin:Bash", "rules": ["git push --force:*"]}
        host.apply({"role": "team", "capabilities": [*capped, shell, asking], "deny": [*denied, force]})
        host.grant({"op": "tool:bank:*", "param_constraints": {"pattern_to": "[a-z0-9]+"}}, roles=["team"])
        decider = host.gate().decider()
        calls = [Call("bank", f"send_{it % min(size, 50)}", {"amount": it, "to": f"payee{it}"}) for it in range(20_000)]
        report(f"a tool call, {size:,} capabilities and denies", median_us(decider, calls), "us", "flat")
        workspace = Workspace(str(host.folder / "work"), "/home/heron")
        for command in COMMANDS if size == 10_000 else COMMANDS[:1]:
            lines = (command.format(n=it) for it in range(2000))
            calls = [Call("builtin", "Bash", {"command": it}, kind="builtin", workspace=workspace) for it in lines]
            report(f"{command[:32]}..., {size:,} rules", median_us(decider, calls), "us", "under 200")
        host.close()
