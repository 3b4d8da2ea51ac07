import pytest

from daemon_runtime.store.protocol import GRANT, RECORD
from daemon_runtime.store.schemas import register_schemas
from tests.store.neotoma.conftest import neotoma  # noqa: F401
from tests.store.postgres.conftest import postgres  # noqa: F401
from tests.support.host import AGENT

WREN = "wren@example.org"


@pytest.fixture(params=["neotoma", "postgres"])
def remote(request, host):
    server = request.getfixturevalue(request.param)
    if request.param == "postgres":
        host.env["GRANTGATE_STORE"] = server.database()
    else:
        with host.store() as store:
            register_schemas(store, RECORD)


def test_a_migration_and_its_rollback(migrate, host, remote):
    def modes():
        return [it["mode"] for it in migrate.json("status")]

    retrieve = {"op": "retrieve", "entity_types": ["*"]}
    host.put(GRANT, match_sub=AGENT, label="heron", status="active", capabilities=[retrieve])
    for sub in (AGENT, WREN):
        migrate.called("bank:send", *[{"amount": 0.25}] * 5, sub=sub)
    states = []
    steps = (
        ["derive", migrate.define(["Read"]), "--apply"],
        ["learn", "--all", "--apply"],
        ["enforce", "--all"],
        ["finish"],
    )
    for step in steps:
        states.append((migrate.grants(), modes()))
        migrate.run(*step)
    assert modes() == ["enforced", "enforced"]
    assert [host.checker(sub).check_tool("bank", "send") for sub in (AGENT, WREN)] == [(True, {"max_amount": 0.3})] * 2
    assert host.checker().check_capability("retrieve")
    while states:
        migrate.run("rollback", "--all")
        assert (migrate.grants(), modes()) == states.pop()
