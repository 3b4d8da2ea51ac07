import threading

import httpx
import pytest

from daemon_runtime.base.errors import InputError, StoreError, StoreUnavailable
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.store.contract import StoreContract, record, rule
from daemon_runtime.store.protocol import ACL, GRANT, RECORD, Change, RecordQuery
from daemon_runtime.store.schemas import check_schemas, register_schemas
from tests.store.grant_commands import GrantCommands
from tests.store.neotoma.fake import TOKEN, error, html

TEXT = {"type": "string"}


class TestNeotoma(StoreContract, GrantCommands):
    pass


def test_a_type_is_registered_before_its_first_write(store, neotoma):
    store.write([rule("a", agent="heron"), rule("b", agent="heron")])
    assert len(neotoma.snapshots(ACL)) == 2


def test_registering_again_sends_nothing(store, neotoma):
    register_schemas(store)
    neotoma.requests.clear()
    assert register_schemas(store) == []
    assert all(path.startswith("/schemas/") for path, _ in neotoma.requests)


@pytest.mark.parametrize("rules", [[], ["agent_sub"], ["agent_sub", "tool_name"]])
def test_a_type_that_would_merge_calls_is_repaired_and_keeps_what_it_had(store, neotoma, rules):
    fields = {"agent_sub": TEXT, "tool_name": TEXT, "colour": TEXT}
    # Left by someone who rolled the type back: registering this version again would change nothing.
    neotoma.register(RECORD, {"fields": fields}, "2.4.0")
    neotoma.register(RECORD, {"fields": fields, "canonical_name_fields": rules}, "2.3.0")
    assert check_schemas(store, RECORD)[0].lacks_identity
    register_schemas(store, RECORD)
    store.deliver([record("heron", number, tool_name="send") for number in range(3)])
    assert len(neotoma.snapshots(RECORD)) == 3
    assert store.schema(RECORD).version == "2.5.0"
    assert "colour" in store.schema(RECORD).fields


def test_calls_that_the_store_merged_do_not_count_as_delivered(store, neotoma):
    assert store.deliver([record("heron", 0)]) == {}
    neotoma.register(RECORD, {"fields": {"agent_sub": TEXT}}, "0.9.0")
    with pytest.raises(StoreUnavailable, match="grantgate schema register"):
        store.deliver([record("heron", 1)])


def test_an_entity_deleted_in_neotoma_can_be_written_and_deleted_again(store, neotoma):
    [entity] = store.write([rule("a", created_by="ops")])
    neotoma.hide(entity.entity_id, True)
    for _ in range(2):
        [again] = store.write([rule("a")])
        assert store.entities(ACL) == [again]
        assert "created_by" not in again.snapshot
        store.delete(again.entity_id)
        assert store.entities(ACL) == []


@pytest.mark.parametrize(
    ("fields", "complaint"), [({"colour": "blue"}, "would drop `colour`"), ({"tool": [2**53 + 1]}, "would round")]
)
def test_what_neotoma_would_lose_is_refused_before_anything_is_written(store, neotoma, fields, complaint):
    with pytest.raises((StoreError, InputError), match=complaint):
        store.write([rule("a"), rule("b", **fields)])
    assert neotoma.entities == {}


def test_a_write_that_the_store_ignores_is_an_error(store, neotoma):
    [entity] = store.write([rule("a")])
    neotoma.fault = lambda request: "batch_correct" in request.url.path and httpx.Response(200, json={"success": True})
    with pytest.raises(StoreError, match="did not keep `effect`"):
        store.write([Change(ACL, {"effect": "allow"}, entity.entity_id)])


def test_a_long_listing_is_kept_current_without_reading_it_again(store, neotoma):
    written = store.write([rule(f"r{number}") for number in range(1100)])
    store.entities(ACL)
    neotoma.edit(written[3].entity_id, effect="allow")
    neotoma.put(ACL, rule_id="new")
    neotoma.requests.clear()
    assert sorted(map(str, (it.snapshot for it in store.entities(ACL)))) == sorted(map(str, neotoma.snapshots(ACL)))
    assert len(neotoma.requests) == 1

    neotoma.hide(written[4].entity_id, True)
    assert written[4] not in store.entities(ACL)
    for entity in written[-300:]:
        neotoma.edit(entity.entity_id, effect="pre_approve")
    assert sum(it.snapshot.get("effect") == "pre_approve" for it in store.entities(ACL)) == 300


@pytest.mark.parametrize("newest_first", [False, True])
def test_records_are_read_past_the_offset_limit_and_through_long_ties(store, neotoma, newest_first):
    register_schemas(store, RECORD)
    records = [record("heron", number) for number in range(2700)]
    for tied in records[900:1600]:
        tied["observed_at"] = format_time(1_700_000_900)
    store.deliver(records)
    neotoma.put(RECORD, agent_sub="another program's", observed_at=records[5]["observed_at"])
    found = list(store.records(RecordQuery(newest_first=newest_first)))
    assert found == (records[::-1] if newest_first else records)


@pytest.mark.parametrize(
    "answer", [html(200), httpx.Response(200, json={}), httpx.Response(200, json={"entities": None}), html(404)]
)
def test_a_strange_answer_is_never_an_empty_store(store, neotoma, answer):
    neotoma.fault = lambda request: answer
    for read in (lambda: store.entities(GRANT), lambda: store.schema(GRANT), lambda: store.get("ent_1")):
        with pytest.raises(StoreError, match="NEOTOMA_BASE_URL"):
            read()


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (401, 1), (404, 1), (429, 4), (500, 4), (503, 4)])
def test_only_what_may_pass_is_tried_again(store, neotoma, status, attempts):
    neotoma.fault = lambda request: error(status, "FAULT", f"you sent {request.headers['authorization']}")
    with pytest.raises(StoreError) as caught:
        store.entities(GRANT)
    assert (len(neotoma.requests), isinstance(caught.value, StoreUnavailable)) == (attempts, attempts > 1)
    assert "you sent Bearer ***" in str(caught.value)


def test_retry_after_is_waited_for_unless_it_is_long(store, neotoma):
    answers = [html(429, retry_after="7"), None, html(429, retry_after="59")]
    neotoma.fault = lambda request: answers.pop(0)
    assert store.entities(GRANT) == []
    with pytest.raises(StoreUnavailable, match="in 59 s"):
        store.entities(GRANT)
    assert neotoma.pauses == [pytest.approx(7.1, abs=0.1)]


def test_hosts_share_one_subscription(store, neotoma):
    neotoma.subscribe({"entity_types": [GRANT], "delivery_method": "sse"})
    for _ in range(3):
        next(store.watch(threading.Event()))
    assert len(neotoma.subscriptions) == 2


def test_doctor_hears_of_full_subscriptions_and_of_arrays_that_never_shrink(store, neotoma):
    assert [it.level for it in store.diagnose()] == ["ok"]
    for _ in range(50):
        neotoma.subscribe({"entity_types": ["note"], "delivery_method": "sse"})
    neotoma.active[GRANT]["reducer_config"]["merge_policies"]["tool_capabilities"] = {"strategy": "merge_array"}
    assert [(it.check, it.level) for it in store.diagnose()][1:] == [("schema", "fail"), ("store", "warn")]


@pytest.mark.parametrize("url", ["http://neotoma.example.org", "http://localhost.example.org", "HTTP://192.0.2.1:3180"])
def test_the_token_goes_over_plain_http_only_on_request(host, neotoma, url):
    host.env["NEOTOMA_BASE_URL"] = url
    with pytest.raises(InputError, match="GRANTGATE_ALLOW_PLAIN_HTTP"):
        host.store()
    assert neotoma.requests == []
    host.env["GRANTGATE_ALLOW_PLAIN_HTTP"] = "1"
    with host.store() as store:
        assert store.entities(GRANT) == []


def test_a_redirect_is_not_followed(store, neotoma):
    neotoma.fault = lambda request: html(307, location="https://elsewhere.example.org/entities/query")
    with pytest.raises(StoreError, match="307"):
        store.entities(GRANT)
    assert len(neotoma.requests) == 1


def test_a_broken_token_is_not_repeated(host, neotoma):
    host.env["NEOTOMA_BEARER_TOKEN"] = f"{TOKEN}\nmore"
    with pytest.raises(InputError, match="copy it again") as caught:
        host.store()
    assert TOKEN not in str(caught.value)


def test_doctor_finds_out_whether_we_can_write(store, neotoma):
    def finding():
        return next(f"{it.level}: {it.detail}" for it in store.diagnose() if it.check == "writes")

    assert (finding()[:2], neotoma.entities) == ("ok", {})
    for answer, start in ((html(429), "warn: could not"), (html(403), "fail: grants cannot be revoked")):
        neotoma.fault = lambda request, answer=answer: request.url.path == "/store" and answer
        assert finding().startswith(start)
    neotoma.fault = None
    neotoma.put("instance_policy", policy_id="a", out_of_scope_entity_types=[GRANT])
    assert finding().startswith(f"fail: Neotoma's instance_policy forbids writing {GRANT};")


def test_an_edit_of_many_entities_takes_few_writes_and_a_status_takes_none(store, neotoma):
    grants = store.write([Change(GRANT, {"match_sub": f"agent-{at}", "status": "active"}) for at in range(300)])
    neotoma.requests.clear()
    fields = {"enforcement": "shadow", "expires_at": "2099-01-01"}
    store.write([Change(GRANT, fields, grant.entity_id) for grant in grants])
    assert len(neotoma.sent("/store")) == 2
    neotoma.rate_limit = 0
    [revoked] = store.write([Change(GRANT, {"status": "revoked", "status_reason": "a"}, grants[0].entity_id)])
    assert revoked.snapshot.items() >= {"status": "revoked", **fields}.items()
