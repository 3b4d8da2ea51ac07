"""Policy through the HTTP API, and how far a team's admin reaches."""

import json

from tests.support.serving import serving

OWN, OTHER = "team-a/heron", "team-b/wren"
SHARED = {"op": "tool:bank:send", "limits": [{"calls": 5, "per": "1h", "shared": True}]}
FLEET = [
    {"role": "reader", "capabilities": ["tool:bank:balance"]},
    {"role": "payer", "capabilities": [SHARED]},
    {"match_sub": OWN, "roles": ["reader"]},
    {"match_sub": OTHER, "match_thumbprint": "wrens-key", "roles": ["payer"]},
]


def send(client, agent, verb, items, status=200, **more):
    response = client.post(f"/agents/{agent}/grant/{verb}", json={"text": json.dumps(items), **more})
    assert response.status_code == status, response.text
    return response.json()


def test_policy_through_the_api(host):
    with serving(host) as server:
        admin, team = server.client("root", admin=True), server.client("ann", admin="team-a/*")
        send(admin, "*", "apply", FLEET, reason="first")
        check_review_and_apply(team, host)
        check_the_bounds_of_a_team(team)
        check_allow_and_freeze(admin, team, host)

        changes = team.get("/agents/*/history").json()["changes"]
        assert {it["name"] for it in changes} == {"reader", OWN, "team-a/*", "*"}
        assert [(it["action"], it["by"], it["reason"]) for it in changes if it["name"] == OWN] == [
            ("allow --end", "ann", ""), ("allow", "ann", "incident"),
            ("apply", "ann", "needs it"), ("apply", "root", "first"),
        ]  # fmt: skip
        assert OTHER not in team.get("/agents/*/grant").json()["text"]
        pruned = send(admin, "*", "apply", FLEET[:3], prune=True)["changes"]
        assert ("revoked", OTHER) in [(it["action"], it["name"]) for it in pruned]
        assert team.delete(f"/agents/{OTHER}/grant").status_code == 403
        assert len(admin.delete(f"/agents/{OTHER}/grant").json()["deleted"]) == 1


def check_review_and_apply(team, host):
    read = team.get(f"/agents/{OWN}/grant").json()
    assert team.post(f"/agents/{OWN}/grant/review", json={"text": read["text"]}).json()["changes"] == []
    wider = FLEET[2] | {"capabilities": ["tool:bank:echo"]}
    review = send(team, OWN, "review", wider)
    assert (review["effect"], review["digest"]) == ("widens", read["digest"])
    assert review["changes"][0]["lines"] == ["+ capabilities: tool:bank:echo"]
    assert not host.gate(OWN).authorize("bank", "echo").allowed
    applied = send(team, OWN, "apply", wider, digest=read["digest"], reason="needs it")
    assert host.gate(OWN).authorize("bank", "echo").allowed
    assert applied["digest"] == team.get(f"/agents/{OWN}/grant").json()["digest"]
    send(team, OWN, "apply", FLEET[2], 409, digest=read["digest"])
    assert "the text:1: unknown key" in send(team, OWN, "review", {"match_sub": OWN, "capabilites": []}, 400)["error"]


def check_the_bounds_of_a_team(team):
    for items in (
        FLEET[0],
        FLEET[3],
        {"operator": "*", "agent": "*", "tool": "*", "effect": "pre_approve"},
        {"match_sub": OWN, "match_thumbprint": "wrens-key"},
        {"match_thumbprint": "a-new-key"},
        {"match_sub": OWN, "roles": ["payer"]},
        {"match_sub": OWN, "capabilities": [{"op": "store", "entity_types": ["agent_grant"]}]},
    ):
        for path, verb in [(OWN, "review"), ("*", "apply")]:
            send(team, path, verb, items, 403)
    send(team, "*", "apply", FLEET[2], 403, prune=True)
    for glob in ("*", "team-*", f"team-a/x,{OTHER}"):
        assert team.post(f"/agents/{glob}/freeze", json={"reason": "x"}).status_code == 403
    assert team.post(f"/agents/{OTHER}/allow", json={"op": "tool:*", "for": "1h"}).status_code == 403
    assert team.get(f"/agents/{OTHER}/history").status_code == 403


def check_allow_and_freeze(admin, team, host):
    gate, allow = host.gate(OWN), f"/agents/{OWN}/allow"
    assert team.post(allow, json={"op": "tool:bank:list", "for": "1h", "reason": "incident"}).status_code == 201
    assert "already" in team.post(allow, json={"op": "tool:bank:echo", "for": "1h"}).json()["error"]
    assert gate.authorize("bank", "list").allowed
    assert team.delete(allow, params={"op": "tool:bank:list"}).status_code == 200
    assert not gate.authorize("bank", "list").allowed

    assert team.post("/agents/team-a/*/freeze", json={}).status_code == 400
    for client, glob in [(team, "team-a/*"), (admin, "team-b/*"), (admin, "*")]:
        assert client.post(f"/agents/{glob}/freeze", json={"reason": "drill"}).status_code == 200
    assert [(it["agents"], it["removable"]) for it in team.get("/freezes").json()["freezes"]] == [
        ("team-a/*", True),
        ("*", False),
    ]
    assert [team.delete(f"/agents/{glob}/freeze").status_code for glob in ("*", "team-a/*", "team-a/*")] == [
        403,
        200,
        404,
    ]
    assert "frozen" in gate.authorize("bank", "echo").reason
    admin.delete("/agents/*/freeze")
    assert gate.authorize("bank", "echo").allowed
