"""What a key adds to a call, a proxy's start and a hook, with 1,000 revocations stored; and how soon one bites."""

import json
import statistics
import subprocess
import time

from daemon_runtime.admin.keys import minting
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.identity.key_files import key_paths, load_key, save_key
from daemon_runtime.identity.statements import Binding, Revocation, Signed, text_of
from daemon_runtime.store.protocol import Change
from tests.benchmarks._calling import CAPPED, SERVER, Caller, interleaved
from tests.benchmarks._measure import report, time_and_memory, timed
from tests.support.host import AGENT, Host
from tests.support.keys import Operator, run_token
from tests.support.peers import GRANTGATE
from tests.support.postgres import Postgres
from tests.support.unchecked import commit
from tests.support.wire import denial_of

REVOCATIONS = 1000
UNKEYED = "kestrel@example.org"


def revoked_keys(operator):
    """Ten for each of a hundred agents, one of which is the agent that calls."""
    for number in range(REVOCATIONS):
        key = minting.new_key(f"agent-{number % 100}@example.org" if number % 100 else AGENT)
        about = {"agent_sub": key.sub, "thumbprint": key.public.thumbprint, "created_at": format_time(time.time())}
        for statement in (Binding(**about, public_key=key.public), Revocation(**about)):
            signed = Signed(statement, text_of(statement), operator.sign(text_of(statement)))
            yield Change(signed.entity_type, signed.fields())


def calls(host, callers):
    command = host.proxy_command(*SERVER)
    starts = {name: [] for name in callers}
    for _ in range(10):
        for name, env in callers.items():
            caller = Caller(command, env, host.folder)
            starts[name].append(caller.startup)
            caller.close()
    # Several processes of each kind: where the system happens to place one matters more than its key does.
    running = {(name, copy): Caller(command, env, host.folder) for copy in range(5) for name, env in callers.items()}
    each = interleaved(running, rounds=60, calls=40)
    seconds = {name: statistics.median(value for key, value in each.items() if key[0] == name) for name in callers}
    for name in callers:
        report(f"{name}: a call through the proxy", seconds[name] * 1e6, "µs")
        if name != "no key":
            report(f"{name}: more than without a key", 100 * (seconds[name] / seconds["no key"] - 1), "%", "5")
        report(f"{name}: the proxy's start", statistics.median(starts[name]) * 1e3, "ms")
        report(f"{name}: the proxy's memory", running[name, 0].megabytes(), "MB")
    for caller in running.values():
        caller.close()


def gate_time(host, callers):
    """CPU time, which a busy machine disturbs less than it does a round trip."""
    gates = {name: host.gate(None, **env) for name, env in callers.items()}
    samples = {name: [] for name in callers}
    for _ in range(200):
        for name, gate in gates.items():
            started = time.thread_time()
            for _ in range(100):
                gate.finish(ticket := gate.authorize("bank", "send", {"to": "bc1qalice", "amount_sats": 1}), "ok")
            samples[name].append((time.thread_time() - started) / 100)
            assert ticket.allowed
    for name, times in samples.items():
        report(f"{name}: CPU for a call through `Gate`", statistics.median(times) * 1e6, "µs")


def command(what, arguments, env, goal="", **options):
    runs = [time_and_memory([GRANTGATE, *arguments], env, **options) for _ in range(7)]
    assert {status for _, _, status in runs} == {0}
    report(what, statistics.median(seconds for seconds, _, _ in runs) * 1e3, "ms", goal)


def remote_delay(folder, operator):

    with Postgres() as server:
        url = server.database()
        office, field = (Host(folder / name, GRANTGATE_STORE=url) for name in ("office", "field"))
        operator.trust(field)
        delays = []
        for number in range(10):
            subject = f"agent-{number}@example.org"
            thumbprint = operator.mint(office, subject)
            save_key(field.home, load_key(key_paths(office.home, subject)[thumbprint]))
            proxy = field.proxy(sub=subject)
            while denial_of(proxy.call("echo")):
                time.sleep(0.1)
            [revocation] = operator.sign_revocations(office, subject)
            with office.store() as store:
                store.write([Change(revocation.entity_type, revocation.fields())])
            started = time.perf_counter()
            while not denial_of(proxy.call("echo")):
                time.sleep(0.005)
            delays.append(time.perf_counter() - started)
        office.close(), field.close()
    report("from the store's write to another host's denial, worst of 10", max(delays) * 1e3, "ms", "1,000")


def run(folder):
    host = Host(folder)
    with Operator() as operator:
        operator.trust(host)
        changes = list(revoked_keys(operator))
        with host.store() as store:
            report(f"a new host checks {len(changes):,} statements", timed(lambda: commit(store, changes)), "s")
        for subject in (AGENT, UNKEYED):
            host.grant(CAPPED, "builtin:Read", sub=subject)
        operator.mint(host)
        callers = {
            "no key": host.env | {"AGENT_SUB": UNKEYED},
            "key file": host.env | {"AGENT_SUB": AGENT},
            "run token": host.env | {"AGENT_SUB": AGENT, "GRANTGATE_RUN_TOKEN": run_token(host, lifetime=3600)},
        }
        calls(host, callers)
        gate_time(host, callers)
        event = json.dumps({"tool_name": "Read", "tool_input": {"file_path": "notes"}}).encode()
        for name, env in callers.items():
            command(f"{name}: a hook", ["hook"], env, input=event)
        command("key list", ["key", "list"], host.env, "300")
        command(
            "key mint",
            ["key", "mint", "wren", "--sign-with", operator.fingerprint],
            host.env | operator.env,
            stderr=subprocess.DEVNULL,
        )
        remote_delay(folder, operator)
    host.close()
