import json
import time

from daemon_runtime.base.timestamps import format_time
from tests.benchmarks._measure import made_up_record
from tests.console.calls import ASKS, PAYMENT, Held, agent_path, pending
from tests.support.host import AGENT
from tests.support.wire import denial_of

HERON = agent_path()
WREN = "wren@example.org"


def decide(client, held, decision, path=None):
    return client.post(path or held.path, json={"decision": decision})


def test_each_answer(host, wire, server):
    client = server.client()
    for tool, decision, denial in [
        ("send", "allow", None),
        ("send", "deny", "consent_denied"),
        ("send", "allow_for_session", None),
        ("delete", "deny_forever", "consent_denied"),
    ]:
        held = Held(host, wire, tool)
        assert client.get(held.path).json()["arguments"] == PAYMENT
        answered = decide(client, held, decision).json()
        assert (answered["decision"], held.denial()) == (decision, denial)
        assert decide(client, held, "allow").status_code == client.get(held.path).status_code == 409
    assert [denial_of(wire.call(tool, PAYMENT)) for tool in ("send", "delete")] == [None, "acl_deny"]
    assert [row["id"] for row in host.json("acl", "list")] == [answered["acl_row"]]
    assert wire.calls_run() == ["send"] * 3


def test_only_the_prompts_operator_or_an_admin_of_its_agent_answers(host, server):
    subject = "spiffe://example.org/team a/heron"
    nameless = Held(host, host.proxy(sub=None), "ask", {})
    assert decide(server.client(), nameless, "deny").status_code == 200
    host.grant(ASKS, sub=subject)
    held = Held(host, host.proxy(sub=subject))
    for stranger in (server.client("lead"), server.client("other", admin="wren*")):
        assert stranger.get("/consent").json()["prompts"] == []
        assert decide(stranger, held, "allow").status_code == stranger.get(held.path).status_code == 403
    admin = server.client("admin", admin="spiffe:*")
    wrong_paths = [f"{agent_path(agent)}/mcp/consent/{held.id}" for agent in (AGENT, "*")]
    assert [decide(admin, held, "allow", path).status_code for path in wrong_paths] == [404, 404]
    assert pending(host) == [held.prompt]
    assert decide(admin, held, "allow").status_code == 200
    assert held.denial() is None
    assert host.records()[-1]["consent_by"] == "admin"
    assert decide(admin, held, "allow", wrong_paths[0]).status_code == 404
    assert decide(stranger, held, "allow").status_code == 403


def test_a_stream_carries_only_its_operators_prompts_and_ends_with_the_token(host, wire, server):
    with server.client().stream("GET", "/consent/stream") as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
        assert next(events)["prompts"] == []
        Held(host, host.proxy(OPERATOR_ID="lead"))
        held = Held(host, wire)
        assert [prompt["consent_id"] for prompt in next(events)["prompts"]] == [held.id]
        wire.stop()
        assert next(events)["prompts"] == []
        host.run("operator", "revoke", "ops")
        assert list(events) == []


def test_an_admin_changes_the_acl_of_its_own_agents_only(host, wire, server):
    admin, scoped = server.client("admin", admin=True), server.client("lead", admin="heron@*")
    row = {"operator": "*", "tool": "send", "effect": "pre_approve"}
    added = [scoped.post(f"{HERON}/mcp/acl", json=row) for _ in range(2)]
    assert [response.status_code for response in added] == [201, 200]
    assert added[0].json() == added[1].json()
    assert wire.call("send") and wire.calls_run() == ["send"]
    assert scoped.post("/agents/*/mcp/acl", json=row).status_code == 403
    everyone = admin.post("/agents/*/mcp/acl", json=row | {"effect": "deny"}).json()
    wrens = admin.post(f"{agent_path(WREN)}/mcp/acl", json=row).json()
    assert denial_of(wire.call("send")) == "acl_deny"

    for path in (HERON, "/agents/*"):
        assert scoped.get(f"{path}/mcp/acl").json()["rows"] == [
            added[0].json() | {"removable": True},
            everyone | {"removable": False},
        ]
        for foreign in (everyone, wrens):
            assert scoped.delete(f"{path}/mcp/acl", params={"id": foreign["id"]}).status_code in (403, 404)
    theirs = admin.post("/agents/wren*/mcp/acl", json=row).json()
    assert scoped.get("/agents/wren*/mcp/acl").json()["rows"] == [everyone | {"removable": False}]
    assert scoped.delete(f"{HERON}/mcp/acl").status_code == 400
    assert scoped.delete(f"{HERON}/mcp/acl/{added[0].json()['id']}").status_code == 200
    assert admin.delete("/agents/*/mcp/acl", params={"id": everyone["id"]}).status_code == 200
    assert [row["id"] for row in admin.get("/agents/*/mcp/acl").json()["rows"]] == [wrens["id"], theirs["id"]]
    Held(host, wire)


def every_record(client, path, **query):
    found, cursor = [], ""
    while cursor is not None:
        page = client.get(f"{path}/mcp/audit", params=query | {"cursor": cursor}).json()
        assert len(page["records"]) <= query.get("limit", 100)
        found += [int(record["call_id"].removeprefix("bench-")) for record in page["records"]]
        cursor = page["next_cursor"]
    return found


def test_the_trail_is_filtered_and_paged_without_gaps(host, server):
    start = time.time() - 10_000
    # Pairs share an instant, and the rare ones are further apart than one request reads.
    rare = {"operator": "lead", "result": "denied", "summary": '{"to":"bc1qMallory"}'}
    records = [
        made_up_record(n, start + n // 2, WREN, **rare) if n % 4500 == 0 else made_up_record(n, start + n // 2, AGENT)
        for n in range(9001)
    ]
    with host.store() as store:
        store.deliver(records)
    admin, scoped = server.client("admin", admin=True), server.client("lead", admin="wren*")
    assert sorted(every_record(admin, "/agents/*", limit=999)) == list(range(9001))
    rare_ones = [9000, 4500, 0]
    for query in ({"operator": "lead"}, {"result": "denied"}, {"q": "MALLORY bank:send"}):
        assert every_record(admin, "/agents/*", limit=2, **query) == rare_ones
    assert every_record(admin, agent_path(WREN)) == every_record(admin, "/agents/w*") == rare_ones
    assert every_record(scoped, "/agents/*") == rare_ones
    assert every_record(scoped, "/agents/h*") == every_record(admin, HERON, operator="lead") == []
    assert every_record(admin, agent_path(WREN), operator="lead", limit=1) == rare_ones
    period = {"since": format_time(start + 1), "until": format_time(start + 3)}
    assert every_record(admin, HERON, limit=1, **period) == [5, 4, 3, 2]

    for client, allowed in ((admin, 8998), (scoped, 0)):
        chart = client.get("/agents/*/mcp/audit/summary", params={"since": "24h"}).json()
        assert [sum(it[result] for it in chart["buckets"]) for result in ("allowed", "denied")] == [allowed, 3]
        assert chart["complete"]
        assert [index for index, it in enumerate(chart["buckets"]) if it["denied"]] == [42, 43, 44]


def test_agents_show_their_limits_and_are_suspended_restored_and_revoked(host, server):
    host.grant({"op": "tool:bank:send", "limits": [{"sum": "amount_sats", "max": 20, "per": "1h"}]})
    host.grant("tool:bank:echo", match_iss="https://example.org")
    host.grant(sub=WREN)
    gate, client = host.gate(), server.client(admin="heron*")
    assert gate.authorize("bank", "send", PAYMENT)
    [agent] = client.get("/agents").json()["agents"]
    assert (agent["agent_sub"], agent["mode"]) == (AGENT, "enforced")
    assert [(it["used"], it["most"]) for grant in agent["grants"] for it in grant["usage"]] == [(5, 20)]
    [status] = client.get("/agents/*/migration").json()["agents"]
    assert (status["agent_sub"], status["calls"], status["has_grant"]) == (AGENT, 1, True)

    for state, code in (("suspended", "suspended"), ("active", "granted"), ("revoked", "revoked")):
        changed = client.post(f"{HERON}/status", json={"status": state}).json()
        assert [grant["state"] for grant in changed["grants"]] == [state, state]
        assert gate.authorize("bank", "echo").decision.code == code
    assert client.post(f"{HERON}/status", json={"status": "active"}).status_code == 400
    assert client.post("/agents/heron2/status", json={"status": "revoked"}).status_code == 404


def test_a_grant_is_shown_with_what_its_roles_permit_and_deny(host, server):
    host.apply(
        {"role": "reader", "capabilities": ["tool:bank:echo"], "deny": ["tool:bank:wipe"]},
        {"match_sub": AGENT, "roles": ["reader"], "capabilities": ["tool:bank:send"], "deny": ["tool:bank:pay"]},
    )
    [agent] = server.client(admin=True).get("/agents").json()["agents"]
    [grant] = agent["grants"]
    assert (grant["roles"], grant["problems"]) == (["reader"], [])
    assert [it["op"] for it in grant["capabilities"]] == ["tool:bank:send", "tool:bank:echo"]
    assert [it["op"] for it in grant["deny"]] == ["tool:bank:pay", "tool:bank:wipe"]
