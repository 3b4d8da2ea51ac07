"""Whatever is lost of a home, no call gets through that was denied, asked about or charged before."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from daemon_runtime.admin.operators import Operators
from daemon_runtime.base.errors import StoreError
from daemon_runtime.policy.calls import Call
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import locate
from tests.home.support import HARMS, TWO_PAYMENTS, call, problems, remove, revoke, run_once, stored_tools
from tests.support.wire import eventually


def empty(folder):
    remove(folder)
    folder.mkdir()


HOME_LOSSES = {"removed": remove, "moved": lambda path: path.rename(path.with_name("away")), "emptied": empty}


@pytest.mark.parametrize("lose", HOME_LOSSES.values(), ids=HOME_LOSSES)
@pytest.mark.parametrize("keeps_outer_manifest", [True, False])
def test_a_running_gate_never_takes_a_lost_home_for_a_new_one(host, lose, keeps_outer_manifest):
    host.grant("tool:bank:echo")
    gate = host.gate()
    assert call(gate, "wipe") == "not_granted"
    if not keeps_outer_manifest:
        (host.folder / ".home.grantgate").unlink()
    lose(host.home.path)
    eventually(lambda: call(gate, "wipe") == "no_policy")
    assert "grantgate home restore" in gate.authorize("bank", "echo").reason
    assert not (host.home.path / "store.db").exists()


@pytest.mark.parametrize("lose", HOME_LOSSES.values(), ids=HOME_LOSSES)
def test_a_home_that_is_lost_between_runs_denies_until_it_is_reset(host, lose):
    host.grant("tool:bank:echo")
    lose(host.home.path)
    assert run_once(host, "wipe") == ["no_policy"]
    if lose is remove:
        assert "every agent is permissive" in host.run("home", "reset", status=1).stdout
        assert run_once(host, "wipe") == ["no_policy"]
        host.run("home", "reset", "--yes")
        assert run_once(host, "wipe") == ["permissive"]


def test_a_proxy_denies_while_its_home_is_away_and_goes_on_when_it_is_back(host):
    host.grant("tool:bank:echo")
    wire = host.proxy()
    assert not wire.call("echo")["result"].get("isError")
    away = host.home.path.rename(host.folder / "away")
    eventually(lambda: "home restore" in str(wire.call("echo")))
    away.rename(host.home.path)
    eventually(lambda: not wire.call("echo")["result"].get("isError"))


def test_a_running_gate_refuses_a_store_that_another_process_began_afresh(host):
    host.grant("tool:bank:echo")
    gate = host.gate()
    call(gate, "echo")
    other = host.folder / "other"
    with closing(EntityTable(locate({"GRANTGATE_HOME": str(other)}))) as table:
        table.create()
    host.home.path.rename(host.folder / "away")
    other.rename(host.home.path)
    eventually(lambda: "is not the one that this process had" in gate.authorize("bank", "wipe").reason)


def test_a_dispatched_process_never_makes_a_store(host):
    assert host.gate(GRANTGATE_DISPATCHED="1").authorize("bank", "wipe").decision.code == "no_policy"


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
def test_a_harmed_store_denies_running_and_new_gates(host, harm):
    host.grant("tool:bank:echo")
    gate = host.gate()
    call(gate, "echo")
    harm(host.home.path / "store.db")
    eventually(lambda: call(gate, "echo") == "no_policy")
    assert run_once(host, "wipe") == ["no_policy"]


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
def test_harmed_budgets_are_not_fresh_ones(host, harm):
    host.grant(TWO_PAYMENTS, "tool:bank:echo")
    assert run_once(host, "pay", "pay", "pay") == ["granted", "granted", "limit"]
    gate = host.gate()
    assert call(gate, "pay") == "limit"
    harm(host.home.path / "budgets.db")
    assert call(gate, "pay") == "limit_unavailable"
    assert run_once(host, "pay", "echo") == ["limit_unavailable", "granted"]


def test_a_reset_starts_only_what_is_lost_and_binds_running_gates(host):
    host.grant(TWO_PAYMENTS)
    gate = host.gate()
    call(gate, "pay")
    (host.home.path / "budgets.db").unlink()
    assert host.json("home", "reset", "--yes") == [{"lost": ["budgets.db"], "reset": True}]
    assert [call(gate, tool) for tool in ("pay", "pay", "pay", "wipe")] == [
        "granted",
        "granted",
        "limit",
        "not_granted",
    ]
    (host.home.path / "budgets.db").unlink()
    assert run_once(host, "pay") == ["limit_unavailable"]


def test_a_prompt_that_is_lost_denies_its_call_and_the_next_is_asked_anew(host):
    host.grant({"op": "tool:bank:wipe", "consent": "always"})
    gate = host.gate()
    ticket = gate.begin(Call("bank", "wipe", {}))
    (host.home.path / "consent.db").unlink()
    assert gate.wait(ticket).decision.code == "consent_withdrawn"
    assert gate.begin(Call("bank", "wipe", {})).question


def test_lost_operators_end_their_tokens_in_a_running_server(host):
    with closing(Operators(host.location.home)) as operators:
        token = operators.add("ops")
        (host.home.path / "operators.db").unlink()
        with pytest.raises(StoreError, match="is gone"):
            operators.authenticate(token)
    with pytest.raises(StoreError, match="is gone"):
        Operators(host.location.home)


@pytest.mark.parametrize("harm", ["removed", "emptied"])
def test_a_home_that_forgets_its_remote_store_does_not_fall_back_to_the_embedded_one(host, harm):
    host.grant("tool:*")
    with closing(EntityTable(locate(host.env | {"GRANTGATE_STORE": "postgresql://db.example/gate"}))) as table:
        table.create()
    HARMS[harm](host.home.path / "follows")
    assert run_once(host, "wipe") == ["no_policy"]


def through_sqlite(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


@pytest.mark.parametrize("put_back", [through_sqlite, shutil.copyfile, shutil.move])
def test_a_store_that_is_restored_by_hand_binds_an_idle_gate_and_gets_its_records_again(host, put_back):
    grant_id = host.grant("tool:bank:echo")
    run_once(host, "first")
    assert stored_tools(host) == ["first"]
    through_sqlite(host.home.path / "store.db", host.folder / "old.db")
    host.grant("tool:*", sub="egret")
    run_once(host, "second")
    gate = host.gate()
    assert call(gate, "echo") == "granted"
    assert stored_tools(host) == ["first", "second", "echo"]

    put_back(host.folder / "old.db", host.home.path / "store.db")
    revoke(host, grant_id)
    eventually(lambda: gate.decider().blocked)
    assert (stored_tools(host), problems(host)) == (["first", "second", "echo"], [])


def test_lost_shipping_notes_are_made_again(host):
    run_once(host, "first")
    stored_tools(host)
    (host.home.path / "shipping.db").unlink()
    assert (stored_tools(host), problems(host)) == (["first"], [])
    [journal] = host.home.path.glob("journal/shipped/*")
    journal.unlink()
    assert "the journal was removed" in problems(host)


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.unlink(),
        lambda path: remove(path.parent),
        lambda path: path.rename(path.parents[2] / "away"),
        HARMS["emptied"],
    ],
    ids=["removed", "folder removed", "moved", "emptied"],
)
def test_calls_are_recorded_after_their_journal_is_harmed(host, harm):
    gate = host.gate()
    call(gate, "before")
    assert stored_tools(host) == ["before"]
    harm(*host.home.path.glob("journal/*.jsonl"))
    call(gate, "after")
    gate.close()
    assert stored_tools(host) == ["before", "after"]
