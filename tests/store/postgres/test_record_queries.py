from daemon_runtime.audit.shipper import ship
from daemon_runtime.audit.verify import verify
from daemon_runtime.store.protocol import RecordQuery
from tests.audit.test_reading import check_filters_and_counts


def test_the_database_selects_and_counts_what_a_full_reading_does(operator):
    with operator.home.locked("worker"):
        check_filters_and_counts(operator)


def test_an_agents_host_delivers_every_field_of_a_record_and_then_of_its_end(operator, agent_host):
    operator.grant({"op": "builtin:Bash", "marks": ["shell"]})
    host = agent_host()
    gate = host.gate(CLAUDE_CODE_SESSION_ID="s-1")
    ticket = gate.authorize("builtin", "Bash", {"command": "ls; mysql -phunter22 shop"}, kind="builtin")
    with host.store() as store:
        ship(store)
        gate.finish(ticket, "ok", {"stdout": "a"})
        ship(store)
        assert verify(host.home, store).problems == []
    with operator.store() as store:
        [record] = store.records(RecordQuery(call_id=ticket.call_id))
    assert (record["commands"], record["marks"]) == (["ls", "mysql -p[redacted] shop"], ["shell"])
    assert (record["outcome"], record["result_bytes"], record["session_id"]) == ("ok", 14, "s-1")
