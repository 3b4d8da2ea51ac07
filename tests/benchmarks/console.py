"""How soon each page of the console is usable in Chromium, with a large fleet and a long trail."""

import statistics
import time
from contextlib import closing

from daemon_runtime.store.protocol import ACL, Change
from tests.benchmarks._measure import made_up_record, report, timed
from tests.console.browser import sign_in_link
from tests.console.chromium import chromium
from tests.support.host import Host
from tests.support.serving import serving
from tests.support.wire import eventually

AGENTS, RECORDS, ACL_ROWS = 10_000, 1_000_000, 1000
DAYS = 20
GOAL = "300"

# Goes to an address, and takes the time until the first frame that shows what `selector` names.
_VISIT = """([address, selector]) => new Promise((done) => {
  const started = performance.now();
  location.hash = address;
  const look = () =>
    document.querySelector(selector) ? done(performance.now() - started) : requestAnimationFrame(look);
  requestAnimationFrame(look);
})"""


def agent(number):
    return f"team-{number % AGENTS % 10}/agent-{number % AGENTS}"


def fill(host):
    capabilities = [{"op": "tool:bank:send", "limits": [{"calls": 1000, "per": "1m"}]}]
    host.apply(*({"match_sub": agent(n), "capabilities": capabilities} for n in range(AGENTS)))
    start, step = time.time() - DAYS * 86400, DAYS * 86400 / RECORDS
    with host.store() as store:
        rows = ({"rule_id": str(n), "operator": "*", "agent": agent(n), "tool": "wipe"} for n in range(ACL_ROWS))
        store.write([Change(ACL, row | {"effect": "deny"}) for row in rows])
        for first in range(0, RECORDS, 20_000):
            numbers = range(first, min(first + 20_000, RECORDS))
            store.deliver([made_up_record(n, start + n * step, agent(n // 100)) for n in numbers])


PAGES = {
    "the fleet": ("agents", ".fleet tbody tr"),
    "the fleet, filtered and sorted": ("agents?mode=enforced&sort=calls&descending=true", ".fleet tbody tr"),
    "an agent": (f"agent?name={agent(10)}", ".grant"),
    "an agent, with its calls and history": (f"agent?name={agent(10)}", "main:has(.records):not(:has(.loading))"),
    "the ACL": ("acl", "tbody tr"),
    "the trail": ("audit", ".records"),
    "the trail, with its chart": ("audit", "main:has(.records):has(.bars)"),
    "a run": ("run?id=run-1", ".records"),
    "a call": ("call?id=bench-1000", ".story"),
    "a call, with its policy": ("call?id=bench-1000", "main:has(.story):not(:has(.loading))"),
}


def run(folder):
    with closing(Host(folder)) as host:
        fill(host)
        with serving(host) as server, chromium() as browser:
            client = server.client("counter", admin=True)

            def is_counted():
                time.sleep(0.2)
                return client.get("/fleet").json()["counted"]["is_current"]

            report(
                f"the first table of {AGENTS:,} agents after a start", timed(lambda: client.get("/fleet")) * 1000, "ms"
            )
            report(
                f"the figures of {RECORDS:,} records, counted meanwhile",
                timed(lambda: eventually(is_counted, 600)),
                "s",
            )
            server.token("lead", admin="team-0/*")
            for name, whose in (("ops", "an admin"), ("lead", "a team's admin")):
                page = browser.new_page()
                page.goto(sign_in_link(host, server.url, name))
                page.wait_for_selector(".prompts .empty")
                for what, target in PAGES.items():
                    times = []
                    for _ in range(5):
                        times.append(page.evaluate(_VISIT, target))
                        # What the page still loads must not slow the next visit.
                        page.wait_for_selector("main:not(:has(.loading))")
                        page.evaluate(_VISIT, ("prompts", ".prompts"))
                    report(f"{whose}: {what}", statistics.median(times), "ms", GOAL)
            client.post(f"/agents/{agent(10)}/status", json={"status": "suspended"}).raise_for_status()
            report("the fleet, just after a change", page.evaluate(_VISIT, PAGES["the fleet"]), "ms", GOAL)
