import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daemon_runtime.base.errors import InputError, StoreError, StoreUnavailable
from daemon_runtime.store.contract import StoreContract, record, rule
from daemon_runtime.store.protocol import ACL, GRANT, RECORD, Change, RecordQuery
from daemon_runtime.store.schemas import register_schemas
from tests.store.grant_commands import GrantCommands
from tests.support.host import AGENT, Host
from tests.support.postgres import PASSWORD
from tests.support.wire import eventually


@pytest.fixture(scope="module")
def store(postgres, tmp_path_factory):
    # A locale in which `B` sorts after `a`, unlike in the other stores.
    [(has_icu,)] = postgres.sql(postgres.url("owner"), "SELECT current_setting('server_version_num')::int >= 150000")
    url = postgres.empty_database("TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'" if has_icu else "")
    with Host(tmp_path_factory.mktemp("store"), GRANTGATE_STORE=url).store() as store:
        register_schemas(store)
        yield store


class TestPostgres(StoreContract, GrantCommands):
    pass


def test_records_are_ordered_by_code_point_in_any_locale(store):
    ids = ["B", "a", "a-2", "a1", "é"]
    store.deliver([record("order", 0, call_id=call_id) for call_id in reversed(ids)])
    assert [it["call_id"] for it in store.records(RecordQuery(agent="order"))] == ids


@given(st.lists(st.sampled_from(["\0", "\uffff", "0", "\\", "u0000", '"', "?", "%s", "🙂"])).map("".join))
def test_any_text_that_an_agent_sends_comes_back(store, text):
    sent = record("text", 0, call_id=f"text-{text.encode().hex()}", tool_name=text)
    assert store.deliver([sent]) == {}
    assert store.get(sent["call_id"]).snapshot == sent


def test_an_entity_keeps_its_nul_and_its_order(store):
    [entity] = store.write([rule("nul", tool="a\0b", created_by={"zz": 1, "a": 2})])
    assert store.get(entity.entity_id) == entity
    assert list(store.get(entity.entity_id).snapshot["created_by"]) == ["zz", "a"]


def test_a_record_that_cannot_be_stored_holds_back_no_other(store):
    records = [record("odd", number) for number in range(7)]
    records[4]["operator"] = "".join(f"{hash(str(number)):x}" for number in range(1000))
    assert list(store.deliver(records)) == [records[4]["call_id"]]
    assert list(store.records(RecordQuery(agent="odd"))) == records[:4] + records[5:]


def test_a_decision_that_comes_again_does_not_undo_the_outcome(store):
    decided = record("again", 0)
    ended = {"call_id": decided["call_id"], "outcome": "ok", "latency_ms": 2.5}
    assert store.deliver([decided, ended]) == store.deliver([decided]) == {}
    assert list(store.records(RecordQuery(agent="again"))) == [decided | ended]


def test_writers_on_two_hosts_lose_no_field(host_on, url):
    def write(host):
        with host.store() as store:
            for number in range(15):
                store.write([Change(ACL, {"rule_id": "shared", f"{host.folder.name}-{number}": 1})])

    hosts = [host_on(url), host_on(url)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, hosts))
    with hosts[0].store() as store:
        assert len(store.entities(ACL)[0].snapshot) == 31


def test_watching_survives_a_lost_connection_and_hears_psql(postgres, operator, url):
    operator.grant("tool:*")
    stop, stamps = threading.Event(), []
    with operator.store() as store:

        def watch():
            for _ in store.watch(stop):
                stamps.append(store.policy_stamp())

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            eventually(lambda: stamps)
            ours = "datname = current_database() AND pid <> pg_backend_pid()"
            assert postgres.sql(url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {ours}")
            eventually(lambda: len(stamps) == 2)
            postgres.sql(url, "DELETE FROM entities")
            eventually(lambda: stamps[-1] != stamps[0])
        finally:
            stop.set()
            thread.join()


def test_a_database_that_is_not_set_up_is_not_taken_for_an_empty_store(postgres, host_on):
    host = host_on(postgres.empty_database())
    ticket = host.gate().authorize("bank", "wipe")
    assert (ticket.allowed, ticket.decision.code) == (False, "no_policy")
    assert "run `grantgate store setup`" in ticket.reason
    with host.store() as store:
        # What a worker does before it ships that denial.
        with pytest.raises(StoreError, match="not set up"):
            register_schemas(store, RECORD)
        with pytest.raises(StoreError, match="not set up"):
            store.entities(GRANT)


def test_setup_prints_a_working_url_once_and_keeps_what_is_there(postgres, host_on):
    owner = host_on(postgres.empty_database())
    [agent_url] = owner.run("store", "setup", "--agent-role", 'Host "one"?').stdout.splitlines()
    owner.grant("tool:bank:echo")
    assert owner.run("store", "setup", "--agent-role", 'Host "one"?').stdout == ""
    agent = host_on(agent_url)
    assert [it["match_sub"] for it in agent.json("grant", "list")] == [AGENT]
    assert "the rights of an agent host" in agent.run("doctor").stdout
    assert "use an operator's credentials" in agent.run("grant", "revoke", AGENT, status=2).stderr


def test_setup_refuses_a_database_that_cannot_hold_all_text(postgres, host_on):
    url = postgres.empty_database("TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'")
    with host_on(url).store() as store, pytest.raises(StoreError, match="ENCODING 'UTF8'"):
        store.set_up()


def test_a_newer_format_is_refused(postgres, operator, url):
    postgres.sql(url, "UPDATE state SET format = 2")
    with pytest.raises(StoreError, match="upgrade grantgate"):
        operator.grant("tool:*")


@pytest.mark.parametrize(
    ("right", "wrong", "error", "words"),
    [
        (PASSWORD, PASSWORD + "x", StoreError, "refuses this login"),
        ("/postgres", "/elsewhere", StoreError, "does not exist"),
        (PASSWORD, PASSWORD + "%zz", InputError, "percent-encoded"),
        ("/postgres", "/postgres?sslmod=require", InputError, "not a URL that PostgreSQL reads"),
    ],
)
def test_a_wrong_url_is_named_without_its_password(postgres, host_on, right, wrong, error, words):
    host = host_on(postgres.url("owner").replace(right, wrong))
    with pytest.raises(error, match=words) as raised, host.store() as store:
        store.entities(GRANT)
    assert not isinstance(raised.value, StoreUnavailable)
    assert PASSWORD not in str(raised.value)


def test_the_password_may_come_from_pgpassword(tmp_path, url):
    bare = url.replace(f":{PASSWORD}", "").replace("postgresql", "Postgres")
    assert Host(tmp_path, GRANTGATE_STORE=bare, PGPASSWORD=PASSWORD).grant("tool:*")
