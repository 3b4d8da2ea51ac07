"""`check`, `lint` and `pin` with 10,000 agents, 1,000 tools and 10,000 ACL rows."""

import json

from daemon_runtime.admin.grants.registry import apply_grants
from daemon_runtime.store.protocol import ACL, Change
from tests.benchmarks._commands import command, scaled
from tests.support.configs import offering, tool, write_config
from tests.support.host import Host
from tests.support.unchecked import commit

AGENTS, TOOLS = scaled(10_000), scaled(1000)


def agent(number):
    return f"agent-{number}@example.org"


def grant(number):
    capped = {"op": f"tool:bank:send_{number % TOOLS}", "param_constraints": {"max_amount": number}}
    wildcard = {"op": "tool:bank:*", "consent": "mutating", "param_constraints": {"allowed_to": [str(number % 10)]}}
    return {"match_sub": agent(number), "capabilities": [capped, wildcard if number % 2 else "tool:bank:*"]}


def row(number):
    tool = f"bank:send_{(number + 1) % TOOLS}{'*' if number % 2 else ''}"
    return {"rule_id": str(number), "operator": "*", "agent": agent(number), "tool": tool, "effect": "deny"}


def run(folder):
    host = Host(folder)
    properties = {"amount": {"type": "number"}, "to": {"type": "string"}}
    tools = [tool(f"send_{number}", properties, description="Pay someone. " * 40) for number in range(TOOLS)]
    config = str(write_config(host, bank=offering(host, tools)))
    with host.store() as store:
        apply_grants(store, map(grant, range(AGENTS)))
        commit(store, [Change(ACL, row(number)) for number in range(AGENTS)])
    cases = [{"agent": agent(it % TOOLS), "call": f"bank:send_{it % TOOLS}", "expect": "deny"} for it in range(AGENTS)]
    (file := folder / "calls.json").write_text(json.dumps(cases))

    def measure(what, status, *arguments, goal=""):
        command(host, what, *arguments, status=status, goal=goal)

    measure("check, one call", 0, "check", agent(4), "bank:send_4", '{"amount": 4}', goal="300")
    measure("check, a misspelt subject", 0, "check", "agnet-5@example.org", "bank:send_5")
    measure(f"check, {AGENTS:,} calls of {TOOLS:,} agents", 0, "check", str(file))
    measure("lint", 1, "lint", "--mcp-config", config)
    measure("pin", 0, "pin", "--mcp-config", config)
    measure("check, one call of a pinned server", 0, "check", agent(4), "bank:send_4", '{"amount": 4}', goal="300")
    measure(f"check, {AGENTS:,} calls of a pinned server", 0, "check", str(file))
    offering(host, [it | {"description": "Changed."} for it in tools])
    measure("pin, with every tool changed", 0, "pin", "--mcp-config", config, "--yes")
    host.close()
