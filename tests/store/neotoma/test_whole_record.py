import time
from functools import partial

import pytest

from daemon_runtime.admin.story import find_call, tell_story
from daemon_runtime.audit.counts import count_calls
from daemon_runtime.audit.shipper import ship
from daemon_runtime.audit.trail import read_trail
from daemon_runtime.audit.verify import verify
from daemon_runtime.store.protocol import RecordQuery
from tests.store.neotoma.test_real_server import TOKEN, URL, unique


@pytest.fixture
def on_neotoma(host, request):
    """A real one where the variables name it, and otherwise the fake."""
    if URL:
        host.env |= {"NEOTOMA_BASE_URL": URL, "NEOTOMA_BEARER_TOKEN": TOKEN}
    else:
        request.getfixturevalue("served")
    with host.store() as store:
        yield store


def test_every_field_is_kept_selected_and_told(host, on_neotoma):
    store, agent, run = on_neotoma, unique("agent-"), unique("run-")
    host.grant({"op": "builtin:Bash", "marks": ["shell"]}, sub=agent, deny=["tool:bank:wipe"])
    gate = host.gate(agent, GRANTGATE_RUN_ID=run, CLAUDE_CODE_SESSION_ID="s-1")
    ticket = gate.authorize("builtin", "Bash", {"command": "ls; mysql -phunter22 shop"}, kind="builtin")
    ship(store)
    gate.finish(ticket, "ok", {"stdout": "a"})
    denied = gate.authorize("bank", "wipe")
    ship(store)
    assert verify(host.home, store).problems == []

    story = tell_story(store, record := find_call(partial(read_trail, store), ticket.call_id))
    assert (record["commands"], record["marks"]) == (["ls", "mysql -p[redacted] shop"], ["shell"])
    assert (record["result_bytes"], record["session_id"], story.policy.matches) == (14, "s-1", True)
    team = frozenset([agent, "nobody"])
    for query in RecordQuery(run=run, result="denied"), RecordQuery(agents=team, server="bank", tool="wipe", limit=1):
        assert [it["call_id"] for it in read_trail(store, query)] == [denied.call_id]
    buckets = count_calls(store, RecordQuery(agents=team), time.time()).buckets
    assert (sum(it.allowed for it in buckets), sum(it.denied for it in buckets)) == (1, 1)
