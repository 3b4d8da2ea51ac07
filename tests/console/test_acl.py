from concurrent.futures import ThreadPoolExecutor

import pytest

from daemon_runtime.admin.acl import add_row, list_rows
from daemon_runtime.base.errors import InputError
from tests.console.calls import Held, pending
from tests.support.host import AGENT
from tests.support.wire import denial_of


def add(host, effect, tool="bank:send", operator="*", agent="*"):
    with host.store() as store:
        return add_row(store, operator, agent, tool, effect, "ops")[0]


def test_deny_beats_pre_approve_which_beats_asking_and_allow_still_asks(host, wire):
    add(host, "allow")
    Held(host, wire)
    row = add(host, "Pre-Approve")
    assert denial_of(wire.call("send")) is None
    record = host.records()[-1]
    assert (record["result"], record["consent"], record["consent_by"]) == ("allowed", "pre_approve", f"acl:{row.id}")
    add(host, "deny", "s*")
    assert denial_of(wire.call("send")) == "acl_deny"
    assert wire.calls_run() == ["send"]


def test_pre_approve_never_widens_a_grant(host):
    host.grant({"op": "tool:bank:send", "consent": "always", "param_constraints": {"max_amount_sats": 10}})
    add(host, "pre_approve", "*")
    wire = host.proxy()
    assert denial_of(wire.call("delete")) == "not_granted"
    assert denial_of(wire.call("send", {"amount_sats": 11})) == "constraint"
    assert (wire.calls_run(), pending(host)) == ([], [])


@pytest.mark.parametrize(
    ("row", "denied"),
    [
        ({"tool": "send"}, True),
        ({"tool": " bank : s* "}, True),
        ({"tool": "*:send"}, True),
        ({"tool": "shop:send"}, False),
        ({"tool": "bank"}, False),
        ({"operator": "o?s", "agent": "*@example.org"}, True),
        ({"operator": "lead"}, False),
        ({"agent": "wren@example.org"}, False),
    ],
)
def test_what_a_row_matches_also_for_a_permissive_agent(host, row, denied):
    add(host, "deny", **row)
    assert host.gate().authorize("bank", "send").allowed is not denied


@pytest.mark.parametrize(
    ("row", "remedy"),
    [
        ({"tool": "mcp__bank__send"}, "write `bank:send`"),
        ({"tool": "bank:"}, "SERVER:TOOL"),
        ({"agent": " "}, "the agent is empty"),
        ({"operator": "o\udcff"}, "UTF-8"),
        ({"effect": "preaprove"}, "did you mean `pre_approve`"),
    ],
)
def test_a_row_that_would_not_do_what_it_says_is_refused(host, row, remedy):
    with pytest.raises(InputError, match=remedy):
        add(host, **{"effect": "deny"} | row)


def test_no_row_exists_twice(host):
    foreign = host.put("acl_rule", rule_id="by-hand", operator="*", agent="*", tool="wipe", effect="DENY")
    assert add(host, "deny", "wipe").id == foreign
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: add(host, "deny").id, range(4)))) == 1
    with host.store() as store:
        assert len(list_rows(store)) == 2


def test_the_command_adds_lists_and_removes(host):
    grant_id = host.grant("tool:bank:*")
    [row] = host.json("acl", "add", "--operator", "*", "--agent", "h*", "--tool", "send", "--effect", "deny")
    assert row["created_by"] == "ops"
    assert host.json("acl", "list", "--agent", AGENT) == [row]
    assert host.json("acl", "list", "--agent", "wren@example.org") == []
    assert "no ACL row has the id" in host.run("acl", "remove", row["id"], grant_id, status=2).stderr
    assert not host.gate().authorize("bank", "send")
    host.run("acl", "remove", row["id"])
    assert host.gate().authorize("bank", "send").decision.code == "granted"
