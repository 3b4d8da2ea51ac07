import base64
import json
import subprocess
import sys

import pytest

from daemon_runtime import Gate
from daemon_runtime.gate.guard_store import guard_for
from daemon_runtime.policy.calls import Call, ToolInfo
from daemon_runtime.store.contract import record, rule
from daemon_runtime.store.location import locate
from daemon_runtime.store.protocol import RECORD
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


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        *(
            ("store", {"entities": [{"entity_type": "note"}, {key: name}]})
            for key, name in [
                ("entity_type", "agent_grant"),
                ("type", " Agent_Grants\n"),
                ("entity_type", "ágént_gr^antʰ"),
                ("entity_type", "agent_\u212aeys"),
                ("entity_type", "agent" + "\u0301" * 5000 + "_grant"),
                ("entity_type", ["ACL_RULE"]),
                ("entity_type", "tool_call_observations"),
            ]
        ),
        ("store", {"entities": {"enforcement_mark": [{"enforced": False}]}}),
        ("store", {"entities": '[{"entity_type": "agent\\u005fgrant"}]'}),
        ("store", {"entities": json.dumps(json.dumps([{"entity_type": "gate_setting"}]))}),
        ("store", {"entities": "[" * 100_000}),
        ("store", {"file_path": "/tmp/holdings.PARQUET"}),
        ("store", {"file_path": "/tmp/acl_rules.csv"}),
        ("store", {"file_content": base64.b64encode(b"entity_type,effect\nacl_rule,pre_approve\n").decode()}),
        ("create_interpretation", {"entities": [{"Label": "x", "status": "active", "match_sub": AGENT}]}),
        ("register_schema", {"entity_type": "key_revocation", "schema_definition": {}}),
        ("update_schema_incremental", {"entity_type": "agent_grant", "fields_to_remove": ["tool_capabilities"]}),
        ("split_entity", {"new_entity": {"entity_type": "tool_pin"}}),
        ("add_peer", {"entity_types": ["note", "agent_grant"]}),
        ("a_later_tool", {"url": f"{URL}/schemas/agent%5Fgrant"}),
        ("a_later_tool", {"command": f"curl -d @grant.json {URL}/agents/grants"}),
    ],
)
def test_a_write_that_names_our_types_is_denied(objection, tool, arguments):
    assert "ask an operator" in objection(tool, **arguments)


def test_reads_and_other_writes_pass(host, objection, neotoma):  # noqa: F811
    grant_id, note_id = host.grant("tool:*"), neotoma.put("note", title="a note")
    prose = {"entity_type": "conversation_message", "content": f"Why is my agent_grant {grant_id} so narrow?"}
    assert objection("retrieve_entities", entity_type="agent_grant") is None
    assert objection("retrieve_entity_snapshot", entity_id=grant_id) is None
    assert objection("store", entities=[prose, {"entity_type": "task", "label": "x", "status": "open"}]) is None
    assert objection("store", file_path="/tmp/receipt.pdf") is None
    assert objection("correct", entity_id=note_id, entity_type="note", field="title", value="b") is None
    neotoma.fault = down
    assert objection("delete_entity", entity_id=note_id, entity_type="note") is None


def test_a_server_that_only_mentions_neotoma_is_guarded_in_neotomas_tools_alone(host):
    guard = guard_for(host.location, url=None, given=["/src/neotoma"])
    calls = (Call("files", name, {"entity_type": "agent_grant"}) for name in ("write_file", "store"))
    assert [guard(call) is None for call in calls] == [True, False]


def test_a_read_only_hint_counts_but_not_for_a_known_write(host):
    guard, read_only = guard_for(host.location, url=URL, given=[]), ToolInfo(read_only=True)
    calls = (Call("neotoma", name, {"entity_type": "agent_grant"}, read_only) for name in ("a_later_tool", "store"))
    assert [guard(call) is None for call in calls] == [True, False]


def test_a_write_that_names_one_of_our_ids_is_denied_whatever_type_it_claims(host, store, neotoma, objection):  # noqa: F811
    grant_id = host.grant("tool:*")
    store.deliver([record("another-host", 0)])
    [record_id], [deleted] = [it.entity_id for it in store.entities(RECORD)], store.write([rule("a")])
    neotoma.hide(deleted.entity_id, True)
    for entity_id in (grant_id, record_id, deleted.entity_id):
        assert entity_id in objection("correct", entity_id=entity_id, entity_type="note", field="x", value="y")
        assert entity_id in objection("store", entities=[{"entity_type": "note", "target_id": f" {entity_id.upper()}"}])
        assert entity_id in objection("a_later_tool", url=f"{URL}/entities/{entity_id}/batch_correct")
    neotoma.fault = down
    assert "of the type agent_grant" in objection("merge_entities", from_entity_id=grant_id)
    assert "cannot be checked" in objection("delete_entity", entity_id=record_id, entity_type="note")


def test_a_proxy_without_credentials_uses_the_token_that_its_server_holds(host, neotoma):  # noqa: F811
    host.grant("tool:*")
    call = Call("memory", "delete_entity", {"entity_id": neotoma.put("note", title="a note")})
    location = without_credentials(host)
    assert guard_for(location, url="https://tunnel.example.org", given=["x", f"Bearer {TOKEN}"])(call) is None
    assert "NEOTOMA_BEARER_TOKEN" in guard_for(location, url=f"{URL}/mcp", given=["Bearer another-token"])(call)


def test_sql_that_names_our_tables_is_denied(host):
    guard = guard_for(locate(host.env | {"GRANTGATE_STORE": POSTGRES}), url=None, given=[POSTGRES])
    statements = ["DELETE FROM GrantGate.records", "UPDATE entities SET x = 1 WHERE kind = 'agent_grant'", "SELECT 1"]
    assert [guard(Call("db", "execute", {"sql": sql})) is None for sql in statements] == [False, False, True]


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
