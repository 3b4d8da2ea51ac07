"""A fleet that is run from files: review, round trip, history, temporary access and the stop, on every store."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier

import psycopg
import pytest

from daemon_runtime.admin.acl import add_row, find_rows, list_rows, put_row, remove_rows
from daemon_runtime.admin.freeze import freeze, local_freezes, unfreeze
from daemon_runtime.admin.grants.declared import clean_item, declared_in, read_declared
from daemon_runtime.admin.grants.export import as_yaml, export_policy
from daemon_runtime.admin.grants.plan import plan_apply
from daemon_runtime.admin.grants.registry import apply_declared, delete_grants, find_grants, set_status
from daemon_runtime.admin.grants.review import Review
from daemon_runtime.admin.grants.temporary import allow, end_temporary
from daemon_runtime.admin.history.changes import HISTORY
from daemon_runtime.admin.history.reading import policy_at, read_history
from daemon_runtime.admin.home.backup import back_up
from daemon_runtime.admin.home.restore import restore
from daemon_runtime.admin.operators import Operators
from daemon_runtime.base.documents import Document
from daemon_runtime.base.errors import InputError, StoreError
from daemon_runtime.base.timestamps import format_time, parse_time
from daemon_runtime.consent.broker import Broker
from daemon_runtime.gate.agents import read_policy
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.decider import Decider
from daemon_runtime.policy.subject import Identity
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import GRANT, Change
from tests.store.neotoma.conftest import neotoma  # noqa: F401
from tests.store.postgres.conftest import host_on, postgres  # noqa: F401
from tests.support.host import AGENT, Host
from tests.support.unchecked import commit
from tests.support.wire import eventually

WREN = "wren@example.org"
CAPPED = {"op": "tool:bank:send", "param_constraints": {"max_amount": 100}}
READER = {"role": "reader", "capabilities": ["tool:bank:balance"]}
HERON = {"match_sub": AGENT, "roles": ["reader"], "capabilities": [CAPPED]}
WRENS = {"match_sub": WREN, "roles": ["reader"]}
ROW = {"operator": "*", "agent": "*", "tool": "bank:wipe", "effect": "deny"}
FLEET = [READER, HERON, WRENS, ROW]


@pytest.fixture(params=["embedded", "neotoma", "postgres"])
def store(request, host):
    if request.param == "postgres":
        host.env["GRANTGATE_STORE"] = request.getfixturevalue("postgres").database()
    elif request.param == "neotoma":
        request.getfixturevalue("neotoma")
    with host.store() as store:
        yield store


def apply(store, *items, **options):
    return Review(apply_declared(store, [*map(clean_item, items)], **options)[0])


def code(store, tool, sub=AGENT, *, later=0, grant_id=None, **arguments):
    """What this home's gates decide, without starting one."""
    with closing(EntityTable(store.location)) as table:
        policy = read_policy(table, Identity(subject=sub, operator="ops", grant_id=grant_id))
    return Decider(policy, time.time() + later, str).decide(Call("bank", tool, arguments)).code


def exported(store):
    with closing(EntityTable(store.location)) as table:
        return export_policy(table)


def test_a_review_names_what_widens_and_whom_a_role_reaches(store):
    apply(store, *FLEET)
    wider = [
        READER | {"capabilities": ["tool:bank:balance", "tool:bank:list"]},
        HERON | {"capabilities": ["tool:bank:send"]},
    ]
    before = exported(store), store.entities(HISTORY)
    review = Review(plan_apply(store, map(clean_item, [*wider, WRENS]), prune=True))
    assert [(it.effect, it.text, it.agents) for it in review.findings()] == [
        ("widens", "tool:bank:list: may now be called", [AGENT, WREN]),
        ("widens", "tool:bank:send: `max_amount` is gone", [AGENT]),
        ("widens", "the ACL no longer denies bank:wipe for *", [AGENT, WREN]),
    ]
    assert next(iter(review.changes.values())).lines == ["+ capabilities: tool:bank:list"]
    assert (exported(store), store.entities(HISTORY)) == before
    both = apply(store, wider[0], HERON | {"capabilities": []})
    assert [(it.kind, it.effect) for it in both.changes.values()] == [("role", "widens"), ("grant", "narrows")]


def test_an_export_applies_as_it_is_here_and_in_an_empty_store(store, tmp_path):
    odd = {"op": "tool:a:b", "param_constraints": {"allowed_x": ["1e5", "tRue", "NO", "010", "", 1e-7, True, "é: #"]}}
    neotomas = {"match_sub": "stork", "capabilities": [odd, {"op": "retrieve", "entity_types": ["note"]}]}
    apply(store, *FLEET, neotomas, {"match_sub": "egret"}, {"match_sub": "crane", "capabilities": []})
    set_status(store, WREN, "suspended", "leak")
    set_status(store, "crane", "revoked")
    allow(store, AGENT, "tool:bank:list", 3600)
    freeze(store, "x*", "drill", "ops")
    items = declared_in([Document(as_yaml(exported(store)), "export")])
    assert apply(store, *items, prune=True).changes == {}
    with closing(Host(tmp_path / "other")) as other, other.store() as empty:
        apply(empty, *items)
        assert exported(empty) == exported(store)
        assert [code(empty, "list", sub) for sub in (AGENT, WREN, "egret", "x")] == [
            "not_granted", "suspended", "permissive", "permissive",
        ]  # fmt: skip


def test_prune_ends_what_is_not_named_and_frees_nobody(store):
    apply(store, *FLEET, {"match_sub": "egret"}, {"role": "idle"})
    put_row(store, "ops", AGENT, "bank:close", "deny", "ops")
    freeze(store, "x*", "drill", "ops")
    for items, message in [([READER], "would end every agent"), ([HERON], "names the role `reader`")]:
        with pytest.raises(InputError, match=message):
            apply(store, *items, prune=True)
    review = apply(store, READER, HERON, prune=True, reason="left the team")
    assert sorted((it.action, it.name) for it in review.changes.values()) == [
        ("removed", "*"), ("removed", "idle"), ("revoked", "egret"), ("revoked", WREN),
    ]  # fmt: skip
    assert [code(store, "balance", sub) for sub in (AGENT, WREN, "egret", "x")] == [
        "granted",
        "revoked",
        "revoked",
        "frozen",
    ]
    assert code(store, "close") == "acl_deny"
    delete_grants(store, "egret")
    assert code(store, "balance", "egret") == "not_granted"


def test_apply_never_lifts_a_suspension_and_no_reason_is_lost(store):
    apply(store, *FLEET)
    set_status(store, AGENT, "suspended", "leak")
    set_status(store, AGENT, "suspended")
    [stored] = set_status(store, AGENT, "suspended", "audit")
    assert stored.grant.fields["status_reason"] == "leak; audit"
    assert "stays suspended" in apply(store, HERON | {"status": "active"}).plan.notes[0]
    assert code(store, "balance") == "suspended"
    set_status(store, AGENT, "active", "rotated")
    assert [(it.action, it.reason) for it in read_history(store, AGENT) if it.revision.kind == "grant"] == [
        ("apply", ""), ("suspend", "leak"), ("suspend", "audit"), ("restore", "rotated"),
    ]  # fmt: skip


def test_the_history_has_every_change_and_those_made_in_the_store(store):
    apply(store, *FLEET, reason="first")
    grant_id, first = find_grants(store, AGENT)[0].grant.grant_id, format_time(time.time())
    # Widened and put back, which no comparison of the ends would show.
    for capabilities in (["tool:*"], [CAPPED]):
        commit(store, [Change(GRANT, {"capabilities": capabilities}, grant_id)])
    remove_rows(store, list_rows(store), "unused")
    set_status(store, AGENT, "revoked")
    delete_grants(store, AGENT)
    apply(store, HERON | {"capabilities": []})
    entries = [it for it in read_history(store, AGENT) if "flag" not in it.revision.kind]
    # The order within one apply is the store's.
    entries[:3] = sorted(entries[:3], key=lambda it: it.revision.kind)
    assert [(it.action, it.revision.kind) for it in entries] == [
        ("apply", "acl"), ("apply", "grant"), ("apply", "role"), ("direct", "grant"), ("direct", "grant"),
        ("acl remove", "acl"), ("revoke", "grant"), ("delete", "grant"), ("apply", "grant"),
    ]  # fmt: skip
    assert entries[0].reason == "first" and str(entries[0].author).endswith(" (claims ops)")
    assert entries[3].author is None and entries[3].revision.after["capabilities"] == [{"op": "tool:*"}]
    assert WREN not in {it.revision.name for it in entries}

    def then(moment, tool):
        past = policy_at(store, Identity(subject=AGENT), moment)
        assert past.is_certain
        return Decider(past.policy, parse_time(moment), str).decide(Call("bank", tool, {})).code

    assert [then(first, "list"), then(first, "wipe"), then("2020-01-01", "list")] == [
        "not_granted",
        "acl_deny",
        "permissive",
    ]
    assert [then(entries[3].changed_at, "list"), then(entries[6].changed_at, "list")] == ["granted", "revoked"]


def test_temporary_access_ends_by_itself_and_outlives_an_apply(store):
    second = {"match_sub": AGENT, "match_iss": "https://other.example", "capabilities": ["tool:bank:echo"]}
    apply(store, *FLEET, second)
    allow(store, AGENT, "tool:bank:list", 3600, "incident")
    allow(store, AGENT, "tool:bank:send", 3600, terms={"param_constraints": {"max_amount": 500}})
    assert apply(store, *FLEET, second, prune=True).changes == {}
    for grant_id in (None, *(it.grant.grant_id for it in find_grants(store, AGENT))):
        assert [code(store, "list", grant_id=grant_id, later=it) for it in (0, 3602)] == ["granted", "not_granted"]
    assert [code(store, "send", amount=500, later=it) for it in (0, 3602)] == ["granted", "constraint"]
    end_temporary(store, AGENT, "tool:bank:list")
    assert [code(store, "list"), code(store, "send", amount=500)] == ["not_granted", "granted"]


def test_raising_a_cap_for_a_time_sheds_no_other_term(host):
    constraints = {"max_amount": 100, "allowed_to": ["ann"]}
    budget = [{"sum": "amount", "max": 400, "per": "24h"}]
    host.grant({"op": "tool:bank:send", "param_constraints": constraints, "limits": budget})
    gate = host.gate()
    assert gate.authorize("bank", "send", {"amount": 100, "to": "ann"}).allowed
    with host.store() as store:
        allow(store, AGENT, "tool:bank:send", 3600, terms={"param_constraints": {"max_amount": 500}})
    calls = [(200, "eve"), (350, "ann"), (200, "ann"), (200, "ann")]
    allowed = [gate.authorize("bank", "send", {"amount": amount, "to": to}).allowed for amount, to in calls]
    assert allowed == [False, False, True, False]


@pytest.mark.parametrize(
    ("sub", "op", "terms", "why"),
    [
        (AGENT, "tool:bank:send", {}, "bounds it; state the wider bound"),
        (AGENT, "tool:bank:balance", {}, "may call it already"),
        (AGENT, "tool:bank:wipe", {}, "the ACL denies"),
        (AGENT, "tool:bank:close", {}, "is denied by"),
        (AGENT, "builtin:Bash", {"rules": ["git push origin"]}, "a deny beats everything"),
        (AGENT, "bank:list", {}, "unknown op"),
        (WREN, "tool:bank:list", {}, "is suspended"),
        ("egret", "tool:bank:list", {}, "is permissive"),
    ],
)
def test_an_allow_that_would_change_nothing_is_refused_with_the_cause(host, sub, op, terms, why):
    deny = ["tool:bank:close", {"op": "builtin:Bash", "rules": ["git push:*"]}]
    host.apply(READER, HERON | {"deny": deny}, WRENS | {"status": "suspended"}, ROW, {"match_sub": "egret"})
    with host.store() as store:
        with pytest.raises(InputError, match=why):
            allow(store, sub, op, 60, terms=terms)
        assert "allow" not in {it.action for it in read_history(store)}


def test_a_freeze_stops_every_mode_and_unfreeze_puts_back_what_was_there(store):
    apply(store, *FLEET, {"match_sub": "egret", "enforcement": "shadow"})
    set_status(store, WREN, "suspended")
    add_row(store, "*", "e*", "*", "deny", "ops")
    agents, rows = (AGENT, WREN, "egret", "nobody", None), list_rows(store)
    before = [code(store, "balance", sub) for sub in agents]
    freeze(store, "e*", "first", "ops")
    freeze(store, "*", "incident", "ops")
    assert freeze(store, "*", "still", "ops").reason == "incident; still"
    assert {code(store, "balance", sub) for sub in agents} == {"frozen"}
    assert list_rows(store) == rows
    with pytest.raises(InputError, match="is a freeze"):
        find_rows(store, [it.entity_id for it in store.entities("acl_rule")])
    unfreeze(store, "*")
    assert [it.agents for it in local_freezes(store.location)] == ["e*"]
    unfreeze(store, "e*")
    assert ([code(store, "balance", sub) for sub in agents], list_rows(store)) == (before, rows)
    freeze(store, "*", "again", "ops")
    assert [it.reason for it in local_freezes(store.location)] == ["again"]


def test_two_applies_at_once_never_mix(store, host, tmp_path):
    """Each prunes, so a mixture would leave the rows of both. On a remote store they come from two homes."""
    apply(store, *FLEET)
    homes = [{"GRANTGATE_HOME": str(tmp_path / it)} if store.location.is_remote else {} for it in "ab"]
    both = Barrier(2)

    def run(name, home):
        with Host(tmp_path, **host.env | home).store() as own:
            both.wait()
            apply(
                own,
                HERON | {"label": name},
                READER,
                WRENS,
                *(ROW | {"tool": f"{name}:{n}"} for n in range(3)),
                prune=True,
            )

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, "ab", homes))
    winner = find_grants(store, AGENT)[0].grant.label
    assert sorted(row.tool for row in list_rows(store)) == [f"{winner}:{n}" for n in range(3)]


def test_on_postgres_a_host_obeys_a_freeze_and_cannot_touch_the_history(postgres, host_on):  # noqa: F811
    operator = host_on(url := postgres.database())
    agent_host = host_on(agent_url := postgres.agent_url(url))
    operator.apply(*FLEET)
    gate = agent_host.gate()
    assert gate.authorize("bank", "balance").allowed
    with operator.store() as store:
        freeze(store, "*", "incident", "ops")
        eventually(lambda: "frozen (incident)" in gate.authorize("bank", "balance").reason)
        with agent_host.store() as own, pytest.raises(StoreError, match="does not let this role"):
            own.write([Change(HISTORY, {"change_id": "forged", "action": "apply"})])
        for statement in ("DELETE FROM grantgate.entities", "UPDATE grantgate.entities SET holder = ''"):
            with psycopg.connect(agent_url) as connection, pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(statement)
        with psycopg.connect(url) as connection:
            connection.execute("DELETE FROM grantgate.entities WHERE entity_type = 'agent_role'")
        [by_hand] = [it for it in read_history(store) if it.author is None]
    assert (by_hand.revision.name, by_hand.revision.after, by_hand.changed_at) == ("reader", None, None)


def test_a_token_proves_the_author_and_operators_have_a_history(host):
    with closing(Operators(host.home, host.env)) as operators:
        token = operators.add("ann", ["team-*"], reason="joins")
        host.env["GRANTGATE_OPERATOR_TOKEN"] = token
        host.grant("tool:*")
        operators.revoke("ann", "leaves")
    with pytest.raises(InputError, match="no operator's token"):
        host.grant()
    with host.store() as store:
        entries = read_history(store)
    assert [(it.action, it.author.operator, it.reason) for it in entries] == [
        ("operator add", None, "joins"), ("apply", "ann", ""), ("operator revoke", "ann", "leaves"),
    ]  # fmt: skip
    assert token not in repr(entries)


def test_a_restore_keeps_freezes_and_the_history_and_is_in_it(host, tmp_path):
    host.grant(CAPPED)
    back_up(host.home, tmp_path / "backup.zip")
    host.grant("tool:*")
    with host.store() as store:
        freeze(store, "*", "incident", "ops")
        restore(host.home, tmp_path / "backup.zip")
        assert [it.action for it in read_history(store)] == ["apply", "apply", "freeze", "home restore"]
        assert code(store, "send") == "frozen"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b/again.YML", f"match_sub: {AGENT}", r"again.YML:1: an earlier grant in .*a.json has the same identity"),
        ("row.yaml", "operator: '*'\nagent: a\ntool: x\nefect: deny", r"row.yaml:4: unknown key `efect`"),
        ("row.yaml", "{agent: a, tool: x, effect: deny}", "needs `operator`"),
        ("row.yaml", "{operator: '*', agent: a, tool: '*', effect: deny, freeze: x}", "unknown key `freeze`"),
        ("cut.yaml", "", "holds no grant"),
    ],
)
def test_one_bad_file_refuses_its_folder(tmp_path, name, content, message):
    with pytest.raises(InputError, match=r"holds no \.yaml"):
        read_declared(tmp_path)
    for path, text in {"a.json": json.dumps(FLEET), "README.md": "[", ".git/x.yaml": "[", name: None}.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        if text is None:
            assert len(read_declared(tmp_path)) == len(FLEET)
        (tmp_path / path).write_text(text or content)
    with pytest.raises(InputError, match=message):
        read_declared(tmp_path)


def test_a_dry_run_says_which_recent_calls_would_now_be_denied(host):
    host.apply(*FLEET)
    gate = host.gate()
    for tool, amount in [("send", 5), ("send", 50), ("send", 60), ("send", 500), ("balance", 0)]:
        gate.authorize("bank", tool, {"amount": amount})
    tighter = HERON | {"capabilities": [CAPPED | {"param_constraints": {"max_amount": 10}}]}
    text = json.dumps([tighter, ROW | {"tool": "bank:balance"}])
    grant, row = host.json("grant", "apply", "-", "--dry-run", "--fail-if-wider", input=text)
    assert (grant["action"], grant["impact"], row["action"], row["impact"]) == (
        "updated",
        "narrows",
        "created",
        "narrows",
    )
    assert [(it["op"], it["calls"]) for it in grant["would_deny"]] == [("tool:bank:send", 2), ("tool:bank:balance", 1)]
    done = host.run(
        "grant", "apply", "-", "--fail-if-wider", input=json.dumps(HERON | {"capabilities": ["tool:*"]}), status=1
    )
    assert f"widens: tool:*: may now be called  [{AGENT}]" in done.stdout
    assert [gate.authorize("bank", tool, {"amount": 50}).allowed for tool in ("send", "list")] == [True, False]


def test_a_running_proxy_gets_temporary_access_and_a_freeze_withdraws_its_prompt(host):
    grant_id = host.grant({"op": "tool:bank:send", "consent": "always"})
    gate, wire = host.gate(), host.proxy(GRANT_ID=grant_id)
    assert wire.call("echo")["result"].get("isError")
    host.run("grant", "allow", AGENT, "tool:bank:echo", "--for", "1h")
    assert not wire.call("echo")["result"].get("isError")
    ticket = gate.begin(Call("bank", "send", {}))
    with closing(Broker.open(host.location)) as broker, host.store() as store:
        assert len(broker.pending()) == 1
        freeze(store, "heron*", "incident", "ops")
        assert "frozen" in gate.wait(ticket).reason
        assert broker.pending() == []
    assert wire.call("echo")["result"].get("isError")
