"""An agent that has one grant by its subject and one by its key is one agent, wherever it is looked at."""

import pytest

from tests.support.host import AGENT
from tests.support.keys import Operator

BUDGET = {"op": "tool:bank:send", "limits": [{"sum": "amount", "max": 100, "per": "24h"}]}


@pytest.fixture
def thumbprint(host):
    with Operator() as operator:
        operator.trust(host)
        operator.mint(host)
    return host.gate().decider().policy.identity.thumbprint


def test_the_commands_and_the_gate_agree_on_whose_a_grant_is(host, thumbprint):
    host.grant(BUDGET, sub=None, match_thumbprint=thumbprint)
    (file := host.folder / "grant.yaml").write_text(f"{{match_sub: {AGENT}, capabilities: [retrieve]}}")
    assert [it["mode"] for it in host.json("grant", "apply", file)] == ["enforced"]
    gate = host.gate()
    assert gate.authorize("bank", "send", {"amount": 60}).decision.mode == "enforced"
    assert [it["used"] for grant in host.json("grant", "show", AGENT) for it in grant["usage"]] == [60]
    assert [(it["agent_sub"], it["mode"]) for it in host.json("migrate", "status")] == [(AGENT, "enforced")]
    assert [it["state"] for it in host.json("grant", "revoke", AGENT)] == ["revoked", "revoked"]
    assert gate.authorize("bank", "send", {"amount": 1}).decision.code == "revoked"


def test_naming_a_key_as_the_subject_borrows_nothing(host, thumbprint):
    host.grant("tool:*")
    host.grant("tool:*", sub=None, match_thumbprint=thumbprint)
    assert not host.gate(f"key:{thumbprint}").authorize("bank", "send")
