import contextlib
import random
import subprocess
import sys
import time
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import Client, StdioServerParameters

from daemon_runtime.budget.accounts import Spender
from daemon_runtime.budget.ledger import TABLES, Ledger
from daemon_runtime.database import LocalDatabase
from daemon_runtime.policy.limits import Bill, Charge, parse_limits, to_units
from daemon_runtime.store.schemas import name_digest
from tests.support.host import AGENT
from tests.support.peers import npm_program
from tests.support.wire import eventually


def budget(*limits, **more):
    return {"op": "tool:bank:send", "limits": list(limits), **more}


def daily(most):
    return {"sum": "amount", "max": most, "per": "24h"}


def pay(gate, amount):
    return gate.authorize("bank", "send", {"amount": amount})


def test_a_sum_is_exact(host):
    host.grant(budget(daily(0.3)))
    gate = host.gate()
    assert [pay(gate, amount).allowed for amount in (0.1, 0.2, 1e-20, 0)] == [True, True, False, True]


def test_a_denial_says_what_is_left_and_when_there_is_more(host):
    host.grant(budget(daily(100)))
    gate = host.gate()
    assert pay(gate, 70)
    assert "30 left, and enough for this call in 24h, at 20" in pay(gate, 40).reason
    assert "this call alone is above the limit" in pay(gate, 101).reason
    assert pay(gate, 30)


@pytest.mark.parametrize("amount", [-1, "5", None, True, 1e-31, 1e41])
def test_an_amount_that_cannot_be_counted_is_denied(host, amount):
    host.grant(budget(daily(100)))
    assert "send `amount` as a number from 0 up" in pay(host.gate(), amount).reason


def test_a_sum_reaches_into_lists(host):
    host.grant(budget({"sum": "items[*].amount", "max": 10, "per": "run"}))
    gate = host.gate()
    orders = [[4, 5], [1, 1], [1]]
    assert [gate.authorize("bank", "send", {"items": [{"amount": n} for n in it]}).allowed for it in orders] == [
        True,
        False,
        True,
    ]


def test_spending_survives_a_restart_and_a_grant_applied_again(host):
    host.grant(budget(daily(100)))
    assert pay(host.gate(), 90)
    host.grant("tool:bank:echo")
    host.grant(budget({"sum": "amount", "max": 120, "per": "12h"}))
    assert "30 left" in pay(host.gate(), 31).reason
    [shown] = host.json("grant", "show", AGENT)
    assert [(it["used"], it["most"]) for it in shown["usage"]] == [(90, 120)]
    assert "30 left" in host.run("check", AGENT, "bank:send", '{"amount": 31}', status=1).stdout
    host.run("check", AGENT, "bank:send", '{"amount": 30}')
    assert pay(host.gate(), 30)


def test_a_limit_per_run_is_shared_within_the_run_alone(host):
    host.grant(budget({"calls": 1.0, "per": "run"}))
    assert [pay(host.gate(GRANTGATE_RUN_ID=run), 1).allowed for run in "aab"] == [True, False, True]


def test_all_limits_are_charged_or_none_and_each_once(host):
    host.grant(budget({"calls": 2, "per": "1h"}, daily(10), {"sum": "amount", "max": 15, "per": "7d"}))
    gate = host.gate()
    assert [pay(gate, amount).allowed for amount in (8, 3, 3, 2, 0)] == [True, False, False, True, False]


def test_a_call_that_was_not_forwarded_spends_nothing(host):
    host.grant(budget(daily(10), param_constraints={"max_amount": 9}))
    gate = host.gate()
    (blocker := host.home.path / "journal").write_text("")
    assert pay(gate, 9).decision.code == "no_record"
    blocker.unlink()
    assert [pay(gate, amount).allowed for amount in (10, 9, 1, 1)] == [False, True, True, False]


def test_a_call_that_failed_at_the_server_stays_spent(host):
    host.grant(budget(daily(10)))
    gate = host.gate()
    gate.finish(pay(gate, 10), "error")
    assert not pay(gate, 1)


def test_shadow_mode_rehearses_without_spending(host):
    host.grant(budget(daily(10)), enforcement="shadow")
    gate = host.gate()
    assert [pay(gate, 10).decision.code for _ in range(2)] == ["granted", "shadow_deny"]
    host.grant(budget(daily(10)))
    assert pay(gate, 10).decision.code == "granted"


def test_a_ledger_that_cannot_be_read_denies(host):
    host.grant(budget(daily(10)), "tool:bank:echo")
    (host.home.path / "budgets.db").write_bytes(b"junk" * 2000)
    gate = host.gate()
    assert pay(gate, 1).decision.code == "limit_unavailable"
    assert gate.authorize("bank", "echo")


def test_the_window_slides_as_a_plain_model_says(host):
    [limit] = parse_limits("op", [{"sum": "amount", "max": 10, "per": "60s"}])
    runs = iter(range(10**6))

    @given(st.lists(st.tuples(st.integers(0, 40), st.decimals(0, 8, places=1), st.booleans()), max_size=10))
    def check(steps):
        spender, now, spent, reservations = Spender(f"agent-{next(runs)}"), 1000, [], []
        for pause, amount, release_first in steps:
            now += pause
            if release_first and reservations:
                ledger.release(spender, reservations.pop(0))
                spent.pop(0)
            used = sum((earlier for at, earlier in spent if at > now - 60), Decimal(0))
            assert ledger.used(spender, limit, now) == to_units(used)
            reservation = ledger.reserve(spender, Bill((Charge(limit, to_units(amount)),)), now)
            assert bool(reservation.refusal) == (used + amount > 10)
            if not reservation.refusal:
                spent.append((now, amount))
                reservations.append(reservation)

    with contextlib.closing(Ledger.open(host.location)) as ledger:
        check()


def test_a_clock_set_back_frees_nothing(host):
    [limit] = parse_limits("op", [{"calls": 1, "per": "1m"}])
    with contextlib.closing(Ledger.open(host.location)) as ledger:
        refusals = [
            ledger.reserve(Spender("a"), Bill((Charge(limit, to_units(1)),)), now).refusal for now in (5000, 1000, 5061)
        ]
    assert list(map(bool, refusals)) == [False, True, False]


SPENDER = """
import os, sys, daemon_runtime
gate = daemon_runtime.Gate()
gate.decider()
print(flush=True)
sys.stdin.read()
log = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
while (ticket := gate.authorize("bank", "send", {"amount": 0.7})).allowed:
    os.write(log, b".")
assert ticket.decision.code == "limit", ticket.reason
"""


def test_racing_processes_never_overspend_though_some_are_killed(host):
    host.grant(budget(daily(350)))
    (log := host.folder / "paid").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        command, env = [sys.executable, "-c", SPENDER, log], host.env | {"AGENT_SUB": AGENT}
        racers = [stack.enter_context(subprocess.Popen(command, env=env, **pipes)) for _ in range(16)]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            racer.stdin.close()
        killed = random.Random(1).sample(racers, 6)
        for number, racer in enumerate(killed, 1):
            eventually(lambda number=number: log.stat().st_size >= 40 * number)
            racer.kill()
        assert [racer.wait() for racer in racers if racer not in killed] == [0] * 10
    recorded = sum(record["result"] == "allowed" for record in host.records())
    # A process that is killed between reserving and paying leaves its reservation spent.
    assert 500 - len(killed) <= log.stat().st_size <= recorded <= 500


@pytest.mark.anyio
async def test_the_real_filesystem_server_cannot_be_led_outside(host, tmp_path):
    root = tmp_path / "root"
    for name in ("data", "data-private", "secret"):
        (root / name).mkdir(parents=True)
        (root / name / "note").write_text(name)
    (root / "data/link").symlink_to(root / "secret")
    # The server's twin of a name in the other Unicode normal form must not lead outside either.
    (root / "data/caf\u00e9").symlink_to(root / "secret")
    host.grant({"op": "tool:files:*", "param_constraints": {"paths_path": [str(root / "data")]}})
    command = host.proxy_command(npm_program("mcp-server-filesystem"), str(root), name="files")
    async with Client(
        StdioServerParameters(command=command[0], args=command[1:], env=host.env | {"AGENT_SUB": AGENT})
    ) as client:
        assert (await client.call_tool("read_text_file", {"path": f"{root}/data/note"})).content[0].text == "data"
        for path in ("data/../secret/note", "data/link/note", "data-private/note", "data/cafe\u0301/note"):
            for tool, more in (("read_text_file", {}), ("write_file", {"content": "x"})):
                result = await client.call_tool(tool, {"path": f"{root}/{path}", **more})
                assert result.content[0].text.startswith("grantgate denied"), (path, result)
        assert "absolute path" in (await client.call_tool("read_text_file", {"path": "secret/note"})).content[0].text
    assert (root / "secret/note").read_text() == "secret"


def spent(host):
    return [it["used"] for grant in host.json("grant", "show", AGENT) for it in grant["usage"]]


def test_each_tier_has_its_own_count(host):
    free = budget(daily(20), param_constraints={"max_amount": 10})
    asking = budget(daily(9000), param_constraints={"min_amount": 11}, consent="always")
    host.grant(free, asking)
    host.put("acl_rule", rule_id="1", operator="*", agent="*", tool="send", effect="pre_approve")
    gate = host.gate()
    assert [pay(gate, amount).allowed for amount in (5000, 5, 10, 10, 4000, 11)] == [
        True,
        True,
        True,
        False,
        True,
        False,
    ]
    assert spent(host) == [15, 9000]
    # An edit of one tier leaves the other's count alone, and never lowers its own.
    host.grant(free, asking | {"param_constraints": {"min_amount": 12}})
    assert spent(host) == [15, 9015]


@pytest.mark.parametrize("ops", [("tool:bank:*", "tool:bank:send"), ("tool:bank:send", "tool:*")], ids=" to ".join)
def test_moving_a_limit_to_another_op_or_alias_resets_nothing(host, ops):
    host.grant(budget(daily(100), op=ops[0]))
    assert pay(host.gate(), 90)
    host.grant(budget(daily(100) | {"sum": "amount_sats"}, op=ops[1], param_constraints={"max_amount": 50}))
    assert "10 left" in pay(host.gate(), 11).reason


def test_a_wildcards_limit_counts_the_tools_that_inherit_it(host):
    host.grant(budget({"calls": 2, "per": "1h"}, op="tool:bank:*"), budget(daily(5)), budget(op="tool:bank:list"))
    gate = host.gate()
    assert [gate.authorize("bank", "list").allowed for _ in range(3)] == [True] * 3
    assert [pay(gate, 1).allowed, gate.authorize("bank", "echo").allowed, pay(gate, 1).allowed] == [True, True, False]


@pytest.mark.parametrize(("shared", "verdicts"), [(True, [True, False, True]), (False, [True, True, False])])
def test_a_roles_budget_is_each_agents_unless_it_is_shared(host, shared, verdicts):
    host.apply({"role": "payers", "capabilities": [budget(daily(100) | {"shared": shared})]})
    for sub in ("heron", "egret"):
        host.grant(sub=sub, roles=["payers"])
    assert [pay(host.gate(sub), n).allowed for sub, n in (("heron", 60), ("egret", 70), ("egret", 40))] == verdicts


def test_a_limit_on_commands_counts_each_of_a_line(host):
    pushes = {"op": "builtin:Bash", "rules": ["git push:*"], "limits": [{"calls": 2, "per": "1h"}]}
    host.grant({"op": "builtin:Bash", "rules": ["git:*"], "limits": [{"calls": 9, "per": "1h"}]}, pushes)
    gate = host.gate()
    lines = ["git status; git log", "git push; git push; git push", "git push && git  push", "git push", "git log"]
    tickets = [gate.authorize("builtin", "Bash", {"command": line}, kind="builtin") for line in lines]
    assert [ticket.allowed for ticket in tickets] == [True, False, True, False, True]
    assert spent(host) == [5, 2]


def test_spending_of_the_first_release_still_counts(host):
    host.grant(budget(daily(100)))
    account = name_digest(AGENT, "tool:bank:send", "`amount`", "*", "")
    with contextlib.closing(LocalDatabase(host.home, "budgets.db", TABLES)) as old, old.transaction() as execute:
        execute("INSERT INTO spending VALUES (?, 1, ?, '0', ?)", (account, time.time(), str(to_units(90))))
    assert "10 left" in pay(host.gate(), 11).reason
