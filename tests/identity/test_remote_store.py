"""Two hosts and one PostgreSQL store. The benchmark measures how soon a revocation arrives."""

import pytest

from daemon_runtime.identity.key_files import save_key
from daemon_runtime.store.protocol import KEY, REVOCATION
from tests.identity.helpers import delete, private_key
from tests.support.host import AGENT, Host
from tests.support.postgres import Postgres
from tests.support.wire import denial_of, eventually


@pytest.fixture
def hosts(tmp_path):
    with Postgres() as server:
        url = server.database()
        office = Host(tmp_path / "office", GRANTGATE_STORE=url)
        field = Host(tmp_path / "field", GRANTGATE_STORE=server.agent_url(url))
        yield office, field
        office.close(), field.close()


def test_a_revocation_reaches_another_host_and_stays_there(hosts, operator):
    office, field = hosts
    office.grant("tool:*")
    save_key(field.home, private_key(office, operator.mint(office)))
    operator.trust(field)
    proxy = field.proxy()
    # The new host's very first call, while its worker is still checking the binding.
    assert denial_of(proxy.call("echo")) is None
    without_credentials = field.proxy(GRANTGATE_STORE="")
    assert denial_of(without_credentials.call("echo")) is None

    operator.revoke(office)
    eventually(lambda: denial_of(proxy.call("echo")) == "key_revoked")
    assert denial_of(without_credentials.call("echo")) == "key_revoked"

    delete(office, KEY, REVOCATION)
    field.run("sync", status=None)
    assert denial_of(proxy.call("echo")) == denial_of(field.proxy().call("echo")) == "key_revoked"
    assert [(it["agent_sub"], it["state"]) for it in field.json("key", "list", GRANTGATE_STORE="")] == [
        (AGENT, "revoked")
    ]
