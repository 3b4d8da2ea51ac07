from contextlib import ExitStack, closing

import httpx
import pytest

from daemon_runtime.admin.grants.registry import set_status
from daemon_runtime.admin.history.reading import read_history
from daemon_runtime.admin.store_copy.copying import StoreCopy
from daemon_runtime.audit.shipper import ship
from daemon_runtime.base.errors import InputError, StoreUnavailable
from daemon_runtime.budget.ledger import Ledger
from daemon_runtime.policy.grant import AgentGrant
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.contract import record, rule
from daemon_runtime.store.location import followed, location_of
from daemon_runtime.store.protocol import ACL, GRANT, Change, RecordQuery, Schema
from daemon_runtime.sync.refresh import refresh
from tests.store.neotoma.fake import TOKEN, FakeNeotoma, serving
from tests.support.host import AGENT, Host
from tests.support.postgres import Postgres

RETRIEVES = {"op": "retrieve", "entity_types": ["*"]}
TEXT = {"type": "string"}
BUDGETED = {"op": "tool:bank:send", "limits": [{"calls": 3, "per": "24h"}]}


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def opened(host):
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(open_location(location_of(url, host.env, host.home))))


@pytest.fixture
def source(opened):
    return opened("embedded")


@pytest.fixture
def target(opened, postgres):
    return opened(postgres.empty_database())


def written(report):
    return {tally.what: tally.written for tally in report.tallies if tally.written}


def every_record(store):
    return list(store.records(RecordQuery()))


def test_a_move_to_postgres_keeps_policy_budgets_and_a_true_trail(host, source, postgres):
    grant_id = host.grant(BUDGETED, "tool:bank:echo")
    source.write([rule("deny-echo", agent=AGENT, tool="echo")])
    source.extend_schema(Schema("note", "1.0.0", {"slug": TEXT, "text": TEXT}, ["slug"]))
    source.write([Change("note", {"slug": "a", "text": "é€🙂"})])
    gate = host.gate()
    assert [gate.authorize("bank", tool).allowed for tool in ("send", "send", "echo")] == [True, True, False]
    url = postgres.empty_database()
    done = host.run("store", "copy", "embedded", url)
    assert "holds all that the source does" in done.stderr
    assert url not in done.stdout + done.stderr
    assert host.location.url == "embedded"
    moved = host.gate(GRANTGATE_STORE=url, GRANT_ID=grant_id)
    codes = [moved.authorize("bank", tool).decision.code for tool in ("send", "send", "echo", "wipe")]
    assert codes == ["granted", "limit", "acl_deny", "not_granted"]
    assert "ok: 7 records" in host.run("audit", "verify", GRANTGATE_STORE=url).stdout
    with Host(host.folder, GRANTGATE_STORE=url).store() as store:
        assert store.entities("note") == source.entities("note")


def test_a_remote_store_that_lost_its_records_gets_them_again(host, postgres):
    host.env["GRANTGATE_STORE"] = postgres.database()
    with host.home.locked("worker"), host.store() as store:
        refresh(store)
        with host.gate() as gate:
            gate.authorize("bank", "first")
        assert (ship(store), store.prune("2999-01-01T00:00:00.000000Z"), ship(store)) == (1, 1, 0)
        assert host.json("home", "reship")[0]["shipped"] == 1
        assert [record["tool_name"] for record in every_record(store)] == ["first"]


def test_it_goes_back_from_postgres_to_a_new_home(tmp_path, postgres):
    url = postgres.database()
    old, new = Host(tmp_path / "old", GRANTGATE_STORE=url), Host(tmp_path / "new")
    old.grant("tool:bank:echo", status="suspended")
    with old.store() as store:
        store.deliver([record(AGENT, number) for number in range(3)])
    assert "only a part" in new.run("store", "copy", postgres.agent_url(url), "embedded", status=2).stderr
    [report] = new.json("store", "copy", url, "embedded")
    assert (report["ok"], report["grant_ids"]) == (True, {})
    assert new.json("grant", "list") == old.json("grant", "list")
    assert new.records() == old.records()


def test_a_copy_that_is_cut_off_resumes_and_writes_nothing_twice(host, source, target, monkeypatch):
    host.grant("tool:*")
    records = [record(AGENT, number) for number in range(25)]
    source.deliver(records)
    deliver, batches = target.deliver, []

    def deliver_twice_then_fail(batch):
        batches.append(len(batch))
        if len(batches) == 3:
            raise StoreUnavailable("gone")
        return deliver(batch)

    monkeypatch.setattr(target, "batch_size", 10)
    monkeypatch.setattr(target, "deliver", deliver_twice_then_fail)
    with pytest.raises(StoreUnavailable):
        StoreCopy(source, target).run()
    assert written(StoreCopy(source, target).run()) == {"tool_call_observation": 5}
    assert written(StoreCopy(source, target).run()) == {}
    assert every_record(target) == records


def test_a_second_run_catches_up_with_the_source(host, source, target):
    host.grant(BUDGETED, expires_at="2099-01-01")
    [row] = source.write([rule("pre", effect="pre_approve")])
    source.deliver([record(AGENT, 5), record(AGENT, 6)])
    assert host.gate().authorize("bank", "send").allowed
    StoreCopy(source, target).run()
    host.grant(BUDGETED, "tool:bank:echo")
    source.delete(row.entity_id)
    ended = {"outcome": "ok", "latency_ms": 1.0}
    source.deliver([record(AGENT, 1), record(AGENT, 5, **ended)])
    target.deliver([record(AGENT, 6, **ended)])
    assert host.gate().authorize("bank", "send").allowed
    report = StoreCopy(source, target).run()
    with closing(Ledger.open(source.location)) as ledger:
        changed = {ACL: 1, GRANT: 1, "policy_change": 1}
        assert written(report) == changed | {"budget": len(ledger.accounts()), "tool_call_observation": 3}
    assert report.differences == 0
    assert target.entities(GRANT) == source.entities(GRANT)
    assert target.entities(ACL) == []
    assert [it["outcome"] for it in every_record(target)[:3]] == ["unknown", "ok", "ok"]


def test_a_run_after_the_move_does_not_undo_a_revocation(host, source, target):
    host.grant("tool:*")
    source.write([rule("pre", effect="pre_approve")])
    StoreCopy(source, target).run()
    set_status(target, AGENT, "revoked", "leaked")
    target.delete(target.entities(ACL)[0].entity_id)
    command = ["store", "copy", "embedded", target.location.secret_url]
    assert host.run(*command, status=1).stderr.count("pass --overwrite") == 2
    assert (target.entities(GRANT)[0].snapshot["status"], target.entities(ACL)) == ("revoked", [])
    host.run(*command, "--overwrite")
    assert target.entities(GRANT) == source.entities(GRANT)


def test_the_check_finds_what_a_target_loses_or_holds_otherwise(host, source, target, monkeypatch):
    source.write([rule("lost")])
    source.deliver([record(AGENT, number, tool_name="send") for number in range(3)])
    target.set_up()
    target.deliver([record(AGENT, 0, tool_name="echo")])
    deliver = target.deliver
    monkeypatch.setattr(target, "write", lambda changes: [])
    monkeypatch.setattr(target, "deliver", lambda batch: deliver(batch[:-1]))
    report = StoreCopy(source, target).run()
    assert [problem.split()[:3] for problem in report.problems] == [
        [ACL, source.entities(ACL)[0].entity_id, "is"],
        ["call", "heron-00000", "differs"],
        ["call", "heron-00002", "is"],
    ]


def test_budgets_spent_in_both_stores_are_reported(host, source, target):
    host.grant(BUDGETED)
    StoreCopy(source, target).run()
    for env in ({}, {"GRANTGATE_STORE": target.location.secret_url}):
        assert host.gate(**env).authorize("bank", "send").allowed
    assert {"spent from in both stores" in problem for problem in StoreCopy(source, target).run().problems} == {True}


def test_two_grants_with_one_identity_are_not_merged(host, source, target):
    host.grant("tool:bank:echo")
    source.write([Change(GRANT, {"match_sub": AGENT}, host.grant("tool:*", sub="wren@example.org"))])
    report = StoreCopy(source, target).run()
    assert ["shares its identity" in problem for problem in report.problems] == [True, True]
    assert target.entities(GRANT) == []


def test_an_id_that_changes_is_reported_and_followed(host, source, target):
    old_id = host.grant("tool:*", sub="wren@example.org")
    source.write([Change(GRANT, {"match_sub": AGENT}, old_id)])
    source.extend_schema(Schema("note", "1.0.0", {"slug": TEXT}, ["slug"]))
    source.write([Change("note", {"slug": "a", "about": [{"grant": old_id}]})])
    report = StoreCopy(source, target).run()
    [grant] = target.entities(GRANT)
    assert report.grant_ids == {old_id: grant.entity_id}
    assert target.entities("note")[0].snapshot["about"] == [{"grant": grant.entity_id}]


def test_a_slip_in_the_command_copies_nothing(host, source, target):
    with pytest.raises(InputError, match="holds nothing"):
        StoreCopy(source, target).run()
    assert target.schema(GRANT) is None
    host.grant("tool:*")
    with pytest.raises(InputError, match="no type `nite`"):
        StoreCopy(source, target).run(["nite"])
    assert target.schema(GRANT) is None
    assert "are one store" in host.run("store", "copy", "embedded", "Embedded", status=2).stderr
    command = ["store", "copy", "embedded", target.location.secret_url]
    assert "dispatched agent" in host.run(*command, status=2, GRANTGATE_DISPATCHED="1").stderr


@pytest.fixture
def neotoma(host):
    """Its URL, and the token in the environment. The host's own store stays the embedded one."""
    fake = FakeNeotoma()
    host.env |= {"GRANTGATE_STORE": "embedded", "NEOTOMA_BEARER_TOKEN": TOKEN}
    with serving(fake) as url:
        yield url


def test_a_fleet_goes_to_neotoma_and_on_to_postgres_with_its_meaning(host, neotoma, source, target, opened):
    grants = [
        {"match_sub": AGENT, "capabilities": [RETRIEVES]},
        {"match_sub": "Wren@example.org", "capabilities": ["tool:bank:echo"], "status": "revoked"},
        {"match_sub": "wren@example.org", "capabilities": "tool:bank:*, builtin:Read", "team": "field of the user's"},
        {"match_sub": "tern@example.org", "match_thumbprint": "A" * 43, "capabilities": [], "enforcement": "enforced"},
    ]
    source.write([*(Change(GRANT, fields) for fields in grants), rule("deny-x")])
    source.extend_schema(Schema("note", "1.0.0", {"slug": TEXT}, ["slug"]))
    source.write([Change("note", {"slug": "a", "grant": source.entities(GRANT)[0].entity_id})])
    source.deliver([record(AGENT, number, latency_ms=2.0) for number in range(230)])
    [report] = host.json("store", "copy", "embedded", neotoma)
    remote = opened(neotoma)
    assert sorted(report["grant_ids"].values()) == sorted(it.entity_id for it in remote.entities(GRANT))
    assert remote.entities("note")[0].snapshot["grant"] == report["grant_ids"][source.entities(GRANT)[0].entity_id]
    assert followed(host.home) == "embedded"
    assert written(StoreCopy(source, remote).run()) == {}
    for entity in source.entities(GRANT):
        source.write([Change(GRANT, {"capabilities": ["tool:bank:balance"]}, entity.entity_id)])
    source.write([Change(GRANT, {"capabilities": [BUDGETED, RETRIEVES], "match_sub": AGENT})])
    report = StoreCopy(source, remote).run()
    assert (report.problems, written(report)[GRANT]) == ([], 4)

    assert StoreCopy(remote, target).run(["note"]).problems == []

    def meanings(store):
        found = (AgentGrant.from_entity(entity) for entity in store.entities(GRANT))
        return {
            it.grant_id: (it.holder, it.match_thumbprint, it.status, it.enforcement, it.ops, it.tool_grants)
            for it in found
        }

    assert meanings(target) == meanings(source)
    assert [it.snapshot["team"] for it in target.entities(GRANT) if "team" in it.snapshot] == ["field of the user's"]
    for kind in (ACL, "note"):
        assert target.entities(kind) == source.entities(kind)
    assert every_record(target) == every_record(source)


def test_a_type_without_a_schema_comes_out_of_neotoma(host, neotoma, opened):
    entities = [{"entity_type": "agent_definition", "name": name, "tools": ["Read"]} for name in ("heron", "wren")]
    body = {"idempotency_key": "k", "entities": entities}
    httpx.post(f"{neotoma}/store", json=body, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False)
    for _ in range(2):
        host.run("store", "copy", neotoma, "embedded", "--type", "agent_definition")
    assert sorted(it.snapshot["name"] for it in opened("embedded").entities("agent_definition")) == ["heron", "wren"]


def test_two_neotoma_servers_have_a_token_each(host, neotoma, opened):
    opened(neotoma).write([rule("deny-x")])
    second = FakeNeotoma()
    second.token = "another-token"
    with serving(second) as url:
        host.run("store", "copy", neotoma, url, status=2)
        [report] = host.json("store", "copy", neotoma, url, "--target-token-from", "NEW", NEW=second.token)
    assert {"what": ACL, "in_source": 1, "written": 1} in report["tallies"]


def test_the_history_says_who_copied_policy_and_from_where(host, source, target):
    host.grant("tool:bank:send")
    for _ in range(2):
        StoreCopy(source, target).run()
    applied, copied = read_history(target)
    assert (applied.action, copied.action, copied.revision.name) == ("apply", "store copy", "embedded")
    assert copied.author.claimed_name == "ops"
    assert copied.revision.after["written"][GRANT] == 1
