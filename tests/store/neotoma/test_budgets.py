import time

from daemon_runtime.budget.accounts import Spender
from daemon_runtime.policy.limits import ONE_CALL
from tests.store.neotoma.fake import down
from tests.store.neotoma.shared_budgets import SharedBudgets, bill_of, pay

LIMITED = {"op": "tool:bank:pay", "limits": [{"sum": "amount", "max": 100, "per": "24h"}]}


class TestSharedBudgets(SharedBudgets):
    def test_a_busy_home_seldom_asks_and_gets_all_of_its_budget(self, neotoma, ledgers, sub):
        (here, _), now = ledgers, time.time()
        spent = sum(not here.reserve(Spender(sub), bill_of(1, 500), now).refusal for _ in range(510))
        assert spent == 500 and len(neotoma.sent("/entities/query")) < 30

    def test_a_long_tally_moves_to_a_new_entity_and_is_counted_once(self, neotoma, ledgers, sub):
        (here, there), spender, now = ledgers, Spender(sub), time.time()
        for at in range(105):
            assert not here.reserve(spender, bill_of(1, 500, "24h"), now + 61 * at).refusal
        assert [tally["counts_until"] == "0" for tally in neotoma.snapshots("budget_tally")].count(True) == 1
        assert there.used(spender, bill_of(1, 500, "24h").charges[0].limit, now + 7000) == 105 * ONE_CALL


def test_in_an_outage_only_limits_over_a_time_deny(host, neotoma):
    host.grant(LIMITED, {"op": "tool:bank:read", "limits": [{"calls": 5, "per": "run"}]})
    gate, alone = host.gate(), host.gate(GRANTGATE_SINGLE_HOME="1")
    assert pay(gate, 10).allowed
    neotoma.fault = down
    assert pay(gate, 10).code == "limit_unavailable" and gate.authorize("bank", "read")
    assert pay(alone, 10).allowed
    neotoma.fault = None
    assert pay(gate, 80).allowed and not pay(gate, 1).allowed


def test_an_unreadable_tally_denies(host, neotoma):
    host.grant(LIMITED)
    gate = host.gate()
    assert pay(gate, 10).allowed
    (tally,) = neotoma.snapshots("budget_tally")
    neotoma.put("budget_tally", **tally | {"tally_id": "another", "holder": "another", "spending": "lots"})
    assert "is unreadable" in pay(gate, 10).reason
