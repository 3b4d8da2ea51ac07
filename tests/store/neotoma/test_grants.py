"""Our writes and Neotoma's own admission, which reads the same entities."""

import pytest

from daemon_runtime.admin.grants.registry import apply_grants, list_grants, set_status
from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.store.contract import CAPPED
from daemon_runtime.store.neotoma.diagnosis import repairs
from daemon_runtime.store.protocol import GRANT, Change
from daemon_runtime.sync.refresh import refresh
from tests.support.host import AGENT
from tests.support.unchecked import commit

RETRIEVE = {"op": "retrieve", "entity_types": ["note"]}
KEY = "NzbLsXh8uDCcd-6MNwXF4W_7noWXFZAfHkxZsRGC9Xs"


def existing(neotoma, *capabilities, sub=AGENT, **fields):
    fields = {"label": "a", "status": "active", "match_sub": sub, "capabilities": list(capabilities)} | fields
    return neotoma.put(GRANT, **fields)


def only_grant(store):
    [stored] = list_grants(store)
    return stored.grant


@pytest.mark.parametrize("identity", [{}, {"match_iss": "https://example.org"}, {"match_thumbprint": KEY}])
@pytest.mark.parametrize("capabilities", [[], [CAPPED]])
def test_a_grant_without_neotoma_ops_admits_nobody_until_it_has_one(store, neotoma, identity, capabilities):
    fields = {"match_sub": AGENT, **identity}
    [first] = apply_grants(store, [fields | {"capabilities": capabilities}])
    assert not neotoma.admits(AGENT, KEY, neotoma.states)
    assert (first.stored.grant.match_sub, first.stored.grant.match_thumbprint) == (
        AGENT,
        fields.get("match_thumbprint"),
    )
    assert apply_grants(store, [fields | {"capabilities": capabilities}])[0].action == "unchanged"
    apply_grants(store, [fields | {"capabilities": [RETRIEVE, *capabilities]}])
    assert neotoma.admits(AGENT)
    assert (only_grant(store).grant_id, only_grant(store).match_thumbprint) == (
        first.stored.grant.grant_id,
        fields.get("match_thumbprint"),
    )


@pytest.mark.parametrize("theirs", [[], [RETRIEVE]])
def test_adding_tools_never_takes_admission_away(store, neotoma, theirs):
    grant_id = existing(neotoma, *theirs)
    apply_grants(store, [{"match_sub": AGENT, "capabilities": [CAPPED]}])
    assert all(neotoma.admits(AGENT, grants=[state]) for state in neotoma.states if "label" in state)
    snapshot = neotoma.get(grant_id)["snapshot"]
    assert (snapshot["capabilities"], snapshot["tool_capabilities"]) == (theirs, [CAPPED])
    neotoma.revoke(grant_id, {})
    assert only_grant(store).status == "revoked"


def test_an_op_that_would_break_the_grant_is_refused(store, neotoma):
    existing(neotoma, RETRIEVE)
    with pytest.raises(InputError, match="entity_types"):
        apply_grants(store, [{"match_sub": AGENT, "capabilities": ["retrieve"]}])
    assert neotoma.admits(AGENT)


def test_admission_that_is_tied_to_a_key_stays_so(store, neotoma):
    existing(neotoma, RETRIEVE, sub=None, match_thumbprint=KEY)
    apply_grants(store, [{"match_sub": AGENT, "match_thumbprint": KEY, "capabilities": [RETRIEVE, CAPPED]}])
    assert neotoma.admits(thumbprint=KEY)
    assert not neotoma.admits(AGENT)
    assert only_grant(store).match_sub == AGENT


@pytest.mark.parametrize(("theirs", "level"), [([], "warn"), ([RETRIEVE], "fail")])
def test_a_broken_grant_is_read_found_and_repaired(store, neotoma, theirs, level):
    existing(neotoma, *theirs, CAPPED)
    before = only_grant(store)
    assert before.tool_constraints("wallet", "send") == CAPPED["param_constraints"]
    [_, finding] = store.diagnose()
    assert (finding.level, "`grantgate schema repair`" in finding.detail) == (level, True)
    commit(store, [change for _, change in repairs(store)])
    assert [it.entry for it in only_grant(store).capabilities] == [it.entry for it in before.capabilities]
    assert ([it.level for it in store.diagnose()], repairs(store)) == (["ok"], [])
    assert neotoma.admits(AGENT, grants=neotoma.states) == neotoma.admits(AGENT) == bool(theirs)
    # A gate may read the grant between any two of its fields.
    states = [AgentGrant.from_entity(state) for state in neotoma.states if "label" in state]
    assert {(grant.match_sub, *grant.tool_grants) for grant in states} == {(AGENT, "wallet:send")}


@pytest.mark.parametrize("capabilities", [[RETRIEVE], [RETRIEVE, CAPPED], "retrieve, tool:wallet:send", 42])
def test_the_status_of_any_grant_can_be_changed(store, neotoma, capabilities):
    grant_id = neotoma.put(GRANT, label="a", status="active", match_sub=AGENT, capabilities=capabilities)
    for status in ("suspended", "active", "suspended", "active", "revoked"):
        set_status(store, AGENT, status, f"now {status}")
        snapshot = neotoma.get(grant_id)["snapshot"]
        assert (snapshot["status"], snapshot["status_reason"]) == (status, f"now {status}")
        assert (snapshot["capabilities"], snapshot["match_sub"]) == (capabilities, AGENT)


@pytest.mark.parametrize("capabilities", [[CAPPED], [RETRIEVE]])
def test_subjects_that_differ_only_in_case_keep_their_own_grants(store, neotoma, capabilities):
    existing(neotoma, RETRIEVE, sub="heron")
    apply_grants(store, [{"match_sub": sub, "capabilities": capabilities} for sub in ("Heron", "HERON")])
    set_status(store, "Heron", "revoked", "test")
    statuses = {it.grant.match_sub: it.grant.status for it in list_grants(store)}
    assert statuses == {"heron": "active", "Heron": "revoked", "HERON": "active"}


def test_a_new_grant_does_not_land_on_one_that_was_given_to_another_agent(store, neotoma):
    neotoma.edit(existing(neotoma, RETRIEVE), match_sub="wren")
    apply_grants(store, [{"match_sub": AGENT, "capabilities": [RETRIEVE]}])
    assert {it.grant.match_sub for it in list_grants(store)} == {AGENT, "wren"}


def test_going_to_shadow_and_back_never_passes_through_enforced(store, neotoma):
    grant_id = existing(neotoma, RETRIEVE)
    for tools, mode in (([CAPPED], "shadow"), (None, None)):
        store.write([Change(GRANT, {"tool_capabilities": tools, "enforcement": mode}, grant_id)])
    assert {AgentGrant.from_entity(state).mode({}) for state in neotoma.states} == {None, "shadow"}


def test_a_deleted_grant_admits_nobody(store, neotoma):
    store.delete(existing(neotoma, RETRIEVE))
    assert (list_grants(store), neotoma.admits(AGENT)) == ([], False)


def test_subjects_match_exactly_and_an_unreadable_grant_harms_only_its_own(host, store, neotoma):
    for number in range(600):
        existing(neotoma, "tool:bank:wipe", sub=f"{number}-{AGENT}")
    existing(neotoma, "tool:bank:echo", label="cut in half \ud83d")
    existing(neotoma, {"no": "op"}, sub="wren")
    refresh(store)
    assert [host.gate().authorize("bank", tool).allowed for tool in ("echo", "wipe")] == [True, False]
    assert "has no `op`" in host.gate("wren").authorize("bank", "echo").reason
    assert len(list_grants(store)) == 602
    assert not any("search" in body for body in neotoma.sent("/entities/query"))
