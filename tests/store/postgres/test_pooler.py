"""Behind a real PgBouncer."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from daemon_runtime.base.errors import StoreError, StoreUnavailable
from daemon_runtime.store.contract import StoreContract
from tests.store.grant_commands import GrantCommands
from tests.store.postgres.test_hosts import ASKING, BUDGETED, PAYMENT, pending
from tests.support.host import AGENT, Host
from tests.support.pgbouncer import pgbouncer
from tests.support.wire import denial_of, eventually


class TestTransactionMode(StoreContract, GrantCommands):
    @pytest.fixture(scope="class")
    @staticmethod
    def store(postgres, tmp_path_factory):
        with (
            pgbouncer(postgres, postgres.empty_database(), pool_mode="transaction") as [url],
            Host(tmp_path_factory.mktemp("pooled"), GRANTGATE_STORE=url).store() as store,
        ):
            yield store


@pytest.mark.parametrize("mode", ["transaction", "session"])
def test_budgets_prompts_records_and_a_revocation_pass_through(postgres, url, host_on, mode):
    with pgbouncer(postgres, url, postgres.agent_url(url), pool_mode=mode) as urls:
        operator, first, second = map(host_on, [*urls, urls[1]])
        operator.grant(BUDGETED, ASKING, "tool:bank:echo")
        proxies = [first.proxy(), second.proxy()]
        with ThreadPoolExecutor() as pool:
            spent = pool.map(lambda proxy: [denial_of(proxy.call("send", PAYMENT)) for _ in range(20)], proxies)
            answers = [answer for answers in spent for answer in answers]
        assert (answers.count(None), answers.count("limit")) == (33, 7)
        id = proxies[0].start_call("wipe")
        [prompt] = eventually(lambda: pending(operator))
        operator.run("consent", "decide", prompt.consent_id, "allow")
        assert denial_of(proxies[0].answer_to(id)) is None
        eventually(lambda: len(operator.records()) == 41)
        assert "through a pooler" in first.run("doctor").stdout
        operator.run("grant", "revoke", AGENT)
        for proxy in proxies:
            eventually(lambda proxy=proxy: denial_of(proxy.call("echo")) == "revoked")


def test_nothing_is_left_on_the_poolers_connections(postgres, url, host_on):
    with pgbouncer(postgres, url, reset=False, pool_mode="transaction", default_pool_size=1) as [pooled]:
        host = host_on(pooled)
        host.grant(BUDGETED)
        gate = host.gate()
        assert all(gate.authorize("bank", "send", PAYMENT).allowed for _ in range(10))
        left = """SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN ('application_name')
            UNION SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels()"""
        with psycopg.connect(pooled, autocommit=True) as other_program:
            assert other_program.execute(left).fetchall() == []


def test_statement_mode_is_refused(postgres, url, host_on):
    with pgbouncer(postgres, url, pool_mode="statement") as [pooled]:
        with pytest.raises(StoreError, match="set its pool_mode to transaction") as raised:
            host_on(pooled).grant("tool:*")
        assert not isinstance(raised.value, StoreUnavailable)
