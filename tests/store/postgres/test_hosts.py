"""Several homes on one database, each under an agent-host role, with real proxies and workers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from daemon_runtime.admin.grants.registry import set_status
from daemon_runtime.audit.shipper import backlog
from daemon_runtime.consent.broker import Broker
from daemon_runtime.sync import worker
from tests.support.host import AGENT
from tests.support.serving import serving
from tests.support.wire import denial_of, eventually

BUDGETED = {"op": "tool:bank:send", "limits": [{"sum": "amount_sats", "max": 1000, "per": "24h"}]}
ASKING = {"op": "tool:bank:wipe", "consent": "always"}
PAYMENT = {"to": "bc1qalice", "amount_sats": 30}


def pending(host):
    with closing(Broker.open(host.location)) as broker:
        return broker.pending()


def test_three_homes_share_a_budget_and_honour_a_revocation(operator, agent_host):
    operator.grant(BUDGETED, "tool:bank:echo")
    proxies = [agent_host().proxy() for _ in range(3)]

    def spend(proxy):
        return [denial_of(proxy.answer_to(id)) for id in [proxy.start_call("send", PAYMENT) for _ in range(25)]]

    with ThreadPoolExecutor(3) as pool:
        answers = [answer for answers in pool.map(spend, proxies) for answer in answers]
    assert (answers.count(None), answers.count("limit")) == (33, 42)
    assert sum(len(proxy.calls_run()) for proxy in proxies) == 33
    assert operator.json("grant", "show", AGENT)[0]["usage"][0]["used"] == 990
    operator.run("grant", "revoke", AGENT)
    for proxy in proxies:
        eventually(lambda proxy=proxy: denial_of(proxy.call("echo")) == "revoked")


def test_a_revocation_arrives_by_notice_alone_also_after_a_restart(postgres, operator, agent_host, monkeypatch):
    operator.grant("tool:bank:echo")
    host = agent_host()
    monkeypatch.setattr(worker, "POLL_SECONDS", 3600)
    monkeypatch.setattr(worker, "_LINGER_SECONDS", 0)
    # Our own worker, which never polls, holds the lock so that the gate starts no other.
    with host.home.locked("worker"), ThreadPoolExecutor(1) as pool, closing(host):
        gate = host.gate()
        pool.submit(worker.Worker(host.location).run)
        eventually(lambda: gate.authorize("bank", "echo").allowed)
        with postgres.down():
            assert gate.authorize("bank", "echo").allowed
        with operator.store() as store:
            for status in ("suspended", "active", "revoked"):
                set_status(store, AGENT, status, "test")
                code = "granted" if status == "active" else status
                eventually(lambda code=code: gate.authorize("bank", "echo").decision.code == code)


def test_no_record_is_lost_or_doubled_across_a_crash(postgres, operator, agent_host):
    operator.grant(BUDGETED, ASKING, "tool:bank:echo")
    hosts = [agent_host() for _ in range(3)]
    proxies = [host.proxy() for host in hosts]

    def echo_everywhere():
        assert {denial_of(proxy.call("echo")) for proxy in proxies for _ in range(20)} == {None}

    echo_everywhere()
    assert denial_of(proxies[0].call("send", PAYMENT)) is None
    eventually(operator.records)
    echo_everywhere()
    with postgres.down():
        echo_everywhere()
        assert denial_of(proxies[0].call("send", PAYMENT)) == "limit_unavailable"
        assert denial_of(proxies[0].call("wipe")) == "consent_unavailable"
    echo_everywhere()
    assert denial_of(proxies[0].call("send", PAYMENT)) is None
    assert proxies[0].calls_run().count("send") == 2
    assert [proxy.close() for proxy in proxies] == [0, 0, 0]
    eventually(lambda: not any(backlog(host.home) for host in hosts))
    records = operator.records()
    assert len(records) == len({record["call_id"] for record in records}) == 4 * 60 + 4
    assert {record["outcome"] for record in records if record["result"] == "allowed"} == {"ok"}
    assert "ok: 84 records" in hosts[0].run("audit", "verify").stdout


@pytest.mark.parametrize(("answer", "denial"), [("allow", None), ("deny-forever", "consent_denied")])
def test_an_operator_answers_another_hosts_prompt(postgres, url, operator, agent_host, answer, denial):
    operator.grant(ASKING)
    proxy = agent_host().proxy()
    id = proxy.start_call("wipe", {"account": "savings"})
    [prompt] = eventually(lambda: pending(operator))
    operator.run("consent", "decide", prompt.consent_id, answer)
    assert denial_of(proxy.answer_to(id)) == denial
    assert proxy.calls_run() == ([] if denial else ["wipe"])
    assert postgres.sql(url, "SELECT count(*) FROM prompt_arguments") == [(0,)]


def test_a_console_answers_another_hosts_prompt(operator, agent_host):
    operator.grant(ASKING)
    proxy = agent_host().proxy()
    with serving(operator, "--no-link") as server:
        id = proxy.start_call("wipe")
        [prompt] = eventually(lambda: pending(operator))
        path = f"/agents/{AGENT}/mcp/consent/{prompt.consent_id}"
        assert server.client().post(path, json={"decision": "allow_for_session"}).is_success
    assert denial_of(proxy.answer_to(id)) is denial_of(proxy.call("wipe")) is None
    assert proxy.calls_run() == ["wipe", "wipe"]


def test_a_frozen_database_denies_what_needs_it_and_nothing_else(postgres, operator, agent_host):
    operator.grant(BUDGETED, "tool:bank:echo")
    gate = agent_host().gate()
    assert gate.authorize("bank", "send", PAYMENT).allowed
    with postgres.frozen():
        for _ in range(100):  # Were each to wait its turn, this would outlast the test's time.
            ticket = gate.authorize("bank", "send", PAYMENT)
            assert ticket.decision.code == "limit_unavailable"
        assert gate.authorize("bank", "echo").allowed
    eventually(lambda: gate.authorize("bank", "send", PAYMENT).allowed)
