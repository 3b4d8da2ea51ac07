from contextlib import closing

from daemon_runtime.admin.grants.registry import delete_grants, set_status
from daemon_runtime.gate.agents import read_agents
from daemon_runtime.store.entity_table import EntityTable
from mcp_gateway.roster import Roster


def summary(agents):
    return {name: (it.mode, it.flagged, [grant.fields for grant in it.grants]) for name, it in agents.items()}


def test_the_roster_follows_each_kind_of_change_as_a_fresh_reading_would(host):
    roster = Roster(host.location)
    with host.store() as store, closing(EntityTable(host.location)) as table:
        for change in (
            lambda: host.grant("tool:bank:send", sub="heron"),
            lambda: host.apply({"role": "payer", "capabilities": []}, {"match_sub": "crane", "roles": ["payer"]}),
            lambda: host.apply({"role": "payer", "capabilities": ["tool:bank:send"]}),
            lambda: host.put("agent_grant", match_thumbprint="k" * 43, status="active", capabilities=[]),
            lambda: host.put("agent_key", statement_id="1", agent_sub="crane", thumbprint="k" * 43),
            lambda: set_status(store, "k" * 43, "suspended", "stolen"),
            lambda: set_status(store, "heron", "revoked", "retired"),
            lambda: delete_grants(store, "heron"),
            lambda: store.delete(host.grant(sub="tern", enforcement="permissive")),
        ):
            change()
            assert summary(roster.agents()) == summary(read_agents(table))
    assert list(roster.agents()) == ["crane", "heron"]
