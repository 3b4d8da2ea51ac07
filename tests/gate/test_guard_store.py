import subprocess
import sys

import pytest

from daemon_runtime import Gate
from daemon_runtime.gate.guard_store import guard_for
from daemon_runtime.gate.store_calls import TRUSTED_TOOLS
from daemon_runtime.policy.calls import Call, ToolInfo
from daemon_runtime.store.contract import record, rule
from daemon_runtime.store.location import locate
from daemon_runtime.store.protocol import GRANT, POLICY_TYPES, RECORD
from daemon_runtime.store.schemas import our_schemas
from tests.store.neotoma.conftest import URL, neotoma, store  # noqa: F401
from tests.store.neotoma.fake import TOKEN, down
from tests.support.host import AGENT

pytestmark = pytest.mark.usefixtures("neotoma")

POSTGRES = "postgresql://gate:correct%20horse%20battery@db.example.org/gate"


@pytest.fixture
def objection(host):
    guard = guard_for(host.location, url=f"{URL}/mcp", given=[])
    return lambda tool, **arguments: guard(Call("neotoma", tool, arguments))


def without_credentials(host):
    return locate({name: value for name, value in host.env.items() if "NEOTOMA" not in name})


@pytest.mark.parametrize(
    ("store_url", "url", "given", "is_guarded"),
    [
        ("https://memory.example.org", "https://MEMORY.example.org:443/mcp", [], True),
        ("https://memory.example.org", "https://tunnel.example.org/mcp", [f"Bearer {TOKEN}"], True),
        ("https://memory.example.org", None, ["mcp-remote", "--url=https://memory.example.org/mcp"], True),
        ("https://memory.example.org", None, ["npx", "-y", "neotoma", "mcp"], True),
        ("http://localhost:3180", "http://127.0.0.1:3180/mcp", [], True),
        ("http://localhost:3180", "http://127.0.0.1:8080/mcp", ["Bearer another-token", "http://[broken"], False),
        ("https://memory.example.org", "https://memory.example.org.example.net/mcp", [], False),
        (POSTGRES, None, ["postgres://other@db.example.org:5432/gate"], True),
        (POSTGRES, None, ["correct horse battery"], True),
        (POSTGRES, "https://db.example.org/mcp", ["neotoma"], False),
        ("embedded", f"{URL}/mcp", [TOKEN], False),
    ],
)
def test_only_a_server_that_can_reach_the_store_is_guarded(host, store_url, url, given, is_guarded):
    location = locate(host.env | {"GRANTGATE_STORE": store_url})
    assert (guard_for(location, url=url, given=given) is not None) == is_guarded


def stored(**fields):
    return "store", {"entities": [{"entity_type": "note", "title": "a"}, fields]}


@pytest.mark.parametrize("entity_type", [*our_schemas(), "instance_policy", "peer_config", "submission_config"])
def test_no_tool_writes_a_type_of_ours_or_a_setting_of_neotomas(objection, neotoma, entity_type):  # noqa: F811
    note_id, typed = neotoma.put("note", title="a note"), {"entity_type": entity_type}
    for tool, arguments in [
        stored(**typed),
        stored(type=entity_type),
        stored(entity_type=f"{entity_type.replace('_', ' - ').title()}s"),
        ("store_structured", {"entities": [typed]}),
        ("create_interpretation", {"entities": [typed]}),
        ("submit_entity", {"entity_type": "feedback", "fields": typed}),
        ("split_entity", {"source_entity_id": note_id, "new_entity": typed}),
        *((tool, {"entity_id": note_id, **typed}) for tool in ("correct", "delete_entity", "restore_entity")),
        *((tool, typed) for tool in ("register_schema", "update_schema_incremental", "submit_entity")),
    ]:
        assert f"the entity type {entity_type}; ask an operator" in objection(tool, **arguments)


@pytest.mark.parametrize(
    ("tool", "arguments", "reason"),
    [
        *(
            (*stored(entity_type=name), "not a plain `entity_type`")
            for name in (
                *("agent_grant:agent_grant", " agent_grant", "agent_grant\n", "ágént_grant", "agent_\u212aey"),
                *("agent_grant" + "_" * 60 + "x", ["acl_rule"], "", None),
            )
        ),
        (*stored(label=f"agent_grant:{AGENT}", status="active", capabilities=[]), "not a plain `entity_type`"),
        *(
            (*stored(entity_type=name), "instance_policy")
            for name in ("instance_policies", "Data_Policy", "store_policy")
        ),
        (*stored(entity_type="note", target_id=" ENT_" + "0" * 24), "not an entity's id"),
        (*stored(entity_type="note", target_id="ent_" + "0" * 24), "there is no entity"),
        (*stored(entity_type="note", __proto__={"target_id": "x"}), "not a plain object"),
        ("store", {"entities": '[{"entity_type": "note"}]'}, "not a list"),
        ("store", {"entities": ['{"entity_type": "note"}']}, "not a plain object"),
        ("store", {"file_path": "/tmp/holdings.PARQUET"}, "Parquet"),
        ("store", {"a_later_option": True}, "`a_later_option` is not known"),
        ("register_schema", {"entity_type": "memo", "schema_definition": {"aliases": ["x"]}}, "`aliases`"),
        ("register_schema", {"entity_type": "memo", "schema_definition": {"derived_entities": []}}, "`derived_"),
        ("add_peer", {"entity_types": ["note"]}, "another server"),
        ("sync_peer", {"peer_id": "a"}, "another server"),
        ("resolve_sync_conflict", {"strategy": "prefer_remote"}, "another server"),
        ("subscribe", {"delivery_method": "webhook", "sync_peer_id": "a"}, "`sync_peer_id`"),
        ("manage_bundles", {"action": "disable", "bundle": "a"}, "which types"),
        *((tool, {}, TRUSTED_TOOLS) for tool in ("a_later_tool", "get_or_create_entity", "getaway", "__")),
    ],
)
def test_a_write_that_is_not_known_to_be_harmless_is_denied(objection, tool, arguments, reason):
    assert reason in objection(tool, **arguments)


def test_an_interpretation_passes_unless_it_may_change_a_type_to_ours(objection, neotoma):  # noqa: F811
    required = {"type": "string", "required": True}
    for built_in in ("task", "note"):
        neotoma.register(built_in, {"fields": {"title": required}})
    neotoma.register(RECORD, {"fields": {"agent_sub": required, "tool_name": required}})
    like_a_grant, like_a_record = {" Label": "x", "status": "open"}, {"agent_sub": AGENT, "tool_name": "a"}
    for entity_type, fields, becomes in [
        ("note", like_a_grant, GRANT),
        ("Note", like_a_grant, GRANT),
        ("not_registered", like_a_grant, GRANT),
        ("note", like_a_record, RECORD),
        ("task", like_a_grant, None),
        ("note", {"title": "a", "status": "open"}, None),
    ]:
        entities = [{"entity_type": entity_type, **fields}]
        assert objection("store", entities=entities) is None
        for why in (
            objection("store", entities=entities, interpretation={"source_ref": "structured"}),
            objection("create_interpretation", entities=entities, source_id="a"),
        ):
            assert f"the type {becomes};" in why if becomes else why is None


def test_reads_and_ordinary_writes_pass(host, objection, neotoma):  # noqa: F811
    grant_id, note_id = host.grant("tool:*"), neotoma.put("note", title="a note")
    prose = {"entity_type": "conversation_message", "content": f"Why is my agent_grant {grant_id} so narrow?"}
    others = [{"entity_type": "Meeting Note", "title": "acl_rule"}, {"entity_type": "task", "type": GRANT}]
    link = {"relationship_type": "REFERS_TO", "source_index": 0, "target_entity_id": note_id}
    assert objection("retrieve_entities", entity_type="agent_grant") is None
    assert objection("retrieve_entity_snapshot", entity_id=grant_id) is None
    assert objection("listLaterThings", of=grant_id) is None
    assert objection("store", entities=[prose, *others], relationships=[link], idempotency_key="a") is None
    assert objection("store", file_path="/tmp/acl_rules.csv") is None
    assert objection("correct", entity_id=note_id, entity_type="note", field="title", value="b") is None
    neotoma.fault = down
    assert objection("delete_entity", entity_id=note_id, entity_type="note") is None
    assert objection("store", entities=[prose]) is None


@pytest.mark.parametrize(
    ("command", "passes"),
    [(["files", "/src/neotoma"], True), (["npx", "neotoma", "mcp"], False), (["/src/neotoma/dist/index.js"], False)],
)
def test_a_server_that_only_mentions_neotoma_is_guarded_in_neotomas_tools_alone(host, command, passes):
    guard = guard_for(host.location, url=None, given=command)
    calls = (Call("files", name, {"entity_type": "agent_grant"}) for name in ("write_file", "correct"))
    assert [guard(call) is None for call in calls] == [passes, False]


def test_a_read_only_hint_counts_but_not_for_a_known_write(host):
    guard, read_only = guard_for(host.location, url=URL, given=[]), ToolInfo(read_only=True)
    calls = (Call("neotoma", name, {"entity_type": "agent_grant"}, read_only) for name in ("a_later_tool", "correct"))
    assert [guard(call) is None for call in calls] == [True, False]


def test_an_operator_can_trust_a_tool(host):
    guard = guard_for(locate(host.env | {TRUSTED_TOOLS: "tasks:add_*, mail:send"}), url=URL, given=[])
    labels = ("tasks:add_task", "mail:send", "tasks:wipe", "other:add_task")
    assert [guard(Call(*label.split(":"), {})) is None for label in labels] == [True, True, False, False]


def test_only_the_subscription_of_the_hosts_cannot_be_ended(objection, neotoma):  # noqa: F811
    for types, passes in ((["note"], True), (list(POLICY_TYPES), False)):
        subscription = neotoma.subscribe({"entity_types": types, "delivery_method": "sse"})
        assert (objection("unsubscribe", **subscription) is None) == passes


def test_a_write_that_names_one_of_our_ids_is_denied_whatever_type_it_claims(host, store, neotoma, objection):  # noqa: F811
    grant_id, note_id = host.grant("tool:*"), neotoma.put("note", title="a note")
    store.deliver([record("another-host", 0)])
    [record_id], [deleted] = [it.entity_id for it in store.entities(RECORD)], store.write([rule("a")])
    neotoma.hide(deleted.entity_id, True)
    for ours in (grant_id, record_id, deleted.entity_id, neotoma.put("instance_policy", policy_id="a")):
        for tool, arguments in [
            ("correct", {"entity_id": ours, "entity_type": "note", "field": "x", "value": "y"}),
            ("restore_entity", {"entity_id": ours}),
            ("merge_entities", {"from_entity_id": note_id, "to_entity_id": ours}),
            ("split_entity", {"source_entity_id": note_id, "new_entity": {"target_entity_id": ours}}),
            ("submit_entity", {"entity_type": "feedback", "fields": {"target_id": ours}}),
            ("create_relationships", {"relationships": [{"source_entity_id": note_id, "target_entity_id": ours}]}),
            stored(entity_type="note", target_id=ours),
        ]:
            assert f"{ours} is of the type" in objection(tool, **arguments)
    neotoma.fault = down
    assert "cannot be checked" in objection("delete_entity", entity_id=record_id, entity_type="note")


def test_a_proxy_without_credentials_uses_the_token_that_its_server_holds(host, neotoma):  # noqa: F811
    host.grant("tool:*")
    call = Call("memory", "delete_entity", {"entity_id": neotoma.put("note", title="a note")})
    location = without_credentials(host)
    assert guard_for(location, url="https://tunnel.example.org", given=["x", f"Bearer {TOKEN}"])(call) is None
    assert "NEOTOMA_BEARER_TOKEN" in guard_for(location, url=f"{URL}/mcp", given=["Bearer another-token"])(call)


@pytest.mark.parametrize("mode", ["permissive", "shadow", "enforced"])
def test_the_gate_denies_and_records_it_in_every_mode(host, mode):
    host.grant("tool:*", enforcement=mode)
    with Gate(AGENT, environ=host.env, guard=guard_for(host.location, url=URL, given=[])) as gate:
        assert not gate.authorize("neotoma", "store", {"entities": [{"entity_type": "agent_grant"}]}).allowed
    assert [it["decision"] for it in host.records()] == ["protected"]


def test_making_a_guard_loads_no_http_client(host):
    program = (
        "import os, sys; from daemon_runtime.store.location import locate;"
        "from daemon_runtime.gate.guard_store import guard_for;"
        "assert guard_for(locate(os.environ), url=None, given=['neotoma']) and 'httpx' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], env=host.env, check=True)
