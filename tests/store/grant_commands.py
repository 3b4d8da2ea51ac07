"""What an operator's commands do on a back end. Mixed in beside `StoreContract`, which lies below them."""

from daemon_runtime.admin.grants.registry import apply_grants, list_grants, select, set_status
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.store.contract import CAPPED
from daemon_runtime.store.protocol import ENFORCED_FLAG


class GrantCommands:
    def test_an_applied_grant_keeps_its_meaning(self, store, name):
        fields = {"match_sub": name, "capabilities": [{"op": "retrieve", "entity_types": ["*"]}, CAPPED]}
        [applied] = apply_grants(store, [fields | {"expires_at": "2099-01-01", "enforcement": "shadow"}])
        grant = AgentGrant.from_entity(store.get(applied.stored.grant.grant_id))
        assert (grant.match_sub, grant.match_thumbprint, grant.enforcement) == (name, None, "shadow")
        assert grant.ops == {"retrieve", "tool:wallet:send"}
        assert grant.tool_constraints("wallet", "send") == CAPPED["param_constraints"]
        assert grant.expires_at == 4070908800

    def test_applying_again_replaces_what_the_grant_declares(self, store, name):
        first = {"match_sub": name, "capabilities": [CAPPED], "expires_at": "2099-01-01"}
        second = {"match_sub": name, "capabilities": ["tool:files:read"]}
        results = [apply_grants(store, [fields])[0] for fields in (first, second, second)]
        assert [result.action for result in results] == ["created", "updated", "unchanged"]
        [stored] = select(list_grants(store), name)
        assert (stored.grant.ops, stored.grant.expires_at) == ({"tool:files:read"}, None)

    def test_a_grant_is_suspended_restored_and_revoked(self, store, name):
        apply_grants(store, [{"match_sub": name, "capabilities": [CAPPED]}])
        for status in ("suspended", "active", "suspended", "revoked"):
            [stored] = set_status(store, name, status, f"now {status}")
            snapshot = store.get(stored.grant.grant_id).snapshot
            assert (snapshot["status"], snapshot["status_reason"]) == (status, f"now {status}")

    def test_an_enforced_agent_is_marked_for_every_host(self, store, name):
        apply_grants(store, [{"match_sub": name, "capabilities": [CAPPED]}])
        assert [
            it.snapshot["enforced"] for it in store.entities(ENFORCED_FLAG) if it.snapshot["agent_sub"] == name
        ] == [True]
