"""What the agent-host role can and cannot do, in its own words to the database."""

import time
from contextlib import closing

import psycopg
import pytest

from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.budget.accounts import Spender
from daemon_runtime.budget.ledger import Ledger
from daemon_runtime.consent.broker import Broker
from daemon_runtime.consent.request import Request
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.limits import Bill, Charge
from daemon_runtime.policy.subject import Identity, SubjectPolicy
from daemon_runtime.store.contract import record
from daemon_runtime.store.postgres.setup import admit_agent_host
from daemon_runtime.store.protocol import RecordQuery
from tests.support.host import AGENT
from tests.support.postgres import PASSWORD

[LIMIT] = (
    AgentGrant.from_entity({"capabilities": [{"op": "tool:bank:send", "limits": [{"calls": 2, "per": "90d"}]}]})
    .capabilities[0]
    .limits
)
ONE_CALL = Bill((Charge(LIMIT, LIMIT.cost({}, None)),))


def url_of(host):
    return host.env["GRANTGATE_STORE"]


def ask(host):
    call, now = Call("bank", "send", {"to": "bc1qmallory"}), time.time()
    decider = Decider(SubjectPolicy(identity=Identity(subject=AGENT, operator="ops", run_id="run")), now, str)
    request = Request.of(decider, call, decider.decide(call), 600, by_server=False, past_limit=False)
    with closing(Broker.open(host.location)) as broker:
        consent_id = broker.ask(request)
    with psycopg.connect(url_of(host)) as connection:
        connection.execute("UPDATE grantgate.prompts SET alive_until = expires_at")
    return consent_id


def test_it_cannot_edit_policy_answer_prompts_or_touch_records(postgres, agent_host):
    statements = [
        *(
            statement
            for table, column in {
                "entities": "snapshot",
                "schemas": "schema",
                "observations": "fields",
                "state": "format",
                "records": "snapshot",
                "answers": "choice",
                "prompt_votes": "choice",
                "prompt_allowances": "coverage",
                "used_consent_ids": "used_at",
            }.items()
            for statement in (
                f"INSERT INTO {table} ({column}) VALUES (NULL)",
                f"UPDATE {table} SET {column} = NULL",
                f"DELETE FROM {table}",
                f"TRUNCATE {table}",
            )
        ),
        "SELECT arguments FROM prompt_arguments",
        "UPDATE prompt_arguments SET arguments = '{}'",
        "UPDATE prompts SET tool_name = 'balance'",
        "UPDATE prompts SET expires_at = 0",
        "UPDATE prompt_terms SET terms = '{}'",
        "DELETE FROM prompt_terms",
        "UPDATE prompt_endings SET consent_id = 'other'",
        "DELETE FROM prompt_endings",
        "UPDATE spending SET amount = '0'",
        "TRUNCATE spending",
        "ALTER TABLE spending DISABLE TRIGGER check_spending",
        "SET session_replication_role = replica",
        "CREATE TABLE grantgate.extra ()",
        "SET ROLE owner",
    ]
    with psycopg.connect(url_of(agent_host()), autocommit=True, options="-c search_path=grantgate") as connection:
        for statement in statements:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(statement)


def test_it_ends_its_own_calls_once_and_changes_nothing_else(operator, agent_host):
    decided = record(AGENT, 0, tool_name="wipe")
    call_id = decided["call_id"]
    ended = {"call_id": call_id, "outcome": "ok", "latency_ms": 1.5}
    with agent_host().store() as own, agent_host().store() as other:
        assert own.deliver([decided]) == {}
        assert list(other.deliver([ended])) == [call_id]
        for change in ({"tool_name": "echo"}, {"result": None}, {"agent_sub": "x"}, {"reason": "added later"}):
            assert list(own.deliver([{"call_id": call_id, **change}])) == [call_id]
        consented = {"call_id": call_id, "consent": "allow", "consent_by": "ops"}
        for batch in ([consented], [ended], [ended], [decided]):
            assert own.deliver(batch) == {}
        for change in ({"outcome": "error"}, {"consent_by": "x"}, {"latency_ms": None}):
            assert list(own.deliver([{"call_id": call_id, **change}])) == [call_id]
        assert list(own.records(RecordQuery())) == operator.records() == [decided | consented | ended]
        assert list(other.records(RecordQuery())) == []


def test_an_end_may_arrive_before_its_decision(operator, agent_host):
    decided = record(AGENT, 0)
    ended = {"call_id": decided["call_id"], "outcome": "ok", "latency_ms": 1.5}
    with agent_host().store() as store:
        assert store.deliver([ended]) == store.deliver([decided]) == {}
    assert operator.records(agent=AGENT) == [decided | ended]


def test_it_cannot_free_a_budget(postgres, operator, agent_host):
    host, spender, now = agent_host(), Spender(AGENT), time.time()
    with closing(Ledger.open(operator.location)) as ledger:
        ledger.reserve(spender, ONE_CALL, now - 80 * 86400)
    with closing(Ledger.open(host.location)) as ledger:
        with pytest.raises(StoreError, match="set both by NTP"):
            ledger.reserve(spender, ONE_CALL, now - 3600)
        with pytest.raises(StoreError, match="set both by NTP"):
            ledger.reserve(spender, ONE_CALL, now + 91 * 86400)
        reservation = ledger.reserve(spender, ONE_CALL, now)
        with pytest.raises(StoreError, match="does not let this role"):
            ledger.release(spender, reservation)
        assert postgres.sql(url_of(host), "DELETE FROM spending") == 0
        total = "(total_before::numeric + amount::numeric)::text"
        for row in (
            "3, spent_at, '0', '0'",
            f"3, spent_at, {total}, '-' || amount",
            f"0, spent_at, {total}, '0'",
            f"3, spent_at - 1, {total}, '0'",
        ):
            with pytest.raises(psycopg.errors.RaiseException, match="only be added to"):
                postgres.sql(url_of(host), f"INSERT INTO spending SELECT account, {row} FROM spending WHERE seq = 2")
        assert "would be passed" in ledger.reserve(spender, ONE_CALL, now).refusal.reason


def test_it_can_neither_answer_a_prompt_nor_swap_its_arguments(postgres, operator, agent_host):
    own, other = agent_host(), agent_host()
    consent_id = ask(own)
    with closing(Broker.open(own.location)) as broker, pytest.raises(StoreError, match="does not let this role"):
        broker.answer(consent_id, "allow", "ops")
    for statement in ("DELETE FROM prompt_arguments", "DELETE FROM prompts", "UPDATE prompts SET alive_until = 0"):
        assert postgres.sql(url_of(other), statement) == 0
    with pytest.raises(psycopg.errors.ForeignKeyViolation):
        postgres.sql(url_of(own), "DELETE FROM prompt_arguments")
    with pytest.raises(psycopg.errors.RaiseException, match="cannot be replaced"):
        harmless = f"""INSERT INTO prompt_arguments VALUES ('{consent_id}', '{{"to":"bc1qalice"}}')"""
        postgres.sql(url_of(own), f"DELETE FROM prompt_arguments; {harmless}")
    with closing(Broker.open(operator.location)) as broker:
        assert broker.arguments(consent_id) == '{"to":"bc1qmallory"}'


def test_any_host_sweeps_away_a_lapsed_prompt(postgres, url, agent_host):
    ask(agent_host())
    postgres.sql(url, "UPDATE prompts SET alive_until = 0")
    with closing(Broker.open(agent_host().location)) as broker:
        assert broker.pending() == []
    assert postgres.sql(url, "SELECT count(*) FROM prompt_arguments") == [(0,)]


@pytest.mark.parametrize("rights", ["SUPERUSER", "NOINHERIT IN ROLE owner", "IN ROLE pg_read_all_data", None])
def test_a_role_with_more_rights_is_refused(postgres, operator, request, rights):
    role = f"wide_{request.node.callspec.indices['rights']}" if rights else "owner"
    if rights:
        postgres.sql(postgres.url("admin"), f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}' {rights}")
    with operator.store() as store, pytest.raises(InputError, match="beyond an agent host's"):
        admit_agent_host(store.connection, role)
    assert operator.grant("tool:*")
