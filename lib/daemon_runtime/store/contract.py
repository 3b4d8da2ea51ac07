"""What every back end must do, as pytest tests. Subclass `StoreContract` and give it a `store` fixture.

The store may hold other data, so each test works under names of its own.
"""

import os
import threading
from typing import Any

import pytest

from daemon_runtime.base.errors import StoreError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.store.protocol import ACL, GRANT, Change, EntityStore, Record, RecordQuery, Schema, position
from daemon_runtime.store.schemas import check_schemas, register_schemas

CAPPED = {"op": "tool:wallet:send", "param_constraints": {"max_amount_sats": 500, "to_allowlist": ["é€🙂"]}}


def record(agent: str, number: int, at: float = 1_700_000_000, **fields: object) -> Record:
    return {
        "call_id": f"{agent.partition('@')[0].lower()}-{number:05d}",
        "observed_at": format_time(at + number),
        "agent_sub": agent,
        "operator": "ops",
        "result": "allowed",
        "outcome": "unknown",
        **fields,
    }


def rule(name: str, **fields: object) -> Change:
    return Change(ACL, {"rule_id": name, "operator": "*", "agent": name, "tool": "x", "effect": "deny", **fields})


class StoreContract:
    @pytest.fixture
    def name(self, store: EntityStore) -> str:
        register_schemas(store)
        return f"a{os.urandom(6).hex()}"

    def test_a_written_entity_is_read_back(self, store: EntityStore, name: str) -> None:
        [written] = store.write([rule(name, tool="é€🙂 'x\"; --")])
        assert written.snapshot["tool"] == "é€🙂 'x\"; --"
        assert store.get(written.entity_id) == written
        assert written in store.entities(ACL)
        assert written not in store.entities(GRANT)
        assert store.get("ent_" + "0" * 24) is None

    def test_a_change_merges_by_identity_and_none_removes_a_field(self, store: EntityStore, name: str) -> None:
        [first] = store.write([rule(name, created_by="ops")])
        [second] = store.write([Change(ACL, {"rule_id": name, "effect": "allow"})])
        assert second.entity_id == first.entity_id
        assert second.snapshot == first.snapshot | {"effect": "allow"}
        [third] = store.write([Change(ACL, {"created_by": None}, first.entity_id)])
        assert "created_by" not in third.snapshot

    def test_each_change_is_kept_also_one_back_to_an_earlier_state(self, store: EntityStore, name: str) -> None:
        for effect in ("deny", "allow", "deny"):
            [entity] = store.write([rule(name, effect=effect)])
            assert (store.get(entity.entity_id), entity.snapshot["effect"]) == (entity, effect)
        history = store.history(entity.entity_id)
        assert [it.fields["effect"] for it in history if "effect" in it.fields] == ["deny", "allow", "deny"]
        assert history[0].observed_at <= history[-1].observed_at

    def test_a_write_with_a_wrong_id_changes_nothing(self, store: EntityStore, name: str) -> None:
        before = store.entities(ACL)
        with pytest.raises(StoreError):
            store.write([rule(name), Change(ACL, {"effect": "allow"}, "ent_" + "1" * 24)])
        assert store.entities(ACL) == before

    def test_a_deleted_entity_is_gone_and_can_be_made_again(self, store: EntityStore, name: str) -> None:
        [entity] = store.write([rule(name, created_by="ops")])
        store.delete(entity.entity_id)
        assert store.get(entity.entity_id) is None
        assert name not in [it.snapshot.get("rule_id") for it in store.entities(ACL)]
        store.write([rule(name)])
        [again] = [it for it in store.entities(ACL) if it.snapshot.get("rule_id") == name]
        assert "created_by" not in again.snapshot

    def test_a_listing_is_whole(self, store: EntityStore, name: str) -> None:
        store.write([rule(f"{name}-{number}", agent=name) for number in range(520)])
        assert sum(it.snapshot.get("agent") == name for it in store.entities(ACL)) == 520

    def test_a_grant_keeps_its_meaning(self, store: EntityStore, name: str) -> None:
        fields = {"match_sub": name, "label": name, "status": "active", "capabilities": [CAPPED]}
        [first] = store.write([Change(GRANT, fields | {"expires_at": "2099-01-01T00:00:00Z"})])
        grant = AgentGrant.from_entity(first)
        assert (grant.match_sub, grant.expires_at) == (name, 4070908800)
        assert grant.tool_constraints("wallet", "send") == CAPPED["param_constraints"]
        update = {"status": "revoked", "capabilities": [{"op": "tool:files:read"}], "expires_at": None}
        store.write([Change(GRANT, update, first.entity_id)])
        [grant] = [AgentGrant.from_entity(it) for it in store.entities(GRANT) if it.entity_id == first.entity_id]
        assert (grant.status, grant.ops, grant.expires_at) == ("revoked", {"tool:files:read"}, None)

    def test_schemas_register_once_and_only_grow(self, store: EntityStore, name: str) -> None:
        assert check_schemas(store) == register_schemas(store) == []
        kind = "note_" + "".join(chr(ord("g") + int(digit, 16) % 10) for digit in name) + "_item"
        text = {"type": "string"}
        assert store.schema(kind) is None
        store.extend_schema(Schema(kind, "1.0.0", {"slug": text, "a": text}, ["slug"]))
        store.extend_schema(Schema(kind, "1.0.0", {"slug": text, "b": text}, ["slug"]))
        assert (schema := store.schema(kind)) and schema.fields.keys() == {"slug", "a", "b"}
        [entity] = store.write([Change(kind, {"slug": name, "b": "x"})])
        assert store.entities(kind) == [entity]

    def test_deliveries_merge_by_call_and_double_nothing(self, store: EntityStore, name: str) -> None:
        records = [record(name, number) for number in range(5)]
        for batch in (records, records, records[2:]):
            assert store.deliver(batch) == {}
        amendment = {"call_id": records[0]["call_id"], "outcome": "ok", "latency_ms": 1.5}
        store.deliver([amendment])
        assert list(store.records(RecordQuery(agent=name))) == [records[0] | amendment, *records[1:]]

    def test_records_are_filtered_and_ordered(self, store: EntityStore, name: str) -> None:
        records = [record(name, number, operator=f"{name}-{number % 2}") for number in range(6)]
        store.deliver([*reversed(records), record(name + "x", 0)])

        def found(**query: Any) -> list[int]:
            return [records.index(it) for it in store.records(RecordQuery(agent=name, **query))]

        assert found() == [0, 1, 2, 3, 4, 5]
        assert found(operator=f"{name}-1") == [1, 3, 5]
        assert found(since=records[2]["observed_at"], until=records[4]["observed_at"]) == [2, 3]
        assert found(newest_first=True, limit=2) == [5, 4]

    @pytest.mark.parametrize("newest_first", [False, True])
    def test_pages_are_exact_where_times_tie(self, store: EntityStore, name: str, newest_first: bool) -> None:
        records = [record(name, number, observed_at=format_time(1_700_000_000 + number // 4)) for number in range(10)]
        store.deliver(records)
        seen: list[Record] = []
        after = None
        while page := list(store.records(RecordQuery(agent=name, after=after, limit=3, newest_first=newest_first))):
            seen += page
            after = position(page[-1])
        assert seen == (records[::-1] if newest_first else records)

    def test_pruning_removes_only_older_records(self, store: EntityStore, name: str) -> None:
        records = [record(name, number, at=1_000_000_000) for number in range(4)]
        store.deliver(records)
        assert store.prune(records[2]["observed_at"]) >= 2
        assert list(store.records(RecordQuery(agent=name))) == records[2:]

    def test_a_change_of_policy_is_announced(self, store: EntityStore, name: str) -> None:
        stop, listening, written, heard = (threading.Event() for _ in range(4))

        def watch() -> None:
            for _ in store.watch(stop):
                (heard if written.is_set() else listening).set()

        threading.Thread(target=watch, daemon=True).start()
        try:
            assert listening.wait(20)
            written.set()
            store.write([rule(name)])
            assert heard.wait(20)
        finally:
            stop.set()
