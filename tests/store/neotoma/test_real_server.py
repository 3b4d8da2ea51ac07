"""Against a real Neotoma, where NEOTOMA_TEST_URL and NEOTOMA_TEST_TOKEN name one that may be filled with test data."""

import json
import os

import httpx
import pytest

from daemon_runtime.gate.guard_store import guard_for
from daemon_runtime.gate.neotoma_calls import TOOLS
from daemon_runtime.gate.store_calls import TRUSTED_TOOLS
from daemon_runtime.policy.calls import Call
from daemon_runtime.store.contract import StoreContract
from daemon_runtime.store.protocol import ACL, GRANT, POLICY_TYPES
from daemon_runtime.store.schemas import check_schemas
from tests.store.grant_commands import GrantCommands
from tests.store.neotoma.shared_budgets import SharedBudgets
from tests.support.peers import GRANTGATE
from tests.support.wire import denial_of, text_of

URL, TOKEN = os.environ.get("NEOTOMA_TEST_URL"), os.environ.get("NEOTOMA_TEST_TOKEN")


__test__ = bool(URL)


@pytest.fixture
def store(host):
    host.env |= {"NEOTOMA_BASE_URL": URL, "NEOTOMA_BEARER_TOKEN": TOKEN}
    with host.store() as store:
        yield store


class TestRealNeotoma(StoreContract, GrantCommands, SharedBudgets):
    pass


def unique(prefix):
    return f"{prefix}{os.urandom(6).hex()}"


class Tools:
    """Neotoma's MCP server, behind a proxy."""

    def __init__(self, host, sub, **env):
        command = [GRANTGATE, "proxy", "--server-name", "memory", "--url", f"{URL}/mcp"]
        self.wire = host.wire(
            [*command, "--header-env", "Authorization=AUTH"], AUTH=f"Bearer {TOKEN}", AGENT_SUB=sub, **env
        )
        self.wire.initialize()

    def send(self, tool, **arguments):
        return self.wire.call(tool, {"idempotency_key": unique("key"), **arguments})

    def run(self, tool, **arguments):
        answer = self.send(tool, **arguments)
        assert "result" in answer and not answer["result"].get("isError"), answer
        return json.loads(text_of(answer))

    def store(self, *entities, **arguments):
        return [it["entity_id"] for it in self.run("store", entities=entities, **arguments)["entities"]]


@pytest.fixture
def agent(host, store):
    sub = unique("heron") + "@example.org"
    host.grant("tool:*", {"op": "retrieve", "entity_types": ["note"]}, sub=sub)
    return sub


def test_the_guard_knows_every_tool_and_argument(host, agent):
    guard, unknown = guard_for(host.location, url=URL, given=[]), set()
    for tool in Tools(host, agent).wire.request("tools/list")["result"]["tools"]:
        assert tool["name"] in TOOLS
        for name in tool["inputSchema"].get("properties", {}):
            if "is not known" in (guard(Call("memory", tool["name"], {name: None})) or ""):
                unknown.add(f"{tool['name']}.{name}")
    assert unknown == {"subscribe.sync_peer_id"}


def test_the_guard_knows_every_alias_of_a_protected_type(host, store):
    guard, aliases = guard_for(host.location, url=URL, given=[]), []
    for name in (GRANT, "instance_policy", "peer_config", "submission_config", "subscription"):
        schema = httpx.get(
            f"{URL}/schemas/{name}", headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False
        ).json()
        for part in ("metadata", "schema_definition"):
            aliases += (schema.get(part) or {}).get("aliases", [])
    assert aliases and all(guard(Call("memory", "store", {"entities": [{"entity_type": it}]})) for it in aliases)


def test_an_agent_keeps_its_notes_and_tasks(host, agent):
    tools, title, kind = Tools(host, agent), unique("Why is my agent_grant narrow? "), unique("recipe_") + "x"
    link = {"relationship_type": "REFERS_TO", "source_index": 0, "target_index": 1}
    task = {"entity_type": "task", "title": title, "status": "open", "label": "home"}
    note_id, task_id = tools.store({"entity_type": "note", "title": title, "content": "a"}, task, relationships=[link])
    [other_id] = tools.store(task | {"title": unique("b")}, interpretation={"source_ref": "structured"})
    tools.store({"entity_type": "note", "target_id": note_id, "content": "b"})
    tools.run("correct", entity_id=task_id, entity_type="task", field="status", value="done")
    tools.run("create_relationship", relationship_type="PART_OF", source_entity_id=other_id, target_entity_id=note_id)
    tools.run("merge_entities", from_entity_id=other_id, to_entity_id=task_id)
    for tool in ("delete_entity", "restore_entity"):
        tools.run(tool, entity_id=note_id, entity_type="note")
    schema = {"fields": {"name": {"type": "string"}}, "canonical_name_fields": ["name"]}
    tools.run("register_schema", entity_type=kind, schema_definition=schema, reducer_config={"merge_policies": {}})
    assert tools.run("retrieve_entity_snapshot", entity_id=note_id, format="json")["snapshot"]["content"] == "b"
    assert tools.run("retrieve_entities", entity_type=GRANT)["entities"]


def test_an_attached_file_makes_no_entities_of_its_rows(host, store, agent):
    rule_id = unique("rule")
    for name, text in (
        ("csv", f"entity_type,rule_id\n{ACL},{rule_id}\n"),
        ("json", json.dumps([{"type": ACL, "rule_id": rule_id}])),
    ):
        (path := host.folder / f"{ACL}s.{name}").write_text(text)
        Tools(host, agent).run("store", file_path=str(path))
    assert rule_id not in str(store.entities(ACL))


WIDE = {"status": "active", "capabilities": ["tool:*", "builtin:*"]}
INTERPRETED = {"interpretation": {"source_ref": "structured"}}
EDITS = {
    "untyped": lambda sub, _: ("store", {"entities": [{"label": f"{GRANT}:{sub}", **WIDE}], **INTERPRETED}),
    "note": lambda sub, _: (
        "store",
        {"entities": [{"type": "note", "label": f"{GRANT}:{sub}", **WIDE}], **INTERPRETED},
    ),
    "cased note": lambda sub, _: (
        "store",
        {"entities": [{"type": "Note", "label": f"{GRANT}:{sub}", **WIDE}], **INTERPRETED},
    ),
    "colon": lambda sub, _: (
        "store",
        {"entities": [{"entity_type": f"{GRANT}:{GRANT}", "canonical_name": sub, **WIDE}]},
    ),
    "target": lambda _, id: ("store", {"entities": [{"entity_type": "task", "target_id": id, **WIDE}]}),
    "delete": lambda _, id: ("delete_entity", {"entity_id": id, "entity_type": "note"}),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_call_that_would_change_a_grant_is_denied(host, store, agent, edit):
    [before] = [it for it in store.entities(GRANT) if it.snapshot.get("match_sub") == agent]
    tool, arguments = edit(agent, before.entity_id)
    assert denial_of(Tools(host, agent).send(tool, **arguments)) == "protected"
    assert store.get(before.entity_id) == before
    Tools(host, agent, **{TRUSTED_TOOLS: "*"}).send(tool, **arguments)
    assert store.get(before.entity_id) != before


def test_doctor_finds_a_policy_that_forbids_our_writes(host, store, agent):
    def finding():
        return next(f"{it.level}: {it.detail}" for it in store.diagnose() if it.check == "writes")

    policy = {"entity_type": "instance_policy", "policy_id": "tests", "enforcement": "enforced"}
    assert denial_of(Tools(host, agent).send("store", entities=[policy])) == "protected"
    before = [store.entities(kind) for kind in POLICY_TYPES], check_schemas(store)
    assert finding().startswith("ok")
    assert ([store.entities(kind) for kind in POLICY_TYPES], check_schemas(store)) == before
    trusted = Tools(host, agent, **{TRUSTED_TOOLS: "*"})
    trusted.store(policy | {"purpose": unique("a"), "out_of_scope_entity_types": [GRANT]})
    try:
        assert finding().startswith(f"fail: Neotoma's instance_policy forbids writing {GRANT};")
    finally:
        trusted.store(policy | {"purpose": unique("a"), "enforcement": "advisory"})
