"""Who may answer, and how many it takes."""

import pytest

from daemon_runtime.admin.acl import put_row
from daemon_runtime.admin.prompts.answering import answer_prompt
from daemon_runtime.base.errors import InputError
from daemon_runtime.consent.prompt import AlreadyAnswered, MayNotAnswer
from tests.consent.support import TWO, begin, payment, race_approvers
from tests.support.host import AGENT


def held(host, office, consent=TWO, arguments=None):
    office.grant(consent)
    gate = host.gate()
    ticket = begin(gate, arguments)
    return gate, ticket, ticket.question.consent_id


def test_it_takes_two_different_approvers_and_the_record_names_both(host, office):
    gate, ticket, consent_id = held(host, office)
    office.answer(consent_id, "ann")
    with pytest.raises(AlreadyAnswered, match="ann has approved already"):
        office.answer(consent_id, "ann")
    with pytest.raises(MayNotAnswer, match="ops cannot approve"):
        office.answer(consent_id, "ops")
    with pytest.raises(MayNotAnswer, match="GRANTGATE_OPERATOR_TOKEN"):
        answer_prompt(office.broker, host.location, office.broker.find(consent_id), "allow", "bob")
    with pytest.raises(InputError, match="cannot be allowed for the session"):
        office.answer(consent_id, "bob", choice="allow_for_session")
    with pytest.raises(MayNotAnswer, match="forever"):
        office.answer(consent_id, "bob", choice="deny_forever")
    assert not gate.poll(ticket)
    office.answer(consent_id, "bob")
    assert gate.wait(ticket).allowed
    [record] = host.records()
    assert (record["approvers"], record["consent_by"], record["consent_id"]) == (["ann", "bob"], "ann, bob", consent_id)


@pytest.mark.parametrize("name", ["ann", "cy", "ops"])
def test_any_approver_or_the_agents_operator_can_deny(host, office, name):
    gate, ticket, consent_id = held(host, office)
    office.answer(consent_id, "ann")
    office.answer(consent_id, name, choice="deny")
    assert (gate.wait(ticket).decision.code, ticket.consent.by) == ("consent_denied", name)


def test_a_quorum_without_names_is_of_the_agents_operators_each_counted_once(host, office):
    office.tokens |= {name: office.operators.add(name, ["heron@*"]) for name in ("Ops", "lead")}
    gate, ticket, consent_id = held(host, office, {"quorum": 2})
    office.answer(consent_id, "ops")
    with pytest.raises(AlreadyAnswered):
        office.answer(consent_id, "Ops")
    with pytest.raises(MayNotAnswer, match="another operator's"):
        office.answer(consent_id, "ann")
    office.answer(consent_id, "lead")
    assert gate.wait(ticket).consent.approvers == ("ops", "lead")


def test_each_entry_that_asks_needs_its_own_panel(host, office):
    large = {"param_constraints": {"min_amount_sats": 1000}, "consent": {"approvers": ["cy"]}}
    host.grant({"op": "tool:bank:send", "consent": TWO}, {"op": "tool:bank:send", **large})
    ticket = begin(gate := host.gate())
    office.answer(ticket.question.consent_id, "ann", "bob")
    assert not gate.poll(ticket)
    office.answer(ticket.question.consent_id, "cy")
    assert gate.wait(ticket).allowed


@pytest.mark.parametrize("is_complete", [False, True])
def test_a_quorum_that_was_raised_asks_anew(host, office, is_complete):
    gate, ticket, consent_id = held(host, office)
    office.answer(consent_id, *(["ann", "bob"] if is_complete else ["ann"]))
    office.grant(TWO | {"quorum": 3})
    assert not gate.poll(ticket)
    [prompt] = office.broker.pending()
    assert (prompt.panels[0].quorum, office.broker.status(consent_id).state) == (3, "withdrawn")
    office.answer(prompt.consent_id, "ann", "bob", "cy")
    assert gate.wait(ticket).allowed


def test_a_plain_answer_does_not_count_once_approvers_are_named(host, office):
    gate, ticket, consent_id = held(host, office, "always")
    office.broker.answer(consent_id, "allow", "ann")
    office.grant({"approvers": ["ann"]})
    assert not gate.poll(ticket)


@pytest.mark.parametrize("is_complete", [False, True])
@pytest.mark.parametrize("new_token", [False, True])
def test_an_approver_who_lost_its_rights_no_longer_counts(host, office, is_complete, new_token):
    gate, ticket, consent_id = held(host, office)
    office.answer(consent_id, *(["ann", "bob"] if is_complete else ["ann"]))
    office.operators.add("ann", replace=True) if new_token else office.operators.revoke("ann")
    if not is_complete:
        office.answer(consent_id, "bob")
    assert not gate.poll(ticket)
    office.answer(ticket.question.consent_id, *(["bob", "cy"] if is_complete else ["cy"]))
    assert gate.wait(ticket).consent.approvers == ("bob", "cy")


def test_a_cap_that_was_lowered_beats_the_approval_and_the_approvers_are_told(host, office):
    gate, ticket, consent_id = held(host, office)
    office.answer(consent_id, "ann", "bob")
    office.grant(TWO, param_constraints={"max_amount_sats": 10})
    assert gate.wait(ticket).decision.code == "constraint"
    status = office.broker.status(consent_id)
    assert (status.state, status.call_id, status.decision) == ("used", ticket.call_id, "constraint")


def test_neither_an_acl_row_nor_one_answer_confirms_what_the_server_asks(host, office):
    with host.store() as store:
        put_row(store, "*", AGENT, "bank:send", "pre_approve", "ops")
    gate, large, consent_id = held(host, office, TWO | {"unless": {"max_amount_sats": 100}, "wait": "1h"})
    office.answer(consent_id, "ann", "bob")
    gate.confirm(gate.wait(large))
    assert large.confirmed and large.question is None

    small = begin(gate, payment(5))
    assert small.allowed
    gate.confirm(small)
    assert not small.question.lasts
    office.answer(small.question.consent_id, "ann")
    assert not gate.poll(small) and not small.confirmed
    office.answer(small.question.consent_id, "cy")
    assert gate.wait(small).confirmed
    assert host.records()[-1]["approvers"] == ["ann", "cy"]

    office.operators.revoke("bob")
    assert gate.begin(large.call, continues=large).question
    gate.confirm(large)
    assert large.question and not large.confirmed


def test_an_approval_passes_a_limit_only_if_the_prompt_said_that_it_was_used_up(host, office):
    office.grant(TWO, limits=[{"sum": "amount_sats", "max": 6000, "per": "24h", "then": "ask"}])
    gate = host.gate()
    first, second = begin(gate), begin(gate)
    for ticket in (first, second):
        office.answer(ticket.question.consent_id, "ann", "bob")
    assert gate.wait(first).allowed and not gate.poll(second)
    [prompt] = office.broker.pending()
    assert "1000 left" in prompt.terms.why[-1]
    office.answer(prompt.consent_id, "ann", "bob")
    assert gate.wait(second).allowed


def test_nobody_is_asked_about_a_call_that_is_over_budget(host, office):
    office.grant(TWO, limits=[{"sum": "amount_sats", "max": 100, "per": "24h"}])
    assert begin(host.gate()).decision.code == "limit"
    assert office.broker.pending() == []


def test_approvers_who_answer_at_once(host, office):
    office.grant(TWO)
    race_approvers(office, host, 8)
