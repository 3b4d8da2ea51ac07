"""A revoked key stays revoked, whatever is lost or restored."""

import pytest

from daemon_runtime.admin.home.restore import restore
from daemon_runtime.store.protocol import KEY, REVOCATION
from tests.home.support import backup_of, call, remove, run_once
from tests.identity.helpers import delete
from tests.support.keys import Operator


@pytest.fixture(scope="module")
def operator():
    with Operator() as operator:
        yield operator


def test_a_backup_brings_keys_back_and_undoes_no_revocation(host, operator):
    host.grant("tool:bank:echo")
    operator.mint(host)
    backup = backup_of(host)
    remove(host.home.path)
    restore(host.location.home, backup)
    gate = host.gate()
    assert call(gate, "echo") == "granted"
    operator.revoke(host)
    delete(host, REVOCATION)
    restore(host.location.home, backup)
    assert [call(gate, "echo"), *run_once(host, "echo")] == ["key_revoked"] * 2


def test_a_lost_trust_database_does_not_let_a_revoked_agent_in_by_its_name(host, operator):
    host.grant("tool:bank:echo")
    operator.mint(host)
    operator.revoke(host)
    delete(host, KEY, REVOCATION)
    remove(host.home.path / "keys")
    assert run_once(host, "echo") == ["key_revoked"]
    (host.home.path / "keys.db").unlink()
    assert run_once(host, "echo") == ["no_policy"]
