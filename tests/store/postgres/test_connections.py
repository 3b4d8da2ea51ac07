"""A server takes few connections, and an operator must always get one."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest

from daemon_runtime.base.errors import StoreUnavailable
from daemon_runtime.store.postgres import open_shared
from tests.store.postgres.test_hosts import PAYMENT
from tests.support.host import AGENT
from tests.support.wire import eventually

LIMITED = {"op": "tool:bank:send", "limits": [{"calls": 1000000, "per": "24h"}]}
# Forks that many gates, as so many proxies would take long to start. Each makes one limited call, or calls on.
GATES = """
import os, select, sys, time
import psycopg
from daemon_runtime import Gate
for _ in range(int(sys.argv[1])):
    if not os.fork():
        with Gate(sys.argv[2]) as gate:
            while not gate.authorize("bank", "send", {}).allowed:
                time.sleep(0.1)
            os.write(1, b"called\\n")
            while not select.select([0], [], [], 0.5 if sys.argv[3] == "busy" else None)[0]:
                gate.authorize("bank", "send", {})
        os._exit(0)
for _ in range(int(sys.argv[1])):
    os.wait()
"""


def connections(postgres, url):
    sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND application_name = 'grantgate'"
    return postgres.sql(postgres.url("admin"), sql, [url.rpartition("/")[2]])[0][0]


def allow_connections(postgres, url, count):
    """Once the server has seen the end of those that set the test up."""
    eventually(lambda: connections(postgres, url) == 0)
    postgres.sql(postgres.url("admin"), f"ALTER DATABASE {url.rpartition('/')[2]} CONNECTION LIMIT {count}")


@pytest.mark.parametrize("manner", ["idle", "busy"])
def test_more_gates_than_connections_all_work_and_an_operator_can_revoke(postgres, url, operator, host_on, manner):
    operator.grant(LIMITED)
    allow_connections(postgres, url, 12)
    host = host_on(url)
    gates = host.wire([sys.executable, "-c", GATES, "13", AGENT, manner])
    for _ in range(13):
        gates.read_line()
    operator.run("grant", "revoke", AGENT)
    gate = host.gate()
    eventually(lambda: gate.authorize("bank", "send", PAYMENT).decision.code == "revoked")
    assert gates.close() == 0


def test_an_idle_connection_is_given_back_and_made_again(postgres, url, host_on):
    with closing(open_shared(host_on(url).location)) as database:
        assert database.query("SELECT count(*) FROM spending") == [(0,)]
        eventually(lambda: connections(postgres, url) == 0)
        assert database.query("SELECT count(*) FROM spending") == [(0,)]


def test_the_last_connections_are_kept_for_operators(postgres, url, operator):
    allow_connections(postgres, url, 10)
    with ExitStack() as others, closing(open_shared(operator.location)) as for_calls:
        for _ in range(9):
            others.enter_context(psycopg.connect(url))
        with pytest.raises(StoreUnavailable, match="no connection to spare"):
            for_calls.query("SELECT 1")
        assert operator.grant("tool:*")


def test_an_operator_waits_for_a_connection(postgres, url, operator):
    allow_connections(postgres, url, 1)
    refusals = postgres.log.read_text().count("too many connections")
    with ThreadPoolExecutor() as pool:
        with psycopg.connect(url):
            granting = pool.submit(operator.grant, "tool:*")
            eventually(lambda: postgres.log.read_text().count("too many connections") > refusals)
        assert granting.result()


def test_on_a_crowded_server_a_watcher_holds_no_connection_and_misses_no_change(postgres, url, operator):
    operator.grant("tool:*")
    allow_connections(postgres, url, 8)
    stop, changes = threading.Event(), []
    with ExitStack() as cleanup:
        others = [cleanup.enter_context(psycopg.connect(url, autocommit=True)) for _ in range(7)]
        store, pool = cleanup.enter_context(operator.store()), cleanup.enter_context(ThreadPoolExecutor())
        cleanup.callback(stop.set)
        pool.submit(changes.extend, store.watch(stop))
        eventually(lambda: changes and connections(postgres, url) == 0)
        others[0].execute("DELETE FROM grantgate.entities")
        eventually(lambda: len(changes) == 2)
