"""What a prompt shows, and what allowing it for the session covers."""

import json

import pytest

from daemon_runtime.admin.prompts.display import detail_fields, prompt_fields
from daemon_runtime.admin.prompts.upkeep import end_lapsed
from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.calls import Call
from tests.consent.support import begin, payment


def allow_for_session(office, gate, arguments, tool="send"):
    ticket = begin(gate, arguments, tool)
    office.answer(consent_id := ticket.question.consent_id, "ops", choice="allow_for_session")
    assert gate.wait(ticket).allowed
    return consent_id


def is_covered(gate, arguments, tool="send"):
    gate.withdraw(ticket := begin(gate, arguments, tool))
    return ticket.allowed


def test_no_payee_amount_or_checked_argument_is_masked(host, office):
    office.grant("always", param_constraints={"allowed_vault.secret": ["ops-vault"]})
    plain = {"token_amount": 7, "to_token_account": "9xQeWvG816bUx9EP", "recipient_key": "02a1633cafcc01ebfb6d78e39f"}
    plain |= {"to_card_number": "4111111111111111", "vault": {"secret": "ops-vault"}}
    secrets = {"password": "hunter2", "recipient_api_key": "hunter2"}
    consent_id = begin(host.gate(), plain | secrets).question.consent_id
    assert json.loads(office.broker.arguments(consent_id)) == plain | dict.fromkeys(secrets, "[redacted]")


def test_it_says_why_it_asks_what_is_left_by_now_and_what_a_session_would_cover(host, office):
    office.grant({"unless": {"max_amount_sats": 1000}}, limits=[{"sum": "amount_sats", "max": 9000, "per": "24h"}])
    gate = host.gate()
    prompt = office.broker.find(begin(gate).question.consent_id)
    assert begin(gate, payment(700)).allowed
    assert "`amount_sats` exceeds the maximum of 1000" in prompt_fields(prompt)["why"][0]
    assert detail_fields(prompt, payment(), host.location) == {
        "budgets": ["8300 left of 9000 `amount_sats` per 24h"],
        "session_covers": "later calls in this run with the same `to`, `amount_sats` up to 5000,"
        " and nothing else but notes, for up to an hour",
    }


def test_a_reason_quotes_no_argument(host, office):
    office.grant({"unless": {"json_schema": {"properties": {"to": {"enum": ["bc1qbob"]}}}}})
    prompt = office.broker.find(begin(host.gate()).question.consent_id)
    assert "json_schema" in prompt.terms.why[0] and "bc1qalice" not in str(prompt_fields(prompt))


def test_an_allowance_covers_no_other_payee_and_no_larger_amount(host, office):
    office.grant("always")
    gate, given = host.gate(), payment(2000, note="rent", ledger=7, legs=[{"who": "x", "amount": 1.5}])
    consent_id = allow_for_session(office, gate, given)
    for change in ({}, {"amount_sats": 1999, "note": "food"}, {"legs": [{"amount": 1, "who": "x"}]}):
        assert is_covered(gate, given | change), change
    record = host.records()[-1]
    assert (record["decision"], record["consent"], record["consent_id"]) == ("allowance", "session", consent_id)
    for change in (
        *({"amount_sats": it} for it in (2001, "2000", -1, 0, None, True, [1])),
        *({name: "bc1qbob"} for name in ("to", "To", "memo", "anything")),
        {"amount": 100000},
        {"ledger": 6},
        {"note": {"to": "bc1qbob"}},
        {"legs": [{"who": "y", "amount": 1}]},
        {"legs": [{"who": "x", "amount": 1.51}]},
        {"legs": given["legs"] * 2},
    ):
        assert not is_covered(gate, given | change), change


def test_for_a_tool_that_seems_to_move_nothing_only_its_content_may_differ(host, office):
    host.grant({"op": "tool:bank:tag", "consent": {"unless": {"allowed_branch": ["dev"]}}})
    allow_for_session(office, gate := host.gate(), given := {"branch": "next", "who": "a", "content": "x"}, "tag")
    assert is_covered(gate, given | {"content": "y", "note": "z", "limit": 5}, "tag")
    for change in ({"branch": "main"}, {"who": "b"}, {"n": 5}, {"amount": 5}, {"content": {"who": "b"}}):
        assert not is_covered(gate, given | change, "tag"), change


def test_for_a_built_in_it_binds_the_command_and_no_text(host, office):
    host.grant(*({"op": f"builtin:{name}", "consent": "always"} for name in ("Bash", "WebSearch")))
    gate = host.gate()

    def ask(name, **arguments):
        return gate.begin(Call("builtin", name, arguments, kind="builtin"))

    for ticket in (ask("Bash", command="make", timeout=5), ask("WebSearch", query="a", allowed_domains=["a.example"])):
        office.answer(ticket.question.consent_id, "ops", choice="allow_for_session")
    assert ask("Bash", command="make", timeout=9).allowed and ask("WebSearch", query="b").allowed
    assert not ask("Bash", command="make install").allowed


@pytest.mark.parametrize(
    ("tool", "name", "given", "later", "covered"),
    [
        ("send_message", "text", "hello", "goodbye", True),
        ("send_message", "text", "hello", '{"to": "bc1qbob"}', False),
        ("sign_message", "message", "hello", "goodbye", False),
        ("post", "body", '{"to": "bc1qalice"}', '{"to": "bc1qbob"}', False),
        ("post", "data", "to=bc1qalice&n=1", "to=bc1qbob&n=1", False),
    ],
)
def test_only_a_letters_text_may_differ(host, office, tool, name, given, later, covered):
    host.grant({"op": "tool:*", "consent": "always"})
    allow_for_session(office, gate := host.gate(), {name: given}, tool)
    assert is_covered(gate, {name: later}, tool) == covered


def test_an_allowance_passes_no_limit_and_yields_to_new_terms(host, office):
    limits = [{"sum": "amount_sats", "max": 5500, "per": "24h", "then": "ask"}]
    office.grant("always", limits=limits)
    allow_for_session(office, gate := host.gate(), payment())
    assert [is_covered(gate, payment(amount)) for amount in (501, 1)] == [False, True]
    for consent in ({"session": False}, {"approvers": ["ops"]}):
        office.grant(consent, limits=limits)
        assert not is_covered(gate, payment(1))


@pytest.mark.parametrize(
    ("consent", "more"), [({"session": False}, {}), ("always", {"card_number": "4111111111111111"})]
)
def test_it_is_not_offered_where_the_grant_says_so_or_the_payee_may_be_hidden(host, office, consent, more):
    office.grant(consent)
    prompt = office.broker.find(begin(host.gate(), payment(**more)).question.consent_id)
    assert "allow_for_session" not in prompt_fields(prompt)["decisions"]
    with pytest.raises(InputError):
        office.answer(prompt.consent_id, "ops", choice="allow_for_session")
    assert office.broker.pending() == [prompt]


def test_it_can_be_ended_and_dies_with_its_operators_rights(host, office):
    office.grant("always")
    gate = host.gate()
    assert office.broker.end_allowance(allow_for_session(office, gate, payment()))
    assert not is_covered(gate, payment())
    allow_for_session(office, gate, payment())
    assert [it.by for it in office.broker.allowances()] == ["ops"]
    office.operators.revoke("ops")
    assert not is_covered(gate, payment())
    end_lapsed(host.location)
    office.operators.add("ops")
    assert office.broker.allowances() == []
