"""With the store failing, grants hold for the stated time, and no record is lost or doubled."""

import json
import time
from contextlib import closing

import httpx
import pytest

from daemon_runtime.admin.grants.registry import local_grants
from daemon_runtime.audit.progress import Progress
from daemon_runtime.audit.shipper import backlog, retry_set_aside, ship
from daemon_runtime.audit.verify import verify
from daemon_runtime.base.errors import StoreError
from daemon_runtime.store.neotoma import client, rate_limit
from daemon_runtime.store.protocol import ENFORCED_FLAG, GRANT, RECORD
from daemon_runtime.sync.refresh import PolicyRefresher, refresh
from tests.store.neotoma.fake import down, error, html
from tests.support.host import Host


def slow(request):
    raise httpx.ReadTimeout("timed out")


FAULTS = {
    "down": down,
    "slow": slow,
    "401": lambda request: error(401, "AUTH_INVALID"),
    "403": lambda request: html(403),
    "429": lambda request: html(429, retry_after="59"),
    "500": lambda request: error(500, "DB_QUERY_FAILED"),
    "503": lambda request: html(503),
    "html": lambda request: html(200),
    "html 400": lambda request: html(400),
    "empty replay": lambda request: httpx.Response(200, json={"success": True, "replayed": True, "entities": []}),
}
each_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)


class Clock:
    """Stands in for `time` where deliveries wait for the rate limit."""

    def __init__(self):
        self.now = time.time()

    def time(self):
        return self.now

    monotonic = time

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    for module in (client, rate_limit):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr("tests.store.neotoma.fake.time", clock)
    return clock


def call(host, count, poisoned=()):
    gate = host.gate()
    for number in range(count):
        gate.finish(gate.authorize("bank", "poison" if number in poisoned else "echo", {"number": number}), "ok")
    gate.close()


def numbers(neotoma):
    return sorted(json.loads(it["args_summary"])["number"] for it in neotoma.snapshots(RECORD))


def set_aside(host):
    with closing(Progress(host.home)) as progress:
        return progress.set_aside()


@pytest.fixture
def granted(host, store):
    host.grant("tool:bank:echo", "tool:bank:poison")


@each_fault
def test_the_last_copy_serves_for_the_stated_time(host, store, neotoma, granted, fault, monkeypatch):
    neotoma.fault = fault
    with pytest.raises(StoreError):
        refresh(store)
    neotoma.requests.clear()
    gate, now = host.gate(), time.time()
    for minutes, codes in ((14, ["granted", "not_granted"]), (16, ["no_policy", "no_policy"])):
        monkeypatch.setattr(time, "time", lambda minutes=minutes: now + 60 * minutes)
        assert [gate.authorize("bank", tool).decision.code for tool in ("echo", "wipe")] == codes
    assert neotoma.requests == []


@each_fault
def test_a_home_that_never_reached_its_store_denies(host, store, neotoma, fault):
    neotoma.fault = fault
    with pytest.raises(StoreError) as caught:
        refresh(store)
    ticket = host.gate().authorize("bank", "echo")
    assert not ticket.allowed
    assert str(caught.value) in ticket.reason


@each_fault
def test_records_outlast_a_fault(host, store, neotoma, granted, fault):
    call(host, 120)
    neotoma.fault = lambda request: request.url.path == "/store" and fault(request)
    for _ in range(2):
        with pytest.raises(StoreError):
            ship(store)
    assert (backlog(host.home), set_aside(host)) == (120, [])
    neotoma.fault = None
    assert ship(store) == 120
    assert numbers(neotoma) == list(range(120))
    assert verify(host.home, store).problems == []


@pytest.mark.parametrize("written", [0, 37])
def test_a_restart_in_the_middle_of_a_batch_loses_and_doubles_nothing(host, store, neotoma, granted, written):
    call(host, 120)
    neotoma.die_after = written
    ship(store)
    assert numbers(neotoma) == list(range(120))
    assert {len(it["observations"]) for it in neotoma.entities.values() if it["row"]["entity_type"] == RECORD} == {1}


POISONS = {
    "400": lambda: error(400, "ERR_FLAT_PACKED_ROWS"),
    "413": lambda: html(413),
    "403": lambda: html(403),
    "500": lambda: error(500, "DB_QUERY_FAILED"),
    "named": None,
}


@pytest.mark.parametrize("answer", POISONS.values(), ids=POISONS)
def test_a_refused_record_is_set_aside_and_blocks_no_other(host, store, neotoma, granted, answer):
    call(host, 130, poisoned=(41, 99, 100))
    neotoma.refuses = lambda fields: fields.get("tool_name") == "poison"
    neotoma.fault = answer and (lambda request: b"poison" in request.content and answer())
    ship(store)
    assert numbers(neotoma) == sorted(set(range(130)) - {41, 99, 100})
    assert (len(set_aside(host)), backlog(host.home)) == (3, 0)
    assert verify(host.home, store).problems == []

    neotoma.refuses, neotoma.fault = lambda fields: False, None
    assert retry_set_aside(store) == 3
    assert (numbers(neotoma), set_aside(host)) == (list(range(130)), [])
    assert {it["outcome"] for it in neotoma.snapshots(RECORD)} == {"ok"}


def test_an_outage_that_begins_while_a_batch_is_narrowed_sets_nothing_aside(host, store, neotoma, granted):
    call(host, 20)
    taken = []

    def takes_one_record(request):
        if request.url.path == "/store" and (taken or len(json.loads(request.content)["entities"]) > 1):
            return error(500, "DB_QUERY_FAILED")
        taken.extend([request] if request.url.path == "/store" else [])
        return None

    neotoma.fault = takes_one_record
    with pytest.raises(StoreError):
        ship(store)
    assert (len(taken), set_aside(host), backlog(host.home)) == (1, [], 20)


def test_two_hosts_together_leave_half_of_the_rate_limit(host, store, neotoma, granted, clock, tmp_path):
    neotoma.rate_limit = 20
    sent_at = []
    neotoma.fault = lambda request: request.url.path == "/store" and sent_at.append(clock.now)
    clock.sleep(60)
    other = Host(tmp_path / "other", **{name: host.env[name] for name in host.env if "NEOTOMA" in name})
    with closing(other), other.home.locked("worker"):
        for each, count in ((host, 6), (other, 25)):
            with each.store() as its_store:
                refresh(its_store)
                for _ in range(count):
                    call(each, 1)
                    ship(its_store)
        assert len(other.records()) == 31
    assert [sum(start <= at - sent_at[0] < start + 60 for at in sent_at) for start in (0, 60, 120)] == [10, 10, 10]


@pytest.mark.parametrize(("seconds", "sizes"), [(0.001, [50, 100, 50]), (0.1, [50, *[25] * 6])])
def test_batches_shrink_for_a_slow_server(host, store, neotoma, granted, clock, seconds, sizes):
    call(host, 200)
    neotoma.requests.clear()
    neotoma.fault = lambda request: clock.sleep(seconds * request.content.count(b'"call_id":"'))
    ship(store)
    assert [len(body["entities"]) for body in neotoma.sent("/store")] == sizes


def test_a_kept_copy_notices_what_another_process_wrote(host, store, neotoma, granted):
    [grant] = store.entities(GRANT)
    kept = PolicyRefresher(store)
    kept.update()
    for status, update in (
        ("suspended", PolicyRefresher(store).update),
        ("active", kept.update),
        ("revoked", kept.update),
    ):
        neotoma.edit(grant.entity_id, status=status)
        update()
        assert [it.grant.status for it in local_grants(host.location)] == [status]


def test_no_delivery_is_tried_before_retry_after(host, store, neotoma, granted, clock):
    call(host, 1)
    began = clock.now
    neotoma.fault = lambda request: request.url.path == "/store" and html(429, retry_after="59")
    with pytest.raises(StoreError):
        ship(store)
    neotoma.fault = None
    with host.store() as another_process:
        assert ship(another_process) == 1
    assert clock.now - began == pytest.approx(59)


def test_deleting_a_grant_and_its_mark_frees_nobody(host, store, neotoma, granted):
    for entity_id in list(neotoma.entities):
        neotoma.hide(entity_id, True)
    refresh(store)
    assert not host.gate().authorize("bank", "wipe").allowed
    assert [mark["enforced"] for mark in neotoma.snapshots(ENFORCED_FLAG)] == [True]
