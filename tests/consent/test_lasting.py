"""Prompts that outlive their call."""

import sqlite3
from contextlib import closing

import pytest

from daemon_runtime.admin.freeze import freeze
from daemon_runtime.admin.grants.registry import set_status
from daemon_runtime.admin.prompts.answering import end_answer
from daemon_runtime.audit.held import record_abandoned
from daemon_runtime.consent.prompt import MayNotAnswer, NoSuchPrompt
from daemon_runtime.policy.calls import Call
from tests.consent.support import LASTING, NO_HOLD, begin, park, payment, race_claims, race_expiry, send
from tests.support.host import AGENT
from tests.support.wire import eventually


def age(host, hours):
    with closing(sqlite3.connect(host.home.path / "consent.db")) as database, database:
        for table in ("prompts", "prompt_terms"):
            database.execute(
                f"UPDATE {table} SET created_at = created_at - ?1, expires_at = expires_at - ?1", [hours * 3600]
            )


def test_an_approval_works_once_in_any_run_for_that_very_call(host, office):
    office.grant(LASTING)
    host.grant({"op": "tool:bank:send", "consent": LASTING}, sub="wren@example.org")
    first = send(host, payment(memo="wrenfeather"), GRANTGATE_RUN_ID="run-1")
    consent_id = first.consent.consent_id
    assert "is pending" in first.reason and "send it again later" in first.reason
    assert park(host, dict(reversed(payment(memo="wrenfeather").items()))) == consent_id
    [status] = office.broker.of_run("run-1")
    assert (status.state, len(status.left_by)) == ("pending", 2)
    office.answer(consent_id, "ann", "bob")
    assert b"wrenfeather" not in (host.home.path / "consent.db").read_bytes()

    same = payment(memo="wrenfeather")
    others = [send(host, same | change) for change in ({"to": "bc1qbob"}, {"amount_sats": 4999}, {"more": None})]
    others += [send(host, same, OPERATOR_ID="lead"), send(host, same, sub="wren@example.org")]
    assert {it.decision.code for it in others} == {"consent_pending"}
    gate = host.gate(**NO_HOLD)
    gate.finish(ran := gate.authorize("bank", "send", same), "ok")
    assert (ran.allowed, ran.consent.approvers) == (True, ("ann", "bob"))
    assert park(host, same) != consent_id
    status = office.broker.status(consent_id)
    assert (status.state, status.call_id, status.decision, status.outcome) == ("used", ran.call_id, "allowed", "ok")


def test_a_masked_argument_is_part_of_the_call(host, office):
    office.grant(LASTING)
    office.answer(park(host, payment(password="hunter2")), "ann", "bob")
    assert not send(host, payment(password="hunter3"))
    assert send(host, payment(password="hunter2"))


def test_a_command_is_approved_for_its_folder(host, office):
    host.grant({"op": "builtin:Bash", "consent": LASTING})
    gate = host.gate(**NO_HOLD)

    def run_in(folder):
        return gate.wait(gate.begin(Call("builtin", "Bash", {"command": "make clean"}, kind="builtin", cwd=folder)))

    office.answer(run_in("/srv/a").consent.consent_id, "ann", "bob")
    assert [run_in(folder).allowed for folder in ("/srv/b", "/srv/a")] == [False, True]


def test_of_two_held_twins_one_runs(host, office):
    office.grant(LASTING)
    gate = host.gate()
    twins = begin(gate), begin(gate)
    [prompt] = office.broker.pending()
    office.answer(prompt.consent_id, "ann", "bob")
    assert [gate.wait(it).decision.code for it in twins] == ["approved", "consent_used"]
    assert office.broker.pending() == []


def test_a_cancelled_call_leaves_its_prompt(host, office):
    office.grant(LASTING)
    gate = host.gate()
    gate.withdraw(ticket := begin(gate))
    assert ticket.decision.code == "consent_pending"
    office.answer(ticket.consent.consent_id, "ann", "bob")
    assert send(host)


def test_a_denial_stands_until_an_operator_lifts_it(host, office):
    office.grant(LASTING)
    office.answer(consent_id := park(host), "cy", choice="deny")
    assert [send(host).decision.code for _ in range(2)] == ["consent_denied"] * 2
    with pytest.raises(MayNotAnswer):
        end_answer(office.broker, consent_id, "anyone")
    end_answer(office.broker, consent_id, office.operators.find("cy"))
    assert park(host) != consent_id


@pytest.mark.parametrize("is_approved", [False, True])
def test_nothing_outlives_the_wait(host, office, is_approved):
    office.grant(LASTING)
    consent_id = park(host, payment(memo="wrenfeather"))
    office.answer(consent_id, *(["ann", "bob"] if is_approved else ["ann"]))
    age(host, 12)
    assert office.broker.status(consent_id).state == "expired"
    if not is_approved:
        with pytest.raises(NoSuchPrompt):
            office.answer(consent_id, "bob")
    assert b"wrenfeather" not in (host.home.path / "consent.db").read_bytes()
    assert park(host, payment(memo="wrenfeather")) != consent_id


@pytest.mark.parametrize("terms", [{"quorum": 3}, {"approvers": ["ann", "cy"]}, {"wait": "1h"}])
def test_it_is_checked_against_the_terms_of_its_use(host, office, terms):
    office.grant(LASTING)
    office.answer(consent_id := park(host), "ann", "bob")
    age(host, 2)
    office.grant(LASTING | terms)
    assert park(host) != consent_id


def test_a_stopped_agents_prompts_and_approvals_end_for_good(host, office):
    office.grant(LASTING)
    office.answer(park(host), "ann", "bob")
    park(host, payment(1))
    with host.store() as store:
        set_status(store, AGENT, "suspended", "test")
        set_status(store, AGENT, "active", "test")
        assert office.broker.pending() == []
        ticket = begin(gate := host.gate())
        assert not gate.poll(ticket)
        freeze(store, "*", "test", "ops")
    assert gate.poll(ticket) and ticket.decision.code == "frozen"
    assert office.broker.pending() == []


def test_lasting_prompts_leave_room_for_held_calls(host, office):
    host.grant({"op": "tool:bank:send", "consent": LASTING}, {"op": "tool:bank:wipe", "consent": "always"})
    gate = host.gate()
    assert all(begin(gate, payment(amount)).question for amount in range(17))
    assert begin(gate, tool="wipe").question


def test_foreseeing_a_call_claims_nothing(host, office):
    office.grant(LASTING | {"unless": {"max_amount_sats": 10}})
    gate = host.gate(**NO_HOLD)
    assert gate.foresee(Call("bank", "send", payment(5))) is None
    office.answer(gate.foresee(Call("bank", "send", payment())), "ann", "bob")
    assert gate.foresee(Call("bank", "send", payment())) is None
    assert send(host)
    assert [record["decision"] for record in host.records()] == ["consent_pending", "approved"]


def test_a_killed_process_leaves_a_record_and_its_lasting_prompt(host, office):
    office.grant(LASTING)
    wire = host.proxy()
    wire.start_call("send", payment())
    [prompt] = eventually(office.broker.pending)
    wire.request("ping")
    record_abandoned(host.home)
    assert host.records() == []
    wire.process.kill()
    wire.process.wait()
    for _ in range(2):
        record_abandoned(host.home)
    [record] = host.records()
    assert (record["result"], record["decision"]) == ("denied", "consent_abandoned")
    office.answer(record["consent_id"], "ann", "bob")
    assert send(host).consent.consent_id == prompt.consent_id
    record_abandoned(host.home)
    assert [record["result"] for record in host.records()] == ["denied", "allowed"]


def test_a_process_killed_just_after_its_record_leaves_no_second(host, office):
    office.grant(LASTING)
    ticket = begin(gate := host.gate())
    [draft] = host.home.path.glob(".held/*")
    kept = draft.read_bytes()
    office.answer(ticket.question.consent_id, "ann", "bob")
    gate.wait(ticket)
    draft.write_bytes(kept)
    record_abandoned(host.home)
    assert [record["decision"] for record in host.records()] == ["approved"]
    assert not draft.exists()


def test_approval_races_expiry(host, office):
    office.grant(LASTING | {"wait": "0.3s"})
    race_expiry(office, host, 5)


def test_processes_race_for_one_approval(host, office):
    office.grant(LASTING)
    race_claims(office, [host.proxy(**NO_HOLD) for _ in range(2)], 8)
