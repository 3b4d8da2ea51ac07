"""An apply on a store without transactions, cut off at each of its writes."""

import itertools

import pytest

from daemon_runtime.admin.acl import list_rows
from daemon_runtime.admin.history.reading import read_history
from daemon_runtime.base.errors import StoreError
from daemon_runtime.sync.refresh import refresh
from tests.admin.test_fleet import apply, code
from tests.store.neotoma.conftest import neotoma, store  # noqa: F401
from tests.store.neotoma.fake import error
from tests.support.host import AGENT

WIPE = "tool:bank:wipe"
ROW = {"operator": "*", "agent": AGENT, "tool": "bank:wipe", "effect": "deny"}


def role(*tools, **fields):
    return {"role": "clerk", "capabilities": ["tool:bank:balance", *tools], **fields}


def grant(*tools, **fields):
    return {"match_sub": AGENT, "roles": ["clerk"], "capabilities": ["tool:bank:list", *tools], **fields}


# Both policies of each pair deny `wipe`.
MOVES = {
    "a deny moves to the grant": (
        [role(deny=[WIPE]), grant("tool:bank:*")],
        [role(), grant("tool:bank:*", deny=[WIPE])],
    ),
    "a deny moves to the ACL": ([role(), grant(WIPE, deny=[WIPE])], [role(), grant(WIPE), ROW]),
    "a row gives way to a deny": ([role(), grant(WIPE), ROW], [role(), grant(WIPE, deny=[WIPE])]),
    "a role that is left widens": ([role(), grant()], [role(WIPE), grant(roles=[])]),
}


def cut_off(neotoma, after):  # noqa: F811
    """Lets that many entities of the policy be written."""
    left = [after]

    def fault(request):
        path, body = neotoma.requests[-1]
        if path == "/store":
            entities = body["entities"]
            count = len(entities) if entities[0]["entity_type"] not in ("gate_setting", "policy_change") else 0
            if entities[0]["entity_type"] == "policy_change":
                count = sum(it["entity_type"] != "policy_change" for it in entities)
            if 0 < left[0] < count:
                neotoma.store(body | {"entities": entities[: len(entities) - count + left[0]]})
        else:
            count = path.endswith("/batch_correct") and body["changes"][0]["field"] != "value"
        left[0] -= count
        return error(400, "VALIDATION_ERROR") if count and left[0] < 0 else None

    neotoma.fault = fault


@pytest.mark.parametrize("move", MOVES)
def test_an_apply_that_stops_midway_frees_nothing_and_is_finished_by_the_next(neotoma, store, move):  # noqa: F811
    old, new = MOVES[move]
    for writes in itertools.count():
        apply(store, *old, prune=True)
        cut_off(neotoma, writes)
        try:
            apply(store, *new, prune=True)
            break
        except StoreError as stop:
            said = str(stop)
        neotoma.fault = None
        refresh(store)
        assert code(store, "wipe") != "granted", writes
        assert "run the same command again" in said
        apply(store, *new, prune=ROW in old)
        assert code(store, "list") == "granted" != code(store, "wipe")
        assert len(list_rows(store)) == new.count(ROW)
    assert writes >= 2
    assert code(store, "list") == "granted"


def test_no_agent_is_denied_meanwhile_where_the_order_is_enough(store):  # noqa: F811
    apply(store, role(), grant("tool:bank:send", "tool:bank:note"))
    apply(store, role("tool:bank:statement"), grant("tool:bank:note"))
    apply(store, role("tool:bank:statement", "tool:bank:note"), grant())
    assert {it.revision.kind for it in read_history(store)} == {"role", "grant"}
