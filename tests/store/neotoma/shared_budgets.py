"""Budgets that several homes share through Neotoma. `host` and `other` are two homes that follow one store."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from daemon_runtime.budget.accounts import Spender
from daemon_runtime.budget.ledger import Ledger
from daemon_runtime.policy.limits import ONE_CALL, Bill, Charge, parse_limits
from daemon_runtime.sync.refresh import refresh
from tests.support.host import Host


def bill_of(amount, most=100, per="1h"):
    (limit,) = parse_limits("tool:bank:pay", [{"sum": "amount", "max": most, "per": per}])
    return Bill((Charge(limit, amount * ONE_CALL),))


def pay(gate, amount):
    return gate.authorize("bank", "pay", {"amount": amount}).decision


class SharedBudgets:
    @pytest.fixture
    def other(self, host, store, tmp_path):
        other = Host(tmp_path / "other", **{name: it for name, it in host.env.items() if name.startswith("NEOTOMA")})
        with other.home.locked("worker"):
            yield other
        other.close()

    @pytest.fixture
    def sub(self):
        return f"heron{os.urandom(6).hex()}@example.org"

    @pytest.fixture
    def ledgers(self, host, other):
        with closing(Ledger.open(host.location)) as here, closing(Ledger.open(other.location)) as there:
            yield here, there

    def gates(self, host, other, sub, *capabilities):
        host.grant(*capabilities, sub=sub)
        with other.store() as store:
            refresh(store)
        return host.gate(sub), other.gate(sub)

    def test_two_homes_have_one_budget(self, host, other, sub):
        entry = {"op": "tool:bank:pay", "limits": [{"sum": "amount", "max": 100, "per": "24h"}]}
        here, there = self.gates(host, other, sub, entry)
        assert pay(here, 60).allowed
        denied = pay(there, 60)
        assert denied.code == "limit" and "40 left" in denied.reason
        assert [pay(gate, amount).allowed for gate, amount in ((there, 30), (here, 11), (here, 10), (there, 1))] == [
            True, False, True, False,
        ]  # fmt: skip

    def test_a_tier_counts_only_its_own_calls_on_another_home_too(self, host, other, sub):
        def tier(constraints, most):
            limits = [{"sum": "amount", "max": most, "per": "24h"}]
            return {"op": "tool:bank:pay", "param_constraints": constraints, "limits": limits}

        here, there = self.gates(host, other, sub, tier({"max_amount": 10}, 20), tier({"min_amount": 11}, 6000))
        assert pay(here, 5000).allowed and pay(here, 10).allowed
        assert [pay(there, amount).allowed for amount in (10, 1, 1001, 1000)] == [True, False, False, True]

    def test_homes_that_race_never_pass_the_limit(self, ledgers, sub):
        def spend(ledger):
            return sum(not ledger.reserve(Spender(sub), bill_of(1), time.time()).refusal for _ in range(40))

        with ThreadPoolExecutor(4) as pool:
            spent = sum(pool.map(spend, [*ledgers, *ledgers]))
        # Each home may hold back a twentieth.
        assert 90 <= spent <= 100

    def test_spending_leaves_the_window_on_the_other_home_too(self, ledgers, sub):
        (here, there), spender, now = ledgers, Spender(sub), time.time()
        assert not here.reserve(spender, bill_of(70), now).refusal
        assert not here.reserve(spender, bill_of(30), now + 1800).refusal
        limit = bill_of(1).charges[0].limit
        assert [there.used(spender, limit, now + at) // ONE_CALL for at in (1801, 3800, 5500)] == [100, 30, 0]

    def test_what_is_released_is_free_for_the_other_home(self, ledgers, sub):
        (here, there), spender = ledgers, Spender(sub)
        here.release(spender, here.reserve(spender, bill_of(100), time.time()))
        assert not there.reserve(spender, bill_of(100), time.time()).refusal
        assert here.other_homes(time.time()) >= 1
        assert here.reserve(spender, bill_of(1), time.time()).refusal
