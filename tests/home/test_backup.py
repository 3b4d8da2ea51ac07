import stat
import threading
import time
from contextlib import closing
from zipfile import ZipFile

import pytest

from daemon_runtime.admin.home.backup import back_up
from daemon_runtime.admin.home.restore import restore
from daemon_runtime.admin.operators import Operators
from daemon_runtime.admin.retention import prune
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.home import Home
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import locate
from tests.home.support import (
    HARMS,
    TWO_PAYMENTS,
    backup_of,
    call,
    listing,
    problems,
    remove,
    revoke,
    run_once,
    stored_tools,
)


def test_a_restore_brings_back_the_policy_and_undoes_nothing_else(host):
    grant_id = host.grant(TWO_PAYMENTS, "tool:bank:echo")
    crane_id = host.grant("tool:bank:echo", sub="crane")
    gate = host.gate()
    call(gate, "pay")
    with closing(Operators(host.location.home)) as operators:
        token = operators.add("ops")
        host.run("home", "backup", "home.zip")
        operators.revoke("ops")
        call(gate, "pay")
        host.grant("tool:bank:echo", sub="egret")
        host.grant(TWO_PAYMENTS)
        revoke(host, crane_id)
        stored_tools(host)

        assert "stay so: crane" in host.run("home", "restore", "home.zip").stderr
        assert operators.authenticate(token) is None
    assert [call(gate, "echo"), call(gate, "pay")] == ["granted", "limit"]
    assert [it.state(time.time()) for it in host.gate("crane").decider().policy.grants] == ["revoked"]
    assert not host.gate("egret").authorize("bank", "wipe")
    revoke(host, grant_id)
    assert not gate.authorize("bank", "echo")
    assert (stored_tools(host), problems(host)) == (["pay", "pay", "echo", "pay", "wipe", "echo"], [])
    assert stat.S_IMODE((host.folder / "home.zip").stat().st_mode) == 0o600


@pytest.mark.parametrize("harm", ["removed", "overwritten"])
def test_a_lost_store_gets_the_records_that_were_shipped_since_the_backup(host, harm):
    host.grant("tool:bank:echo")
    run_once(host, "first")
    stored_tools(host)
    backup = backup_of(host)
    run_once(host, "second")
    gate = host.gate()
    call(gate, "third")
    stored_tools(host)
    HARMS[harm](host.home.path / "store.db")
    assert restore(host.location.home, backup).files == ["store.db"]
    assert call(gate, "echo") == "granted"
    assert (stored_tools(host), problems(host)) == (["first", "second", "third", "echo"], [])


def test_a_whole_home_is_restored_under_a_running_gate(host):
    host.grant(TWO_PAYMENTS)
    key = host.home.folder("keys", "someone") / "one.jwk.json"
    key.write_text("{}")
    gate = host.gate()
    call(gate, "pay")
    backup = backup_of(host)
    call(gate, "since")
    remove(host.home.path)
    restore(host.location.home, backup)
    assert [call(gate, tool) for tool in ("pay", "pay", "wipe")] == ["granted", "limit", "not_granted"]
    gate.close()
    assert (stored_tools(host), problems(host)) == (["pay", "since", "pay", "pay", "wipe"], [])
    assert key.read_text() == "{}"
    for path in (host.home.path, host.home.path / "store.db", key.parent, key):
        assert path.stat().st_mode & 0o077 == 0, path


def test_a_backup_wins_over_a_home_that_was_begun_afresh(host):
    host.grant(TWO_PAYMENTS)
    run_once(host, "pay", "pay")
    backup = backup_of(host)
    host.env["GRANTGATE_HOME"] = str(host.folder / "new")
    with host.location.home.locked("worker"):
        host.grant(TWO_PAYMENTS, "tool:bank:wipe")
        gate = host.gate()
        assert [call(gate, "pay"), call(gate, "wipe")] == ["granted", "granted"]
        restore(host.location.home, backup)
        assert [call(gate, "pay"), call(gate, "wipe")] == ["limit", "not_granted"]
        assert (len(stored_tools(host)), problems(host)) == (6, [])
        gate.close()


def test_a_backup_that_is_made_during_calls_is_whole(host):
    host.grant({"op": "tool:bank:pay", "limits": [{"calls": 10**6, "per": "24h"}]})
    gate, done = host.gate(), threading.Event()
    call(gate, "pay")

    def keep_calling():
        while not done.wait(0.002):
            call(gate, "pay")
            stored_tools(host)

    caller = threading.Thread(target=keep_calling)
    caller.start()
    try:
        backup = [backup_of(host) for _ in range(3)][-1]
    finally:
        done.set()
        caller.join()
    host.env["GRANTGATE_HOME"] = str(host.folder / "new")
    restore(host.location.home, backup)
    assert (set(stored_tools(host)), problems(host)) == ({"pay"}, [])


def test_a_restore_brings_no_pruned_record_back(host):
    run_once(host, "old")
    stored_tools(host)
    backup = backup_of(host)
    with host.store() as store:
        assert prune(store, format_time(time.time()), "ops").journals == 1
    assert restore(host.location.home, backup).files == []
    assert (stored_tools(host), problems(host)) == ([], [])


def test_budgets_that_are_newer_than_the_backup_stay_lost(host):
    host.grant(TWO_PAYMENTS)
    backup = backup_of(host)
    run_once(host, "pay")
    (host.home.path / "budgets.db").unlink()
    with pytest.raises(StoreError, match="no backup was made"):
        backup_of(host)
    assert restore(host.location.home, backup).still_lost == ["budgets.db"]
    assert run_once(host, "pay") == ["limit_unavailable"]


def test_a_restored_copy_of_a_remote_store_allows_nothing_until_it_is_refreshed(host):
    with closing(EntityTable(locate(host.env | {"GRANTGATE_STORE": "postgresql://db.example/gate"}))) as table:
        table.create()
        table.set_state(refreshed_at=time.time())
    assert run_once(host, "wipe") == ["permissive"]
    backup = backup_of(host)
    remove(host.home.path)
    restore(host.location.home, backup)
    assert (host.location.url, run_once(host, "wipe")) == ("postgresql://db.example/gate", ["no_policy"])


def add_member(name):
    def add(path):
        with ZipFile(path, "a") as archive:
            archive.writestr(name, "x")

    return add


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[200] ^= 0xFF
    path.write_bytes(data)


@pytest.mark.parametrize("spoil", [*HARMS.values(), flip_a_byte, add_member("../outside"), add_member("worker.lock")])
def test_a_bad_backup_changes_nothing(host, spoil):
    host.grant("tool:bank:echo")
    spoil(backup := backup_of(host))
    before = listing(host.folder)
    with pytest.raises(InputError, match="grantgate home backup"):
        restore(Home(host.folder / "new"), backup)
    assert listing(host.folder) == before


def test_a_backup_needs_a_home_and_a_place_outside_it(host):
    with pytest.raises(InputError, match="holds no store"):
        backup_of(host)
    host.grant("tool:*")
    with pytest.raises(InputError, match="inside the home"):
        back_up(host.home, host.home.path / "home.zip")
    assert "may not" in host.run("home", "backup", "home.zip", status=2, GRANTGATE_DISPATCHED="1").stderr
