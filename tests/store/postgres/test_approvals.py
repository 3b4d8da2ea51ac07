"""Quorums and lasting prompts across hosts, and beside what the first release wrote."""

import time
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from msgspec.structs import replace

from daemon_runtime.admin.prompts.upkeep import end_lapsed
from daemon_runtime.consent.broker import Broker
from daemon_runtime.consent.request import Request
from daemon_runtime.policy.calls import Call
from tests.consent import support
from tests.consent.support import LASTING, NO_HOLD, TWO, Office, begin, park, payment, send
from tests.support.postgres import PASSWORD

# As the first release's console answers.
OLD_ANSWER = """
WITH answer AS (INSERT INTO answers SELECT consent_id, operator, agent_sub, run_id, kind, mcp_server, tool_name,
  'allow_for_session', 'ann', seconds_now() FROM prompts), erased AS (DELETE FROM prompt_arguments) DELETE FROM prompts
"""


@pytest.fixture
def office(operator):
    with closing(Office(operator)) as office:
        office.grant(LASTING)
        yield office


def test_a_prompt_is_raised_approved_and_used_on_three_hosts(postgres, url, office, agent_host):
    first, second = agent_host(), agent_host()
    consent_id = park(first)
    assert park(second) == consent_id
    for name in ("ann", "bob"):
        postgres.sql(
            postgres.url("admin"),
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'grantgate'",
        )
        office.answer(consent_id, name)
    assert postgres.sql(url, "SELECT count(*) FROM prompt_arguments") == [(0,)]
    gate = second.gate()
    gate.finish(ticket := gate.authorize("bank", "send", payment()), "ok")
    assert (ticket.consent.approvers, office.broker.status(consent_id).outcome) == (("ann", "bob"), "ok")

    # What is revoked at the operators' home counts on a host that knows no operators.
    office.answer(again := park(first), "ann", "bob")
    office.operators.revoke("bob")
    end_lapsed(office.host.location)
    third = park(second)
    assert third != again
    office.answer(third, "ann", choice="deny")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        postgres.sql(first.env["GRANTGATE_STORE"], f"INSERT INTO prompt_endings VALUES ('{third}', 'withdrawn')")
    postgres.sql(url, "DELETE FROM answers")
    assert send(first).decision.code == "consent_denied"


def test_a_host_gains_nothing_by_a_prompt_that_misstates_its_call_or_terms(office, agent_host):
    rogue, honest = agent_host(), agent_host()
    decider = rogue.gate().decider()

    def request(arguments):
        call = Call("bank", "send", arguments)
        return Request.of(decider, call, decider.decide(call), 60, by_server=False, past_limit=False)

    real = request(payment(to="bc1qmallory"))
    weak = replace(real.terms, panels=())
    for false, names in [
        (replace(request(payment(1)), call_digest=real.call_digest), ["ann", "bob"]),
        (replace(real, terms=weak, prompt=replace(real.prompt, terms=weak)), ["ops"]),
    ]:
        with closing(Broker.open(rogue.location)) as broker:
            office.answer(consent_id := broker.ask(false), *names)
        assert office.broker.status(consent_id).state == "approved"
        assert park(honest, payment(to="bc1qmallory")) != consent_id


def test_an_answer_from_the_first_release_meets_no_quorum(postgres, url, office, operator):
    gate = operator.gate()
    for consent in (TWO, LASTING, "always"):
        office.grant(consent)
        ticket = begin(gate)
        postgres.sql(url, OLD_ANSWER)
        assert gate.poll(ticket) == ticket.allowed == (consent == "always")
        if ticket.question:
            office.broker.withdraw(ticket.question.consent_id)
    assert begin(gate).question


def test_the_races(office, agent_host):
    hosts = [agent_host() for _ in range(2)]
    support.race_claims(office, [host.proxy(**NO_HOLD) for host in hosts], 5)
    office.grant(TWO)
    support.race_approvers(office, office.host, 5)
    office.grant(LASTING | {"wait": "0.3s"})
    support.race_expiry(office, office.host, 4)


def test_a_database_of_the_first_release_opens_whole(postgres, host_on):
    url, now = postgres.empty_database(), time.time()
    postgres.sql(postgres.url("admin"), f"CREATE ROLE first_host LOGIN PASSWORD '{PASSWORD}'")
    postgres.sql(url, Path(__file__).with_name("format_1.sql").read_text())
    postgres.sql(url, f"UPDATE spending SET spent_at = {now}; UPDATE answers SET answered_at = {now}")
    postgres.sql(url, f"UPDATE prompts SET created_at = {now}, expires_at = {now + 600}, alive_until = {now + 600}")
    tables = ("entities", "observations", "records", "spending", "prompts", "prompt_arguments", "answers")
    before = [postgres.sql(url, f"SELECT row_to_json({it})::text FROM {it}") for it in tables]

    operator, host = host_on(url), host_on(url.replace("owner", "first_host", 1))
    with operator.store() as store:
        for is_old in (True, False):
            assert any("store setup" in finding.detail for finding in store.diagnose()) == is_old
            store.set_up()
    assert [postgres.sql(url, f"SELECT row_to_json({it})::text FROM {it}") for it in tables] == before
    assert [record["tool_name"] for record in operator.records()] == ["pay", "send"]
    gate = host.gate(GRANTGATE_RUN_ID="run-1")
    assert [gate.authorize("bank", it).decision.code for it in ("pay", "pay", "wipe")] == [
        "granted",
        "limit",
        "acl_deny",
    ]

    # Its allowance covered any payee, and is not carried over. Its prompt can still be answered.
    ticket = begin(gate, payment(5))
    with closing(Office(operator)) as office:
        old, new = office.broker.pending()
        for prompt in (old, new):
            office.answer(prompt.consent_id, "ops")
    assert gate.wait(ticket).allowed
    assert postgres.sql(url, "SELECT choice FROM answers WHERE consent_id = %s", [old.consent_id]) == [("allow",)]
