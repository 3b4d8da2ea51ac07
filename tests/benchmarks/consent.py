"""How soon a person sees a prompt and an answer frees the call, and the API's pages over a large fleet."""

import json
import os
import statistics
import time
from contextlib import closing
from functools import partial

from daemon_runtime.admin.grants.registry import apply_grants
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.store.protocol import ACL, Change
from tests.benchmarks._measure import made_up_record, report, timed
from tests.console.calls import ASKS, PAYMENT, Held, agent_path
from tests.console.chromium import chromium
from tests.support.host import Host
from tests.support.serving import serving
from tests.support.wire import denial_of

RECORDS = int(os.environ.get("BENCH_RECORDS", 1_000_000))
AGENTS = ACL_ROWS = 10_000
ROUNDS = 40
GOAL = "100 ms"


def report_times(what, seconds, goal=""):
    report(f"{what}, median", statistics.median(seconds) * 1000, "ms", goal)
    report(f"{what}, slowest of {len(seconds)}", max(seconds) * 1000, "ms")


def through_the_api(client, wire, arguments=PAYMENT, rounds=ROUNDS):
    """Seconds from the call to its prompt on the stream, and from the answer to the call's result."""
    appears, releases = [], []
    with client.stream("GET", "/consent/stream") as response:
        events = (json.loads(line[6:])["prompts"] for line in response.iter_lines() if line.startswith("data: "))
        for number in range(rounds):
            while next(events):
                pass
            # Out of step with the polling, as people are.
            time.sleep(number * 0.0037 % 0.02)
            started = time.perf_counter()
            request_id = wire.start_call("send", arguments)
            [prompt] = next(events)
            appears.append(time.perf_counter() - started)
            time.sleep(number * 0.0071 % 0.02)
            started = time.perf_counter()
            client.post(f"{agent_path()}/mcp/consent/{prompt['consent_id']}", json={"decision": "allow"})
            assert denial_of(wire.answer_to(request_id)) is None
            releases.append(time.perf_counter() - started)
    return appears, releases


_NOTE_TIMES = """() => {
  const look = () => document.querySelector("dialog[open] .arguments") && (window.shownAt ||= Date.now());
  new MutationObserver(look).observe(document.body, { childList: true, subtree: true, attributes: true });
  addEventListener("click", () => (window.clickedAt = Date.now()), true);
}"""


def through_the_console(server, wire):
    appears, releases = [], []
    with chromium() as browser:
        page = browser.new_page()
        page.goto(server.link)
        page.get_by_text("No call is waiting").wait_for()
        page.evaluate(_NOTE_TIMES)
        for _ in range(ROUNDS // 4):
            started = time.time()
            request_id = wire.start_call("send", PAYMENT)
            allow = page.get_by_role("button", name="Allow once", disabled=False)
            allow.wait_for()
            appears.append(page.evaluate("() => shownAt") / 1000 - started)
            allow.click()
            assert denial_of(wire.answer_to(request_id)) is None
            releases.append(time.time() - page.evaluate("() => clickedAt") / 1000)
            page.get_by_role("button", name="Close").click()
            page.get_by_role("dialog").wait_for(state="hidden")
            page.evaluate("() => (window.shownAt = 0)")
    return appears, releases


def prompts(host):
    host.grant(ASKS)
    with serving(host) as server:
        wire, client = host.proxy(), server.client("lead", admin=True)
        wire.call("echo")
        appears, releases = through_the_api(client, wire)
        report_times("a prompt reaches the stream", appears, GOAL)
        report_times("an answer by the API releases the call", releases, GOAL)
        appears, releases = through_the_console(server, wire)
        report_times("a prompt and its arguments are in Chromium", appears, GOAL)
        report_times("a click releases the call", releases, GOAL)
        held = Held(host, wire)
        report("`consent list`", timed(lambda: host.run("consent", "list")) * 1000, "ms", "300 ms")
        report("`consent decide`", timed(lambda: host.run("consent", "decide", held.id, "deny")) * 1000, "ms", "300 ms")
        appears, releases = through_the_api(client, wire, {"memo": "m" * 50_000_000}, rounds=1)
        report("a prompt with 50 MB of arguments reaches the stream", appears[0] * 1000, "ms")
        report("its answer releases it, and the server echoes it", releases[0] * 1000, "ms")


def agent(number):
    return f"agent-{number % AGENTS}@example.org"


def fill(host, start):
    with host.store() as store:
        capabilities = [{"op": "tool:bank:send", "limits": [{"calls": 10, "per": "1m"}]}]
        apply_grants(store, [{"match_sub": agent(n), "capabilities": capabilities} for n in range(AGENTS)])
        rows = ({"rule_id": str(n), "operator": "*", "agent": agent(n), "tool": "wipe"} for n in range(ACL_ROWS))
        store.write([Change(ACL, row | {"effect": "deny"}) for row in rows])
        for first in range(0, RECORDS, 20_000):
            numbers = range(first, min(first + 20_000, RECORDS))
            store.deliver([made_up_record(n, start + n * 0.05, agent(n // 100)) for n in numbers])


def pages(host):
    start = time.time() - RECORDS * 0.05
    fill(host, start)
    middle = format_time(start + RECORDS * 0.025)
    everyone, one = "/agents/*/mcp", f"{agent_path(agent(7))}/mcp"
    with serving(host) as server:
        client = server.client(admin=True)

        def get(path, **query):
            return client.get(path, params=query).raise_for_status()

        cursor = get(f"{everyone}/audit", until=middle).json()["next_cursor"]
        for what, request in {
            "newest": partial(get, f"{everyone}/audit"),
            "halfway down": partial(get, f"{everyone}/audit", cursor=cursor),
            "by operator and time": partial(get, f"{everyone}/audit", operator="ops", since="30d", until=middle),
            "by agent and operator": partial(get, f"{one}/audit", operator="ops"),
            "a search with no hit": partial(get, f"{everyone}/audit", q="mallory"),
        }.items():
            seconds = statistics.median(timed(request) for _ in range(9))
            report(f"an audit page over {RECORDS:,} records: {what}", seconds * 1000, "ms", GOAL)
        row = {"operator": "*", "tool": "send", "effect": "deny"}
        for what, request in {
            "the audit chart": partial(get, f"{everyone}/audit/summary"),
            f"a page of {AGENTS:,} agents, after a change": partial(get, "/agents"),
            f"a page of {AGENTS:,} agents": partial(get, "/agents"),
            "suspending one": lambda: client.post(
                f"{agent_path(agent(7))}/status", json={"status": "suspended"}
            ).raise_for_status(),
            f"all of {ACL_ROWS:,} ACL rows": partial(get, f"{everyone}/acl"),
            "adding one": lambda: client.post(f"{one}/acl", json=row).raise_for_status(),
            "the metrics": partial(get, "/metrics"),
            "the fleet's migration status": partial(get, "/agents/*/migration"),
        }.items():
            report(what, timed(request) * 1000, "ms")


def run(folder):
    for part in (prompts, pages):
        with closing(Host(folder / part.__name__)) as host:
            part(host)
