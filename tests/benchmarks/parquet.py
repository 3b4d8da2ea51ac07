"""What the in-server gate adds to a call, and `parquet-mcp` on a small and a large table, through its stdio."""

import statistics
import sys
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks._measure import report, timed
from tests.support import peers
from tests.support.host import AGENT, SDK_SERVER, Host

PROTECTED = "from sdk_server import app; from daemon_runtime.in_server import protect; protect(app); app.run()"


def _median_ms(wire, tool, arguments, times):
    def call():
        answer = wire.call(tool, arguments)
        assert not answer["result"].get("isError"), answer

    return statistics.median(timed(call) for _ in range(times)) * 1000


def run(folder):
    with closing(Host(folder)) as host:
        host.grant(
            {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 500}},
            {"op": "tool:parquet:*", "param_constraints": {"tables": ["rows"]}},
        )
        protected = [sys.executable, "-c", PROTECTED]
        for what, command in {
            "an SDK server": [sys.executable, SDK_SERVER],
            "the same, protected": protected,
            "the same, protected and behind the proxy": host.proxy_command(*protected),
        }.items():
            wire = host.wire(command, AGENT_SUB=AGENT, PYTHONPATH=str(peers.ROOT / "tests/support"))
            wire.initialize()
            median = _median_ms(wire, "send", {"to": "bc1qalice", "amount_sats": 1}, 1000)
            report(f"a call to {what}, median", median * 1000, "µs")
        wire = host.wire([peers.need("parquet-mcp"), str(folder)], AGENT_SUB=AGENT)
        wire.initialize()
        for rows in (1000, 1_000_000):
            numbers = pa.arange(0, rows)
            pq.write_table(
                pa.table({"id": numbers, "name": numbers.cast("string"), "sats": numbers}), folder / "rows.parquet"
            )
            last = {"filters": {"id": rows - 1}}
            for what, tool, arguments in (
                ("read the first 100", "read_parquet", {}),
                ("find the last", "read_parquet", last),
                ("add one", "add_record", {"record": {"id": -1}}),
                ("update one", "update_records", last | {"updates": {"sats": 0}}),
                ("delete", "delete_records", last),
            ):
                median = _median_ms(wire, tool, {"data_type": "rows", **arguments}, 1 if what == "delete" else 5)
                report(f"parquet-mcp, {rows:,} rows: {what}", median, "ms")
