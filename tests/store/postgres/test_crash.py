"""Lasting prompts outlive a crash, which empties the tables that hold their arguments."""

import json
from contextlib import closing

import psycopg
import pytest

from daemon_runtime.consent.broker import Broker
from tests.consent.support import LASTING, Office, park, payment, send
from tests.support.wire import eventually

# What recovery does to unlogged tables.
EMPTIED = "TRUNCATE prompts, prompt_arguments"


@pytest.fixture
def office(operator):
    with closing(Office(operator)) as office:
        office.grant(LASTING)
        yield office


def holds_payee(host):
    return b"bc1qalice" in (host.home.path / "consent.db").read_bytes()


def test_the_home_that_raised_it_puts_it_back_with_its_approvals(postgres, office, agent_host):
    consent_id = park(host := agent_host())
    office.answer(consent_id, "ann")
    with postgres.down():
        pass
    host.gate()  # It starts the home's worker.
    [prompt] = eventually(office.broker.pending)
    assert (prompt.consent_id, prompt.approvers) == (consent_id, ("ann",))
    assert json.loads(office.broker.arguments(consent_id)) == payment()
    assert holds_payee(host)
    office.answer(consent_id, "bob")
    assert send(host).consent.approvers == ("ann", "bob")
    with closing(Broker.open(host.location)) as broker:
        assert broker.pending() == []
    assert not holds_payee(host)


def test_one_that_is_withdrawn_or_sent_elsewhere_meanwhile_stays_away(postgres, url, office, agent_host):
    host = agent_host()
    host.run("sync")
    with host.home.locked("worker"):
        withdrawn, moved = (park(host, payment(amount)) for amount in (1, 2))
        postgres.sql(url, EMPTIED)
        assert office.broker.withdraw(withdrawn)
        anew = park(agent_host(), payment(2))
        with closing(Broker.open(host.location)) as broker:
            assert [it.consent_id for it in broker.pending()] == [anew] != [moved]


@pytest.mark.parametrize(("tool", "arguments"), [("'list'", payment()), ("tool_name", payment(to="bc1qbob"))])
def test_a_host_can_put_back_no_other_call(postgres, office, agent_host, tool, arguments):
    consent_id = park(host := agent_host())
    swap = f"""
    DELETE FROM prompt_arguments; DELETE FROM prompts;
    INSERT INTO prompts SELECT consent_id, operator, agent_sub, run_id, kind, mcp_server, {tool}, asked_by,
      created_at, expires_at, '', 0, expires_at FROM prompt_terms;
    INSERT INTO prompt_arguments VALUES ('{consent_id}', '{json.dumps(arguments, separators=(",", ":"))}')"""
    with pytest.raises(psycopg.errors.RaiseException, match="cannot be replaced"):
        postgres.sql(host.env["GRANTGATE_STORE"], swap)
