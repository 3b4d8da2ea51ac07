import json
import time

from tests.benchmarks._measure import made_up_record
from tests.support.serving import serving


def test_a_team_reads_its_own_runs_stories_counts_and_stream(host):
    gate = host.gate("pay-1", GRANTGATE_RUN_ID="run-1")
    ids = [gate.authorize("bank", tool).call_id for tool in ("list", "pay", "list")]
    with host.store() as store:
        store.deliver([made_up_record(number, time.time(), "other") for number in range(20_100)])
    with serving(host) as server:
        client = server.client("team", admin="pay-*")

        def listed(**query):
            return [it["call_id"] for it in client.get("/agents/*/mcp/audit", params=query).json()["records"]]

        assert listed(run="run-1", order="oldest") == listed()[::-1] == ids
        assert listed(tool="bank:pay") == listed(q="bank:pay") == ids[1:2]
        assert listed(run="run-0") == []
        counts = client.get("/agents/*/mcp/audit/summary", params={"since": "24h"}).json()
        assert (counts["complete"], sum(it["allowed"] for it in counts["buckets"])) == (True, 3)
        assert ["called", "tool:bank:pay"] in client.get(f"/calls/{ids[1]}").json()["lines"]
        assert client.get("/calls/bench-1").json() == client.get("/calls/none").json()
        assert client.get("/calls/bench-1").status_code == 404

        with client.stream("GET", "/agents/*/mcp/audit/stream", params={"tool": "slow"}) as response:
            records = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
            host.gate("other").authorize("bank", "slow")
            ticket = gate.authorize("bank", "slow")
            assert next(records).items() >= {"call_id": ticket.call_id, "outcome": "unknown"}.items()
            gate.finish(ticket, "ok")
            assert next(records).items() >= {"call_id": ticket.call_id, "outcome": "ok"}.items()
