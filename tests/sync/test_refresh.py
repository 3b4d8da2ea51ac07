from daemon_runtime.store.protocol import GRANT
from daemon_runtime.sync.refresh import refresh
from tests.home.support import call, run_once
from tests.store.neotoma.conftest import neotoma, served  # noqa: F401
from tests.support.host import AGENT, Host
from tests.support.wire import eventually

NO_WIPE = [{"op": "tool:bank:wipe"}]


def test_a_write_between_two_readings_never_leaves_old_grants_with_new_roles(host, neotoma, monkeypatch):  # noqa: F811
    role, grant = {"role": "teller", "capabilities": ["tool:bank:*"]}, {"match_sub": AGENT, "roles": ["teller"]}
    host.apply(role | {"deny": NO_WIPE}, grant)
    elsewhere = Host(host.folder / "elsewhere", **{name: host.env[name] for name in host.env if "NEOTOMA" in name})
    with host.store() as store:
        read, moves = store.entities, [lambda: elsewhere.apply(role, grant | {"deny": NO_WIPE})]

        def read_and_move_the_deny(entity_type):
            entities = read(entity_type)
            if entity_type == GRANT and moves:
                moves.pop()()
            return entities

        monkeypatch.setattr(store, "entities", read_and_move_the_deny)
        refresh(store)
    assert run_once(host, "echo", "wipe") == ["granted", "denied"]


def test_the_worker_fetches_a_lost_copy_again_under_a_running_gate(host, served):  # noqa: F811
    host.grant("tool:bank:echo")
    gate = host.gate()
    eventually(lambda: call(gate, "wipe") == "not_granted")
    [copy] = host.home.path.glob("copy-*.db")
    copy.unlink()
    eventually(copy.exists)
    host.grant("tool:bank:pay")
    eventually(lambda: call(gate, "pay") == "granted")
    assert not gate.authorize("bank", "wipe")
