import pytest

from daemon_runtime.admin.migration.fleet import read_fleet
from daemon_runtime.admin.migration.plans import apply_plans, plan_for
from daemon_runtime.base.errors import InputError
from daemon_runtime.store.protocol import GRANT
from tests.support.host import AGENT, OPERATOR

WREN = "wren@example.org"


def modes(migrate):
    return {it["agent_sub"]: it["mode"] for it in migrate.json("status")}


def test_enforce_refuses_and_lists_what_would_break_unless_forced(migrate, host):
    host.grant({"op": "tool:bank:send", "param_constraints": {"allowed_pin": ["1"]}}, enforcement="shadow")
    migrate.called("bank:wipe", {"id": 7}, {"id": 8})
    migrate.called("bank:send", {"pin": "1"})
    migrate.called("bank:cron", sub=None)
    migrate.called("bank:theirs", sub=WREN)
    listed = migrate.json("enforce", AGENT, status=1)
    assert [(it["agent_sub"], it["op"], it["verdict"], it["calls"]) for it in listed] == [
        (AGENT, "tool:bank:wipe", "deny", 2),
        (AGENT, "tool:bank:send", "undecided", 1),
        (None, "tool:bank:cron", "deny", 1),
    ]
    refusal = migrate.run("enforce", AGENT, status=1)
    assert '{"id":8}' in refusal.stdout and "(no AGENT_SUB)" in refusal.stdout and "--force" in refusal.stderr
    assert modes(migrate)[AGENT] == "shadow"

    migrate.run("enforce", AGENT, "--force")
    assert not migrate.allows("bank:wipe") and not migrate.allows("bank:cron", sub=None)
    assert [(it["step"], it["taken_by"], it["forced"]) for it in migrate.json("log")] == [("enforce", OPERATOR, True)]


def test_nameless_calls_that_are_denied_already_do_not_hold_others_up(migrate, host):
    migrate.called("bank:cron", sub=None)
    host.grant("tool:a:b", sub=WREN)
    host.grant("tool:a:b", enforcement="shadow")
    assert "no evidence" in migrate.run("enforce", AGENT).stderr


def test_enforcing_all_is_all_or_none_and_includes_agents_without_a_grant(migrate, host):
    host.grant("tool:bank:send", enforcement="shadow")
    migrate.called("bank:send")
    migrate.called("bank:send", sub=WREN)
    migrate.run("enforce", "--all", status=1)
    assert modes(migrate) == {AGENT: "shadow", WREN: "permissive"}
    migrate.run("learn", "--all", "--apply")
    migrate.run("enforce", "--all")
    assert modes(migrate) == {AGENT: "enforced", WREN: "enforced"}


def test_shadowing_all_never_loosens(migrate, host):
    host.grant("tool:a:b")
    host.grant("retrieve", sub="revoked", status="revoked")
    migrate.called("a:b", sub=WREN)
    migrate.run("shadow", "--all")
    assert modes(migrate) == {AGENT: "enforced", WREN: "shadow", "revoked": "permissive"}


def test_shadowing_one_agent_reaches_all_of_its_grants(migrate, host):
    host.grant("tool:a:b")
    host.grant("tool:a:c", match_iss="https://example.org", enforcement="enforced", status="revoked")
    before = migrate.grants()
    migrate.run("shadow", AGENT)
    assert migrate.allows("a:z")
    migrate.run("rollback", AGENT)
    assert migrate.grants() == before
    assert not migrate.allows("a:z")


@pytest.mark.parametrize(
    "legacy", [None, {"capabilities": "retrieve, store", "team": "ops"}, {"enforcement": "permissive"}]
)
def test_rollback_restores_each_earlier_state_exactly(migrate, host, legacy):
    if legacy:
        host.put(GRANT, match_sub=AGENT, **legacy)
    migrate.called("bank:balance")
    states = []
    for step in (["derive", migrate.define(["Read"]), "--apply"], ["learn", AGENT, "--apply"], ["enforce", AGENT]):
        states.append((migrate.grants(), modes(migrate)))
        migrate.run(*step)
    assert not migrate.allows("bank:wipe")
    while states:
        (undone,) = migrate.json("rollback", AGENT)
        assert (migrate.grants(), modes(migrate)) == states.pop()
        assert undone["to_mode"] == modes(migrate)[AGENT]
    assert migrate.allows("bank:wipe") and migrate.allows("bank:wipe", sub=None)
    assert [it["step"] for it in migrate.json("log")] == ["derive", "learn", "enforce", *["rollback"] * 3]
    with pytest.raises(InputError, match="no step to undo"):
        migrate.run("rollback", AGENT)


def test_rollback_keeps_later_changes_or_asks(migrate, host):
    host.grant("retrieve")
    before = migrate.capabilities()
    migrate.run("derive", migrate.define(["Read"]), "--apply")
    migrate.run("enforce", AGENT)
    host.grant("tool:a:b", label="edited", status="suspended")
    migrate.run("rollback", AGENT)
    assert (modes(migrate)[AGENT], migrate.capabilities()) == ("shadow", [{"op": "tool:a:b"}])
    with pytest.raises(InputError, match=r"capabilities of .* changed"):
        migrate.run("rollback", AGENT)
    migrate.run("rollback", AGENT, "--force")
    (grant,) = migrate.grants().values()
    assert (grant["capabilities"], grant["label"], grant["status"]) == (before, "edited", "suspended")


def test_rollback_never_removes_a_revocation(migrate, host):
    migrate.run("derive", migrate.define(["Read"]), "--apply")
    host.put(GRANT, match_sub=AGENT, status="revoked")
    with pytest.raises(InputError, match="would free the agent"):
        migrate.run("rollback", AGENT, "--force")
    assert not migrate.allows("builtin:Read")


def test_a_step_taken_after_finish_leaves_no_trace_either(migrate):
    migrate.run("finish")
    migrate.run("derive", migrate.define(["Read"]), "--apply")
    assert not migrate.allows("bank:send")
    migrate.run("rollback", "--all")
    assert not migrate.allows("builtin:Read")
    migrate.run("rollback", "--all")
    assert migrate.allows("bank:send")


def test_an_agent_whose_grant_was_deleted_stays_enforced(migrate, host):
    with host.store() as store:
        store.delete(host.grant("tool:a:b"))
    migrate.run("derive", migrate.define(["Read"]), "--apply")
    assert modes(migrate) == {AGENT: "enforced"}
    migrate.run("rollback", AGENT)
    assert not migrate.allows("a:b")


def test_rolling_back_all(migrate, host):
    for sub in (AGENT, WREN, "stork"):
        host.grant("tool:a:b", sub=sub, enforcement="shadow")
        migrate.called("a:b", sub=sub)
    migrate.run("enforce", "stork")
    migrate.run("enforce", "--all")
    migrate.run("rollback", "--all")
    assert modes(migrate) == {AGENT: "shadow", WREN: "shadow", "stork": "enforced"}
    migrate.run("enforce", WREN)
    migrate.run("rollback", "--all")
    assert set(modes(migrate).values()) == {"shadow"}


def test_finish_waits_for_whoever_depends_on_the_fallback(migrate, host):
    host.grant("retrieve", sub="idle")
    host.grant("retrieve", sub="suspended", status="suspended")
    host.grant("tool:a:b", sub="rehearsing", enforcement="shadow")
    migrate.called("a:b", sub="grantless")
    migrate.called("a:b", sub="gone", ago=40 * 86400)
    migrate.called("a:b", sub=None)
    assert [it["agent_sub"] for it in migrate.json("finish", status=1)] == ["grantless", "idle", None]
    assert migrate.allows("a:b", sub="grantless")

    migrate.run("shadow", "--all")
    migrate.run("finish", status=1)
    migrate.run("finish", "--force")
    assert not migrate.allows("a:b", sub="stranger") and not migrate.allows("a:b", sub=None)
    assert migrate.allows("a:z", sub="rehearsing")
    assert "already" in migrate.run("finish").stderr

    with pytest.raises(InputError, match="undo that first"):
        migrate.run("rollback", "idle")
    migrate.run("rollback", "--all")
    assert migrate.allows("a:b", sub="stranger")
    assert modes(migrate)["idle"] == "shadow"
    assert "forced, undone" in migrate.run("log").stdout


@pytest.mark.parametrize("arguments", [["enforce"], ["shadow", AGENT, "--all"], ["rollback", ""]])
def test_a_step_is_for_one_agent_or_all(migrate, arguments):
    with pytest.raises(InputError, match="one subject, or --all"):
        migrate.run(*arguments)


def test_a_step_does_not_undo_an_edit_that_was_made_while_it_was_worked_out(migrate, host):
    host.grant("tool:bank:send", enforcement="shadow")
    with host.store() as store, read_fleet(store) as fleet:
        plan = plan_for(fleet, "derive", AGENT, [{"op": "tool:bank:list"}], tighten=False)
        host.grant("tool:bank:balance", enforcement="shadow")
        with pytest.raises(InputError, match="changed meanwhile"):
            apply_plans(fleet, [plan], "ops")
    assert migrate.capabilities() == [{"op": "tool:bank:balance"}]
