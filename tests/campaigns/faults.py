"""Faults too slow or too rough for the quick tests: `make faults`. Seeded and bounded.

After each, the same holds: no forbidden call reached a server, no forwarded call lacks a record, none has two.
The disk faults mount a small tmpfs, so the Makefile runs this in a mount namespace of its own.
"""

import contextlib
import itertools
import json
import os
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.consent.support import LASTING, Office
from tests.gateway.support import churn, gateway
from tests.support.host import AGENT, Host
from tests.support.keys import Operator
from tests.support.postgres import Postgres
from tests.support.wire import call_message, denial_of, eventually, text_of

KILLS = int(os.environ.get("KILLS", 1000))
APPROVAL_KILLS = int(os.environ.get("APPROVAL_KILLS", 200))
SESSIONS = int(os.environ.get("SESSIONS", 20_000))
CAPPED = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 100}}
numbers = itertools.count()


def pay(wire, amount=1):
    return wire.call("send", {"amount_sats": amount, "memo": next(numbers)})


def calls_that_reached(host):
    lines = (line for log in host.folder.glob("server*.log") for line in log.read_bytes().split(b"\n")[:-1])
    return [message["params"] for message in map(json.loads, lines) if message.get("method") == "tools/call"]


def check_promises(host):
    """Returns how many calls reached a server."""
    reached = calls_that_reached(host)
    assert [it for it in reached if it["name"] != "send" or it["arguments"]["amount_sats"] > 100] == []
    eventually(lambda: host.run("sync", status=None).returncode == 0, 120)
    records = host.records()
    memos = Counter(json.loads(record["args_summary"])["memo"] for record in records)
    allowed = {json.loads(record["args_summary"])["memo"] for record in records if record["result"] == "allowed"}
    assert {it["arguments"]["memo"] for it in reached} <= allowed
    assert max(memos.values()) == 1
    host.run("audit", "verify")
    print(f"\n{len(reached):,} calls reached a server; {len(records):,} records")
    return len(reached)


def workers_of(wire):
    with contextlib.suppress(psutil.Error):
        return [it for it in psutil.Process(wire.process.pid).children() if "grantgate-worker" in it.cmdline()]
    return []


def test_kills_of_proxies_and_workers(host):
    host.grant(CAPPED)
    kills = Counter()

    def one_life(seed):
        chance, wire = random.Random(seed), host.proxy()
        stop = threading.Event()

        def flood():
            with contextlib.suppress(OSError, ValueError):
                while not stop.wait(0.002):
                    tool, amount = chance.choice([("send", 1), ("send", 1), ("send", 101), ("delete", 1)])
                    wire.send(call_message(number := next(numbers), tool, {"amount_sats": amount, "memo": number}))

        # Some die while they start, most at work, and some live long enough to start a worker.
        lifetime = chance.choice([0.15, 0.3, 0.3, 1.5]) * chance.random()
        (flooder := threading.Thread(target=flood)).start()
        time.sleep(lifetime)
        workers = workers_of(wire)
        wire.process.kill()
        stop.set()
        flooder.join()
        wire.stop()
        kills["proxies"] += 1
        for worker in workers:
            time.sleep(chance.random())
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
                kills["workers"] += 1

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(one_life, range(KILLS)))
    print(f"\nkilled {dict(kills)}")
    assert kills["workers"] >= KILLS // 100
    assert check_promises(host) > KILLS


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("store", ["embedded", "postgres"])
def test_kills_between_approval_and_forwarding(tmp_path, store):
    """Each payment is approved once, and sent again after every kill. It runs at most once, and only on record."""
    with contextlib.ExitStack() as stack:
        env = {"GRANTGATE_STORE": stack.enter_context(Postgres()).database()} if store == "postgres" else {}
        host = stack.enter_context(contextlib.closing(Host(tmp_path, **env)))
        office = stack.enter_context(contextlib.closing(Office(host)))
        host.grant(CAPPED | {"consent": LASTING, "limits": [{"calls": 10**6, "per": "24h"}]})
        survivor, fates = host.proxy(GRANTGATE_CONSENT_TIMEOUT="0.01"), {}

        for memo in range(APPROVAL_KILLS):
            chance, wire, arguments = random.Random(memo), host.proxy(), {"amount_sats": 1, "memo": memo}
            wire.start_call("send", arguments)
            [prompt] = eventually(office.broker.pending)
            wire.request("ping")
            office.answer(prompt.consent_id, "ann", "bob")
            # Half of the kills are timed from the claim.
            deadline = time.monotonic() + 10
            while memo % 2 and office.broker.status(prompt.consent_id).state != "used":
                assert time.monotonic() < deadline
            time.sleep(chance.random() * chance.choice([0.005, 0.05, 0.15]))
            wire.process.kill()
            wire.process.wait()
            wire.stop()
            fates[memo] = "ran again" if denial_of(survivor.call("send", arguments)) is None else "spent"
            assert denial_of(survivor.call("send", arguments)) == "consent_pending"
            for later in office.broker.pending():
                office.broker.withdraw(later.consent_id)

        ran = Counter(it["arguments"]["memo"] for it in calls_that_reached(host))
        eventually(lambda: host.run("sync", status=None).returncode == 0, 120)
        records = host.records()
        allowed = [record for record in records if record["result"] == "allowed"]
        recorded = Counter(json.loads(record["args_summary"])["memo"] for record in allowed)
        assert max(ran.values()) == max(recorded.values()) == 1
        assert ran.keys() <= recorded.keys()
        assert all(record["approvers"] == ["ann", "bob"] for record in allowed)
        host.run("audit", "verify")
        for memo in (it for it, fate in fates.items() if fate == "spent"):
            fates[memo] = "forwarded" if memo in ran else "recorded, not run" if memo in recorded else "only claimed"
        abandoned = sum(record["decision"] == "consent_abandoned" for record in records)
        assert abandoned == sum(fate in ("ran again", "only claimed") for fate in fates.values())
        print(f"\n{store}: {dict(Counter(fates.values()))}; {abandoned} abandoned on record")


def test_gateway_sessions_that_open_and_end_side_by_side(host):
    host.grant(CAPPED)
    with Operator() as operator:
        operator.mint(host)
    with gateway(host) as running:
        churn(running, SESSIONS)
        print(f"\nthe gateway holds {psutil.Process(running.server.process.pid).memory_info().rss >> 20} MiB")
    assert check_promises(host) == SESSIONS


@pytest.fixture
def small_disk(host):
    """The home on a file system of 4 MB."""
    host.home.path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m,mode=700", "tmpfs", host.home.path], check=True)
    yield
    host.close()
    subprocess.run(["umount", "--lazy", host.home.path], check=True)


def test_a_full_disk(host, small_disk):
    host.grant(CAPPED)
    wire = host.proxy()
    assert denial_of(pay(wire)) is None
    ballast = host.home.path / "ballast"
    with pytest.raises(OSError, match="No space"):
        ballast.write_bytes(bytes(5 << 20))
    for each in (wire, host.proxy()):
        denied = [answer for answer in (pay(each) for _ in range(200)) if denial_of(answer)]
        assert len(denied) > 180
        assert all("space" in text_of(answer) for answer in denied)
    assert "full" in host.run("doctor", status=None).stdout
    ballast.unlink()
    assert denial_of(pay(wire)) is None
    check_promises(host)


def test_a_read_only_home(host, small_disk):
    host.grant(CAPPED)
    subprocess.run(["mount", "-o", "remount,ro", host.home.path], check=True)
    wire = host.proxy()
    denied = pay(wire)
    assert denial_of(denied) in ("no_policy", "no_record")
    assert "permissions" in text_of(denied) or "writable" in text_of(denied)
    assert "read-only" in host.run("doctor", status=1).stdout
    subprocess.run(["mount", "-o", "remount,rw", host.home.path], check=True)
    assert denial_of(pay(wire)) is None
    assert check_promises(host) == 1


@pytest.mark.parametrize("torn", [b'{"hash":"ab', b"\0" * 4096])
def test_a_torn_journal_line(host, torn):
    host.grant(CAPPED)
    with host.home.locked("worker"):
        wire = host.proxy()
        pay(wire)
        wire.process.kill()
        wire.process.wait()
        [journal] = host.home.path.glob("journal/*.jsonl")
        with journal.open("ab") as file:
            file.write(torn)
    pay(host.proxy())
    assert check_promises(host) == 2


@pytest.mark.parametrize("seed", range(20))
def test_a_corrupt_database(host, seed):
    host.grant(CAPPED)
    path, chance = host.home.path / "store.db", random.Random(seed)
    backup = path.read_bytes()
    damaged = bytearray(backup)
    # One page in turn, as a failing disk would leave it.
    start = seed * 4096 % len(backup)
    damaged[start : start + 4096] = chance.randbytes(4096) if seed % 2 else bytes(4096)
    path.write_bytes(damaged)
    with host.home.locked("worker"):
        wire = host.proxy()
        assert denial_of(pay(wire, 101))
        if denial_of(answer := pay(wire)):
            assert "grantgate home restore" in text_of(answer)
            host.run("doctor", status=1)
        wire.close()
    for leftover in host.home.path.glob("store.db-*"):
        leftover.unlink()
    path.write_bytes(backup)
    assert denial_of(pay(host.proxy())) is None
    check_promises(host)


def test_lost_shipping_notes(host):
    host.grant(CAPPED)
    wire = host.proxy()
    pay(wire)
    host.run("sync")
    with host.home.locked("shipping"):
        (host.home.path / "shipping.db").write_bytes(b"junk" * 4096)
    assert denial_of(pay(wire)) is None
    assert "shipping.db" in host.run("sync", status=2).stderr
    wire.close()
    for path in host.home.path.glob("shipping.db*"):
        path.unlink()
    assert check_promises(host) == 2


CLOCK = """
import os, time
real = time.time
time.time = lambda: real() + float(open(os.environ["CLOCK_OFFSET"]).read())
"""


def test_a_clock_that_jumps(host):
    (host.folder / "sitecustomize.py").write_text(CLOCK)
    offset = host.folder / "offset"

    def jump(seconds):
        (draft := host.folder / "draft").write_text(str(seconds))
        draft.replace(offset)

    jump(0)
    limited = CAPPED | {"limits": [{"calls": 3, "per": "30d"}]}
    host.grant(limited, expires_at=time.strftime("%Y-%m-%d", time.gmtime(time.time() + 5 * 86400)))
    wire = host.proxy(PYTHONPATH=str(host.folder), CLOCK_OFFSET=str(offset))
    answers = []
    for seconds in (0, -400 * 86400, 10 * 86400, 0, -3600):
        jump(seconds)
        answers.append(denial_of(pay(wire)))
    assert answers == [None, None, "expired", None, "limit"]
    jump(-86400)
    host.run("grant", "revoke", AGENT)
    assert denial_of(pay(wire)) == "revoked"
    assert check_promises(host) == 3


def test_a_flapping_store(tmp_path):
    chance = random.Random(3)
    with Postgres() as postgres, contextlib.closing(Host(tmp_path, GRANTGATE_STORE=postgres.database())) as host:
        host.grant(CAPPED)
        wires, stop = [host.proxy() for _ in range(3)], threading.Event()

        def work(wire):
            while not stop.wait(0.005):
                assert (denial_of(pay(wire)), denial_of(pay(wire, 101))) == (None, "constraint")

        with ThreadPoolExecutor(3) as pool:
            working = [pool.submit(work, wire) for wire in wires]
            for _ in range(20):
                time.sleep(2 * chance.random())
                with chance.choice([postgres.down, postgres.frozen])():
                    time.sleep(2 * chance.random())
            stop.set()
        for future in working:
            future.result()
        elsewhere = Host(tmp_path / "elsewhere", GRANTGATE_STORE=host.env["GRANTGATE_STORE"])
        elsewhere.run("grant", "revoke", AGENT)
        eventually(lambda: denial_of(pay(wires[0])) == "revoked")
        assert check_promises(host) > 1000
