"""Merging lifts no term, whatever the agent's grants, roles and denies."""

import random

from daemon_runtime.admin.migration.merge import GrantMerge, holdings_of
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.role import Role
from daemon_runtime.policy.subject import Identity, SubjectPolicy

OPS = ["tool:*", "tool:s:*", "tool:s:*", "tool:s:pay", "tool:s:pay", "tool:s:Pay", "tool:s:list", "tool:t:*"]
TERMS = {
    "param_constraints": [{"max_n": 10}, {"allowed_to": ["a"]}, {}],
    "consent": ["always", "never"],
    "limits": [[{"calls": 5, "per": "1h"}], []],
    "expires_at": ["2001-01-01", "2999-01-01"],
}
LEARNED = [{}, {"param_constraints": {"max_n": 1000}}, {"param_constraints": {"allowed_to": ["a", "b"]}}]
CALLS = [
    Call(server, tool, {"n": n, "to": to})
    for server, tool in (("s", "pay"), ("s", "list"), ("s", "other"), ("t", "pay"))
    for n, to in ((1, "a"), (500, "a"), (1, "b"))
]


def entries(chance):
    drawn = [
        {"op": chance.choice(OPS)} | {key: chance.choice(its) for key, its in TERMS.items() if chance.random() < 0.25}
        for _ in range(chance.randrange(3))
    ]
    return [it | random.Random(str(it)).choice([{}, {}, {"marks": ["m"]}, {"marks": []}]) for it in drawn]


def grants_of(fields):
    return [AgentGrant.from_entity({"entity_id": str(number), "snapshot": it}) for number, it in enumerate(fields)]


def decisions(fields, roles):
    policy = SubjectPolicy(identity=Identity(subject="a"), grants=grants_of(fields), roles=roles, was_enforced=True)
    return list(map(Decider(policy, 1.7e9, str).decide, CALLS))


def test_a_call_of_a_granted_tool_keeps_every_term():
    changes = 0
    for seed in (*range(700), 12044):
        chance = random.Random(seed)
        roles = {"r": Role.from_fields("r", {"role": "r", "capabilities": entries(chance)})}
        fields = [{"match_sub": "a", "capabilities": entries(chance)} for _ in range(3)]
        fields[0]["roles"] = chance.choice([[], [], ["r"]])
        fields[2] |= {"status": "suspended"} | chance.choice([{}, {"capabilities": []}])
        wanted = [
            {"op": op} | chance.choice(LEARNED) for op in chance.sample(["tool:s:pay", "tool:s:list"], 2)[seed % 2 :]
        ]
        *live, ended = grants_of(fields)
        merge = GrantMerge(live, holdings_of(live, [ended], roles), wanted, tighten=seed % 3 > 0, narrow=True)
        merged = [it | {"capabilities": after} for it, after in zip(fields, merge.entries(), strict=False)] + fields[2:]
        changes += merged != fields
        for call, before, after in zip(CALLS, decisions(fields, roles), decisions(merged, roles), strict=True):
            is_new = before.code == "not_granted" and any(it["op"] == call.op for it in wanted)
            if after.allowed and not is_new:
                case = (seed, call, fields, roles["r"].fields, merged)
                assert before.allowed, case
                assert after.asks >= before.asks, case
                assert bool(after.bill) >= bool(before.bill), case
                assert {*after.marks} >= {*before.marks}, case
    assert changes > 230
