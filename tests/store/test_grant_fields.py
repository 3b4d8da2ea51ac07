"""Denies, roles, files, hosts, variables and sub-agents are stored whole on every back end."""

import itertools
import os

import pytest
from msgspec.structs import replace

from daemon_runtime.admin.grants.registry import delete_grants, list_grants, list_roles, select, set_status
from daemon_runtime.policy.grant import FORMAT, FORMAT_KEY, AgentGrant
from daemon_runtime.store.protocol import GRANT, ROLE, Change
from daemon_runtime.store.schemas import our_schemas
from tests.store.neotoma import test_real_server as real
from tests.store.neotoma.conftest import neotoma  # noqa: F401
from tests.store.postgres.conftest import postgres  # noqa: F401

FIRST = {
    "deny": [{"op": "tool:bank:wipe"}, {"op": "tool:bank:pay", "param_constraints": {"allowed_to": ["é€🙂"]}}],
    "files": {"write": ["${CWD}"], "read": ["/opt/b", "/opt/a"], "deny": ["**/.env"]},
    "hosts": ["docs.example.org", "*.git.example.org"],
    "env": ["GH_TOKEN"],
}
SECOND = {"deny": [{"op": "tool:bank:echo"}], "files": {"read": ["/opt/a"]}, "hosts": [], "env": ["B", "A"]}
NEW_FIELDS = [*FIRST, "roles", "subagents", FORMAT_KEY]
BANK = [{"op": "tool:bank:*"}, {"op": "builtin:Read"}]
RETRIEVE = {"op": "retrieve", "entity_types": ["note"]}


@pytest.fixture(params=["embedded", "postgres", "neotoma", *(["real neotoma"] if real.URL else [])])
def store(request, host):
    if request.param == "postgres":
        host.env["GRANTGATE_STORE"] = request.getfixturevalue("postgres").database()
    elif request.param == "neotoma":
        request.getfixturevalue("neotoma")
    elif request.param == "real neotoma":
        host.env |= {"NEOTOMA_BASE_URL": real.URL, "NEOTOMA_BEARER_TOKEN": real.TOKEN}
    with host.store() as store:
        yield store


@pytest.fixture
def name():
    return f"heron-{os.urandom(4).hex()}"


def new_fields(fields):
    return {key: fields[key] for key in NEW_FIELDS if key in fields}


@pytest.mark.parametrize("theirs", [[], [RETRIEVE]])
def test_a_grants_fields_are_set_changed_removed_and_set_back(host, store, name, theirs):
    # As the first release registered it.
    schema = our_schemas()[GRANT]
    store.extend_schema(replace(schema, fields={k: v for k, v in schema.fields.items() if k not in NEW_FIELDS}))
    host.apply({"role": name, "capabilities": []})
    with_role = FIRST | {"roles": [name]}
    for fields in ({}, with_role, SECOND, with_role, {}, with_role, {"env": ["A"]}, {"env": ["B"]}, {"env": ["A"]}, {}):
        grant = {"match_sub": name, "capabilities": [*theirs, *BANK], **fields}
        assert [host.apply(grant)[0].action != "unchanged" for _ in range(2)] == [True, False]
        [stored] = select(list_grants(store), name)
        expected = fields and fields | {FORMAT_KEY: FORMAT}
        assert new_fields(store.get(stored.grant.grant_id).snapshot) == new_fields(stored.grant.fields) == expected
        assert stored.problems == []


def test_a_roles_fields_are_set_changed_removed_and_set_back(host, store, name):
    for fields in (FIRST, SECOND, FIRST, {}, FIRST):
        host.apply({"role": name, "capabilities": BANK, **fields}, {"role": name.upper(), "capabilities": []})
        role = list_roles(store)[name]
        assert (new_fields(role.fields), role.fields["capabilities"], role.problem) == (fields, BANK, "")
        assert store.get(role.entity_id).snapshot == role.fields
    assert list_roles(store)[name.upper()].fields["capabilities"] == []


def test_subagents_are_set_changed_removed_and_set_back(host, store, name):
    role, grant = host.apply({"role": name, "capabilities": BANK}, {"match_sub": name, "capabilities": BANK})
    first, second = {"reviewer": ["builtin:Read"], "writer": []}, {"reviewer": []}
    for kind, entity_id in ((ROLE, role.stored.entity_id), (GRANT, grant.stored.grant.grant_id)):
        for subagents in (first, second, first, None, {}, first):
            store.write([Change(kind, {"subagents": subagents}, entity_id)])
            assert store.get(entity_id).snapshot.get("subagents") == subagents


def test_a_grant_that_is_deleted_and_made_again_keeps_nothing(host, store, name):
    host.grant(*BANK, sub=name, **FIRST)
    set_status(store, name, "revoked", "a test")
    delete_grants(store, name)
    fields = store.get(host.grant("tool:bank:echo", sub=name)).snapshot
    assert (new_fields(fields), AgentGrant.from_entity(fields).ops) == ({}, {"tool:bank:echo"})


@pytest.mark.parametrize("store", ["neotoma", *(["real neotoma"] if real.URL else [])], indirect=True)
@pytest.mark.parametrize("theirs", [[], [RETRIEVE]])
def test_no_state_on_the_way_mixes_the_policy_of_two_grants(host, store, name, theirs):
    """Neotoma has no transactions, and a gate may read an entity after any of its observations."""

    def policy(fields):
        grant = AgentGrant.from_entity(fields)
        return grant.ops, grant.enforcement, grant.expires_at, new_fields(grant.fields)

    host.apply({"role": name, "capabilities": BANK})
    grants = [
        {"capabilities": [*theirs, "tool:bank:echo"]},
        {"capabilities": BANK, "enforcement": "shadow", **FIRST},
        {"capabilities": [], "roles": [name], "expires_at": "2099-01-01", **SECOND},
    ]
    applied = []
    for grant in itertools.chain(*itertools.permutations(grants, 2)):
        stored = host.apply({"match_sub": name, **grant})[0].stored.grant
        applied.append(policy(stored.fields))
    observations = (observation.fields for observation in store.history(stored.grant_id))
    seen = map(policy, itertools.accumulate(observations, lambda state, fields: state | fields))
    assert [state for state, _ in itertools.groupby(seen)] == [state for state, _ in itertools.groupby(applied)]
