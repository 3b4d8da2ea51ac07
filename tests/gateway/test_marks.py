"""One run at two gateways that share a store."""

from contextlib import closing

import pytest

from daemon_runtime.dispatch import hook
from tests.gateway.support import Agent, gateway
from tests.store.neotoma.conftest import served  # noqa: F401
from tests.support.host import Host
from tests.support.keys import run_token
from tests.support.postgres import Postgres
from tests.support.wire import denial_of, text_of


@pytest.fixture(params=["postgres", "neotoma"])
def outage(request, host):
    """Gives the host that store. Returns what takes PostgreSQL down."""
    if request.param == "neotoma":
        request.getfixturevalue("served")
        yield None
        return
    with Postgres() as postgres:
        host.env["GRANTGATE_STORE"] = postgres.database()
        yield postgres.down
        host.close()


def test_its_marks_and_its_conversations_count_at_both(host, operator, outage, tmp_path):
    host.grant("tool:*", {"op": "tool:bank:echo", "marks": ["seen"]}, deny=[{"op": "tool:bank:pay", "after": ["seen"]}])
    operator.mint(host)
    store = {name: value for name, value in host.env.items() if name.startswith(("GRANTGATE_STORE", "NEOTOMA"))}
    with closing(Host(tmp_path / "other", **store)) as other:
        operator.trust(other)
        other.run("sync")
        with gateway(host) as first, gateway(other) as second:

            def at(running, run_id):
                return Agent(running.http, "heron@example.org", "bank", run_token(host, run_id=run_id))

            def converse(agent, continues, joins):
                assert agent.request("POST", "/hook", json=hook.conversation(continues, joins)).json() == {}

            here, there, resumed = at(first, "run-1"), at(second, "run-1"), at(second, "run-2")
            converse(here, [], ["chat"])
            assert denial_of(there.call("pay")) is None
            assert denial_of(here.call("echo")) is None
            assert "bank:echo (call " in text_of(there.call("pay"))
            assert denial_of(resumed.call("pay")) is None
            converse(resumed, ["chat"], [])
            assert denial_of(resumed.call("pay")) == denial_of(at(first, "run-2").call("pay")) == "denied"
            if outage:
                clean = at(second, "run-3")
                with outage():
                    denials = [denial_of(clean.call(tool)) for tool in ("send", "pay", "echo")]
                assert denials == [None, "no_policy", "no_record"]
