"""Filters, counts and following."""

import json
import random
import time
from functools import partial

import pytest
from msgspec.structs import replace

from daemon_runtime.audit.chain import all_journal_ids, read_journal
from daemon_runtime.audit.counts import count_calls
from daemon_runtime.audit.follower import Follower
from daemon_runtime.audit.journal import Journal
from daemon_runtime.audit.shipper import ship
from daemon_runtime.audit.trail import read_journals, read_trail, tool_filter
from daemon_runtime.base.exact_json import encode
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.store.protocol import RecordQuery, position

START = 1_700_000_000
QUERIES = [
    RecordQuery(),
    RecordQuery(run="run-3"),
    RecordQuery(run="run-3", agent="b"),
    RecordQuery(server="bank", tool="rare"),
    RecordQuery(result="denied", agents=frozenset("ac")),
    RecordQuery(result="allowed", since=format_time(START + 1400)),
    RecordQuery(until=format_time(START + 100)),
    RecordQuery(agents=frozenset()),
    RecordQuery(call_id="c-7"),
]


@pytest.fixture(autouse=True)
def without_a_worker(host):
    with host.home.locked("worker"):
        yield


def write_calls(host, numbers):
    """Three writers at once, a little out of order, whose calls end long after they began."""
    chance, journals, records = random.Random(1), [Journal(host.home) for _ in range(3)], []
    for number in numbers:
        record = {
            "call_id": f"c-{number}", "observed_at": format_time(START + number + chance.uniform(0, 9)),
            "agent_sub": chance.choice("abc"), "run_id": f"run-{number // 100}", "mcp_server": "bank",
            "tool_name": "rare" if number % 500 == 5 else "send", "result": chance.choice(["allowed", "denied"]),
            "args_summary": json.dumps({"observed_at": "9", "memo": "la" * (50_000 if number == 900 else 200)}),
        }  # fmt: skip
        journals[number % 3].append(encode(record))
        records.append(record)
        if len(records) > 60:
            ending = {"call_id": records[-61]["call_id"], "outcome": "ok", "latency_ms": 1.5}
            journals[number % 3].append(encode(ending))
    for journal in journals:
        journal.close()


def all_records(host):
    records = {}
    for line in (line for it in all_journal_ids(host.home) for line in read_journal(host.home, it) if line.record):
        records.setdefault(line.record["call_id"], {}).update(line.record)
    return sorted(records.values(), key=position)


def check_filters_and_counts(host):
    write_calls(host, range(1300))
    with host.store() as store:
        ship(store)
        write_calls(host, range(1300, 1500))
        everything = all_records(host)
        for query in QUERIES:
            expected = list(filter(query.admits, everything))
            for read in partial(read_trail, store), partial(read_journals, host.home):
                assert list(read(query)) == expected, query
                for limit in 2, 250:
                    assert list(read(replace(query, newest_first=True, limit=limit))) == expected[::-1][:limit], query
            counts = count_calls(store, query, START + 2000)
            starts = [bucket.start for bucket in counts.buckets]
            for bucket, end in zip(counts.buckets, [*starts[1:], counts.until], strict=True):
                results = [it["result"] for it in expected if bucket.start <= it["observed_at"] < end]
                assert (bucket.allowed, bucket.denied) == (results.count("allowed"), results.count("denied")), query
            assert sum(it.allowed + it.denied for it in counts.buckets) == len(expected)
        assert store.recorded_subjects() == ["a", "b", "c"]


def test_the_store_and_the_journals_select_and_count_what_a_full_reading_does(host):
    check_filters_and_counts(host)


def test_the_ways_to_name_a_tool():
    assert {tool_filter(it) for it in ("bank:send", " bank: send", "tool:bank:send")} == {("bank", "send")}
    assert [*map(tool_filter, ["bank:*", "send", "network:a.org:443"])] == [
        ("bank", None), (None, "send"), ("network", "a.org:443"),
    ]  # fmt: skip


@pytest.mark.parametrize("age", [0, 3600])
def test_a_follower_sees_a_call_begin_and_end_however_long_it_runs(host, age):
    journal = Journal(host.home)
    call = {"call_id": "c-1", "observed_at": format_time(time.time() - age), "result": "allowed", "outcome": "unknown"}
    journal.append(encode(call))
    with host.store() as store:
        readers = partial(read_trail, store), partial(read_journals, host.home)
        followers = [(Follower(RecordQuery(), is_remote=False), read) for read in readers]

        def news():
            return [[record["outcome"] for record in follower.poll(read)] for follower, read in followers]

        assert [len(list(it.start(read(RecordQuery())))) for it, read in followers] == [1, 1]
        assert news() == [[], []]
        journal.append(encode({"call_id": "c-1", "outcome": "error", "latency_ms": 5.0}))
        ship(store)
        assert news() == [["error"], ["error"]]
        assert news() == [[], []]
    journal.close()


def test_a_filter_before_prune_is_refused_and_removes_nothing(host):
    assert host.gate().authorize("bank", "send")
    done = host.run("audit", "--agent", "someone-else", "prune", "--older-than", "0s", status=2)
    assert "takes no option before its name" in done.stderr
    assert len(host.records()) == 1
