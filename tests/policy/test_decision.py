import pytest

from daemon_runtime.policy.acl import AclRow
from daemon_runtime.policy.calls import Call, ToolInfo
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.policy.subject import Identity, SubjectPolicy

NOW = 1_800_000_000  # in January 2027
CAPPED = {"op": "tool:bank:send", "param_constraints": {"max_amount": 10}}


def grant(*capabilities, **fields):
    return {"match_sub": "heron", "capabilities": list(capabilities), **fields}


def decider(*grants, identity=None, **policy):
    parsed = [AgentGrant.from_entity({"entity_id": f"g{at}", "snapshot": fields}) for at, fields in enumerate(grants)]
    caller = Identity(**{"subject": "heron", **(identity or {})})
    return Decider(SubjectPolicy(identity=caller, grants=parsed, **policy), NOW, str)


def send(amount=1, **more):
    return Call("bank", "send", {"amount": amount}, **more)


def code(*grants, call=None, **policy):
    return decider(*grants, **policy).decide(call or send()).code


def test_the_empty_policy_is_permissive():
    assert code() == "permissive"


def test_no_policy_denies_even_a_permissive_agent():
    assert code(unavailable="down") == "no_policy"


@pytest.mark.parametrize(
    ("policy", "expected"),
    [({}, "advisory"), ({"anyone_enforced": True}, "no_identity"), ({"default_ended": True}, "no_identity")],
)
def test_a_caller_without_a_subject(policy, expected):
    assert code(identity={"subject": None}, **policy) == expected


def test_a_grant_id_sheds_no_cap_of_another_live_grant():
    capped = grant({"op": "tool:bank:send", "param_constraints": {"max_amount": 10}}, match_iss="other")
    codes = [code(grant("tool:*"), capped, call=send(amount=it), identity={"grant_id": "g0"}) for it in (10, 11)]
    assert codes == ["granted", "constraint"]


def test_with_a_grant_id_only_that_grant_permits():
    grants = grant("tool:*"), grant("retrieve", match_iss="other"), grant("tool:*", status="suspended")
    codes = [code(*grants, identity={"grant_id": id}) for id in ("g0", "g1", "g2", "elsewhere")]
    assert codes == ["granted", "not_granted", "suspended", "wrong_grant"]


@pytest.mark.parametrize("enforcement", ["permissive", "shadow", "enforced"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"status": "suspended"}, "suspended"),
        ({"status": " Revoked "}, "revoked"),
        ({"expires_at": "2027-01-01"}, "expired"),
        ({"match_thumbprint": "another"}, "wrong_key"),
        *[
            (fields, "unreadable")
            for fields in (
                {"status": "paused"},
                {"expires_at": "soon"},
                {"expire_at": "2027-01-01"},
                {"Status": "revoked"},
                {"capabilities": 7},
                {"capabilities": [{"Op": "tool:*"}]},
                {"recipients": "alice"},
            )
        ],
    ],
    ids=str,
)
def test_without_a_live_grant_every_mode_denies(enforcement, fields, expected):
    assert code(grant("tool:*", enforcement=enforcement) | fields) == expected


def test_one_live_grant_is_enough_and_a_dead_one_gives_nothing():
    assert code(grant("tool:*", status="revoked"), grant("tool:bank:send")) == "granted"
    assert code(grant("tool:*", status="revoked"), grant("retrieve")) == "not_granted"


def test_a_decider_knows_when_a_grant_will_expire():
    assert decider(grant("tool:*", expires_at="2030-01-01T01:00:00+01:00")).valid_until == 1893456000


@pytest.mark.parametrize(
    ("grants", "policy", "mode"),
    [
        ([grant()], {}, "permissive"),
        ([grant("retrieve")], {}, "permissive"),
        ([grant("builtin:Read")], {}, "enforced"),
        ([grant("tools:bank:send")], {}, "enforced"),
        ([grant("tool:*", enforcement="permissive")], {"was_enforced": True}, "permissive"),
        ([grant(enforcement="permissive"), grant(enforcement="shadow")], {}, "shadow"),
        ([grant(enforcement="shadow"), grant(enforcement="enforced", status="revoked")], {}, "enforced"),
        ([], {"was_enforced": True}, "enforced"),
        ([], {"default_ended": True}, "enforced"),
        ([grant(enforcement="permissive")], {"default_ended": True}, "enforced"),
        ([grant(enforcement="shadow")], {"default_ended": True}, "shadow"),
    ],
)
def test_mode(grants, policy, mode):
    assert decider(*grants, **policy).mode == mode


@pytest.mark.parametrize(
    "fields",
    [
        {"aauth_sub": "heron", "capabilities": ["retrieve", "tool:bank:send"]},
        {"match_sub": " heron ", "capabilities": "retrieve , tool:bank:send,"},
        {"match_sub": "heron", "capabilities": '["retrieve", {"op": "Tool:bank:send"}]'},
        {"match_sub": "heron", "capabilities": ["retrieve", "tool:*"], "tool_capabilities": ["tool:bank:send"]},
    ],
)
def test_the_shapes_that_stores_hold_read_the_same(fields):
    parsed = AgentGrant.from_entity(fields)
    assert (parsed.match_sub, parsed.ops) == ("heron", {"retrieve", "tool:bank:send"})
    assert parsed.tool_grants == {"bank:send": {}}


@pytest.mark.parametrize("wildcard", ["tool:*", "tool:bank:*"])
def test_a_wildcard_never_masks_a_cap(wildcard):
    assert code(grant(wildcard), grant(CAPPED), call=send(11)) == "constraint"
    assert code(grant(wildcard, CAPPED), call=Call("bank", "a:b", {})) == "granted"


@pytest.mark.parametrize(
    "entry",
    [
        {"op": "tool:bank:send", "param_constraint": {"max_amount": 10}},
        {"op": "tool:bank:send", "constraints": {"max_amount": 10}},
        {"op": "tool:bank:send", "max_amount": 10},
        {"op": "tool:bank:send", "param_constraints": {"max_amount": "10"}},
        {"op": "tool:bank:send", "consent": "yes"},
        {"op": "tool:bank:send", "limit": [{"calls": 1, "per": "1m"}]},
        {"op": "tool:bank:send", "limits": [{"calls": 1, "per": "1m", "burst": 2}]},
        {"op": "tools:bank:send"},
    ],
    ids=str,
)
def test_a_malformed_entry_denies_and_still_outranks_a_wildcard(entry):
    assert code(grant("tool:*", entry)) == "malformed_grant"
    assert not decider(grant("tool:*", entry)).shows("tool", "bank", "send")


def test_unknown_keys_are_ignored_and_named():
    decision = decider(grant({"op": "tool:bank:send", "param_constraints": {"geo_fence": 1}})).decide(send())
    assert (decision.allowed, decision.ignored) == (True, ("geo_fence",))


def test_the_terms_of_every_satisfied_entry_apply():
    asking = {"op": "tool:bank:send", "param_constraints": {"min_amount": 5}, "consent": "always"}
    limited = CAPPED | {"limits": [{"calls": 1, "per": "run"}]}
    decisions = [decider(grant(limited, asking)).decide(send(amount)) for amount in (1, 7, 20)]
    assert [(it.allowed, it.asks, len(it.bill.charges) if it.bill else 0) for it in decisions] == [
        (True, False, 1),
        (True, True, 1),
        (True, True, 0),
    ]


def test_mutating_asks_unless_the_tool_is_known_to_be_read_only():
    gate = decider(grant({"op": "tool:*", "consent": "mutating"}))
    assert [gate.decide(send(tool=tool)).asks for tool in (None, ToolInfo(), ToolInfo(read_only=True))] == [
        True,
        True,
        False,
    ]


def test_shadow_says_what_it_would_have_done_and_allows():
    shadow = decider(grant(CAPPED, {"op": "tool:bank:close", "consent": "always"}, enforcement="shadow"))
    decisions = [shadow.decide(it) for it in (send(), send(11), Call("bank", "wipe", {}), Call("bank", "close", {}))]
    assert [it.code for it in decisions] == ["granted", "shadow_deny", "shadow_deny", "shadow_ask"]
    assert all(it.allowed and not it.asks for it in decisions)
    assert shadow.shows("tool", "bank", "wipe")


def row(effect, tool="send"):
    return AclRow.from_fields("row", {"operator": "*", "agent": "*", "tool": tool, "effect": effect})


@pytest.mark.parametrize("enforcement", ["permissive", "shadow", "enforced"])
@pytest.mark.parametrize("denial", [row("deny"), row("deny", "b*:s?nd"), row("refuse"), row("pre_approve", None)])
def test_an_acl_deny_or_a_broken_row_denies_in_every_mode(enforcement, denial):
    assert code(grant("tool:*", enforcement=enforcement), acl=[row("pre_approve"), denial]) == "acl_deny"


def test_pre_approval_skips_the_question_and_widens_nothing():
    asking = grant(CAPPED | {"consent": "always"})
    assert decider(asking, acl=[row("allow")]).decide(send()).asks
    assert code(asking, acl=[row("allow"), row("pre_approve")]) == "pre_approved"
    assert code(asking, acl=[row("pre_approve")], call=send(11)) == "constraint"


def test_tool_star_covers_no_built_in_and_the_reverse():
    assert code(grant("tool:*"), call=Call("builtin", "Read", {}, kind="builtin")) == "not_granted"
    assert code(grant("builtin:*"), call=Call("builtin", "Read", {})) == "not_granted"


@pytest.mark.parametrize(
    ("uri", "allowed"),
    [
        ("file:///data/a?b=[1]", True),
        ("file:///data/a..b", True),
        ("file:///data/../etc", False),
        ("file:///data/%2e%2E/etc", False),
        ("file:///data/.\t./etc", False),
        ("file:///database", False),
    ],
)
def test_a_resource_glob_cannot_be_climbed_out_of(uri, allowed):
    assert decider(grant("resource:fs:file:///data/*")).decide(Call("fs", uri, {}, kind="resource")).allowed == allowed


@pytest.mark.parametrize(
    ("capabilities", "opens"),
    [
        (["tool:*"], True),
        (["tool:bank:*"], True),
        (["tool:other:*"], False),
        ([{"op": "tool:bank:*", "consent": "mutating"}, "tool:*"], False),
    ],
)
def test_only_a_bare_wildcard_opens_a_whole_server(capabilities, opens):
    gate = decider(grant(*capabilities))
    assert gate.opens("bank") == gate.shows("resource", "bank", "x://y") == gate.shows("prompt", "bank", "p") == opens
