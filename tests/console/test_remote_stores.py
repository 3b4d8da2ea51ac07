import json
import shutil
from contextlib import closing

from tests.console.calls import ASKS, PAYMENT, Held, agent_path
from tests.store.neotoma import fake
from tests.support.host import Host
from tests.support.postgres import Postgres
from tests.support.serving import serving
from tests.support.wire import denial_of, eventually


def test_a_console_answers_another_hosts_prompt_and_outlasts_a_database_outage(host):
    with Postgres() as postgres:
        host.env["GRANTGATE_STORE"] = url = postgres.database()
        host.grant(ASKS)
        agent_host = Host(host.folder / "agent", GRANTGATE_STORE=postgres.agent_url(url))
        with closing(agent_host), serving(host) as server:
            client = server.client(admin=True)
            with client.stream("GET", "/consent/stream") as response:
                events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
                assert next(events)["error"] is None
                with postgres.down():
                    assert next(events)["error"]
                    assert client.get("/consent").status_code == 503
                    assert "grantgate_pending_prompts NaN" in client.get("/metrics").text
                assert any(event["error"] is None for event in events)
                wire = agent_host.proxy()
                held = Held(host, wire)
                assert [prompt["consent_id"] for prompt in next(events)["prompts"]] == [held.id]
            assert client.get(held.path).json()["arguments"] == PAYMENT
            assert client.post(held.path, json={"decision": "deny_forever"}).json()["acl_row"]
            assert held.denial() == "consent_denied"
            eventually(lambda: agent_host.gate().decider().policy.acl)
            assert denial_of(wire.call("send")) == "acl_deny"
            eventually(lambda: len(client.get(f"{agent_path()}/mcp/audit").json()["records"]) == 2)


def test_a_deny_forever_row_in_neotoma_can_be_removed_and_made_again_and_its_loss_is_told(host):
    with fake.serving(fake.FakeNeotoma()) as url:
        host.env |= {"NEOTOMA_BASE_URL": url, "NEOTOMA_BEARER_TOKEN": fake.TOKEN}
        host.grant(ASKS)
        wire = host.proxy()
        for _ in range(2):
            host.run("consent", "decide", Held(host, wire).id, "deny-forever")
            assert denial_of(wire.call("send")) == "acl_deny"
            [row] = host.json("acl", "list")
            host.run("acl", "remove", row["id"])
        held = Held(host, wire)
        refused = host.run("consent", "decide", held.id, "deny-forever", status=2, NEOTOMA_BEARER_TOKEN="wrong")
        assert "this call is denied, but later ones are not" in refused.stderr
        assert held.denial() == "consent_denied"
        host.close()
        # A worker ends when its home is gone.
        shutil.rmtree(host.home.path, ignore_errors=True)
