"""The console in real Chromium. The tests share one browser and one server, and each has agents of its own."""

import itertools
import re
import ssl
import subprocess
import time
from contextlib import ExitStack, closing
from functools import partial

import pytest
from playwright.sync_api import expect

from daemon_runtime.admin.grants.registry import set_status
from daemon_runtime.admin.migration.status import RECENT, fleet_status
from daemon_runtime.admin.operators import Operators
from daemon_runtime.base.timestamps import parse_moment, parse_time
from tests.benchmarks._measure import made_up_record
from tests.console.browser import DESKTOP, PHONE, PHONE_ON_ITS_SIDE, Payment, seated, sign_in_link
from tests.console.calls import ASKS, PAYMENT, agent_path
from tests.console.chromium import chromium
from tests.support import keys
from tests.support.host import Host
from tests.support.peers import need
from tests.support.postgres import Postgres
from tests.support.serving import serving

STRANGER = {"to": "bc1qmallory", "amount_sats": 400000}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with closing(Host(tmp_path_factory.mktemp("console"), GRANTGATE_CONSENT_TIMEOUT="600")) as host:
        yield host


@pytest.fixture(scope="module")
def server(host):
    with serving(host) as server:
        yield server


@pytest.fixture(params=[DESKTOP, PHONE], ids=["desktop by keyboard", "phone"])
def seat(request, browser, host, server):
    with seated(browser, host, server, size=request.param) as seat:
        yield seat


@pytest.fixture
def phone(browser, host, server):
    with seated(browser, host, server, size=PHONE) as seat:
        yield seat


@pytest.fixture
def agent():
    return f"team-{next(_numbers)}/heron"


@pytest.fixture
def pay(host, agent):
    """Starts a call of the test's agent that waits for consent."""
    host.grant(ASKS, sub=agent)
    with ExitStack() as stack:

        def pay(arguments=PAYMENT, tool="send", sub=agent, **env):
            payment = Payment(host, host.gate(sub, **env), arguments, tool)
            stack.callback(payment.withdraw)
            return payment

        yield pay


def test_a_prompt_is_answered_and_the_sheet_says_what_became_of_the_call(host, server, seat, agent, pay):
    assert seat.page.url == f"{seat.link.url}/"
    payment = pay(PAYMENT | {"fee": 9007199254740993, "api_key": "hunter2"})
    seat.sees(agent, "bank:send", '"bc1qalice"', "9007199254740993", "[redacted]", within=seat.dialog)
    assert "hunter2" not in seat.page.content()
    expect(seat.button("Allow once")).to_be_enabled()
    for key in ("Enter", "Space", "Escape"):
        seat.page.keyboard.press(key)
    expect(seat.dialog).to_be_hidden()
    assert payment.waits
    seat.press("Review")
    seat.press("Allow once")
    seat.is_told("Allowed once by you. The gate let the call through.")
    assert payment.decision() == "ran"
    seat.press("Close")
    assert "bc1qalice" not in seat.page.content()

    # The policy changes while the person reads.
    payment = pay()
    expect(seat.button("Allow once")).to_be_enabled()
    host.grant(ASKS, sub=agent, deny=["tool:bank:send"])
    seat.press("Allow once")
    seat.is_told("the gate then denied the call")
    assert payment.decision() != "ran"
    assert "Allowed once" not in seat.dialog.inner_text()
    seat.press("Close")

    # Someone else allows while the answer is on its way.
    payment, other = pay(tool="wire"), server.client("lead", admin=True)

    def allow_first(route):
        if route.request.method == "POST":
            other.post(f"/consent/{payment.id}", json={"decision": "allow"}).raise_for_status()
        route.continue_()

    seat.page.route(re.compile(payment.id), allow_first)
    seat.press("Deny")
    seat.is_told(re.compile('"Deny" was not taken.*by lead. The gate let the call through'))
    assert payment.decision() == "ran"


def test_no_prompt_takes_the_place_of_another(seat, pay):
    pay(GRANTGATE_CONSENT_TIMEOUT="5")
    seat.sees("bc1qalice", within=seat.dialog)
    stranger, third = pay(STRANGER), pay(PAYMENT | {"memo": "rent"})
    box = seat.button("Allow once").bounding_box()
    seat.is_told("Timed out")
    for _ in range(3):
        seat.page.wait_for_timeout(350)
        seat.page.mouse.click(box["x"] + 20, box["y"] + 20)
        seat.page.keyboard.press("Enter")
    assert "bc1qmallory" not in seat.dialog.inner_text()
    assert stranger.waits

    seat.press("Next prompt (2 waiting)")
    seat.sees("bc1qmallory", within=seat.dialog)
    with seat.link.silent():
        stranger.withdraw()
    seat.is_told("Withdrawn")
    assert "rent" not in seat.dialog.inner_text()
    seat.press("Close")
    seat.sees("rent", within=seat.main.get_by_role("listitem"))
    expect(seat.dialog).to_be_hidden()
    assert third.waits


def test_an_answer_survives_a_connection_that_drops(seat, pay):
    detail = re.compile("format=text")
    seat.page.route(detail, lambda route: route.fulfill(status=502, body="Bad Gateway"))
    payment = pay()
    seat.is_told("arguments did not load")
    expect(seat.button("Deny")).to_be_enabled()
    expect(seat.button("Allow once")).to_be_disabled()
    seat.page.unroute(detail)
    expect(seat.button("Allow once")).to_be_enabled()

    with seat.link.silent():
        seat.press("Allow once")
        seat.is_told("Not sent")
        seat.sees("connection to the server is lost")
        assert "No call is waiting" not in seat.main.inner_text()
    assert payment.waits
    expect(seat.page.locator(".banner")).to_be_hidden()

    # This time the answer arrives, and its reply is lost.
    with seat.link.silent("replies"):
        seat.press("Allow once")
        assert payment.decision() == "ran"
    seat.is_told("Allowed once by you")
    seat.press("Close")
    seat.sees("No call is waiting")
    pay(STRANGER)
    seat.sees("bc1qmallory", within=seat.dialog)


def test_a_prompt_takes_no_keys_from_a_form_whatever_its_agent_is_called(host, seat, pay):
    host.grant(ASKS, sub="a/mcp/servers/x")
    seat.follow("Audit")
    search = seat.main.get_by_label("Search")
    search.focus()
    payment = pay(sub="a/mcp/servers/x")
    seat.sees("1 call waiting")
    expect(search).to_be_focused()
    for key in ("x", "Tab", "Tab", "Tab", "Enter"):
        seat.page.keyboard.press(key)
    expect(seat.dialog).to_be_hidden()
    assert payment.waits
    seat.follow("1 call waiting for an answer")
    seat.press("Review")
    seat.press("Deny")
    seat.is_told("Denied by you")
    assert payment.decision() == "consent_denied"


def test_allow_waits_until_every_argument_has_been_in_view_and_text_stays_text(phone, pay):
    page, dialog = phone.page, phone.dialog
    page.set_viewport_size(PHONE_ON_ITS_SIDE)
    batch = pay({"payees": [PAYMENT | {"memo": "rent"}] * 3 + [STRANGER]})
    expect(dialog.get_by_text("bc1qalice")).to_be_in_viewport()
    expect(phone.button("Deny")).to_be_enabled()
    more = phone.button(re.compile("More below"))
    expect(more).to_be_in_viewport(ratio=1)
    page.wait_for_timeout(700)
    while more.is_visible():
        expect(phone.button("Allow once")).to_be_disabled()
        more.tap()
        page.evaluate("() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    expect(phone.button("Allow once")).to_be_enabled()
    expect(dialog.locator(".arguments")).to_be_in_viewport()
    for size in (PHONE_ON_ITS_SIDE, PHONE):
        page.set_viewport_size(size)
        for name in ("Allow once", "Allow for session", "Deny", "Deny forever"):
            expect(phone.button(name)).to_be_in_viewport(ratio=1)

    odd = pay(
        {"memo": "m" * 30_000 + "end", "to": "<img src=x>bc1q\u0430lice\u202e\u3164"}, "<b>send</b>" + "_" * 50 + "all"
    )
    phone.button("Allow once").dblclick(delay=40)
    assert batch.decision() == "ran"
    phone.press("Next prompt (1 waiting)")
    expect(dialog.get_by_text("<img src=x>bc1q\u0430lice\\u{202e}\\u{3164}")).to_be_in_viewport()
    expect(dialog.get_by_text("invisible or not ASCII")).to_be_in_viewport()
    to_the_end = partial(dialog.get_by_role("region").evaluate, "it => it.scrollTo(0, it.scrollHeight)")
    to_the_end()
    phone.sees("10,005 characters not shown", "A part is not shown", within=dialog)
    page.wait_for_timeout(700)
    expect(phone.button("Allow once")).to_be_disabled()
    phone.press(re.compile("A part is not shown"))
    expect(more).to_be_visible()
    to_the_end()
    expect(phone.button("Allow once")).to_be_enabled()
    phone.sees("bank:<b>send</b>", "__all", 'mend"', within=dialog)
    assert odd.waits
    odd.withdraw()
    phone.press("Close")
    phone.follow("Audit")
    phone.sees("bank:<b>send</b>")
    assert page.locator("main img, b").count() == 0


def test_two_operators_approve_a_lasting_prompt_and_an_allowance_is_ended(host, server, seat, agent, pay):
    consent = {"approvers": ["ops", "finance"], "quorum": 2, "wait": "12h"}
    limits = [{"sum": "amount_sats", "max": 1000000, "per": "24h"}]
    host.grant(ASKS, {"op": "tool:bank:wire", "consent": consent, "limits": limits}, sub=agent)
    finance = server.client("finance", admin=agent)
    payment = pay(STRANGER, "wire", GRANTGATE_CONSENT_TIMEOUT="0.5")
    assert payment.decision() != "ran"
    seat.sees("finance", "11 h 59 min", re.compile("1,?000,?000"), "sends it again", within=seat.dialog)
    expect(seat.button("Allow once")).to_be_enabled()
    expect(seat.button("Allow for session")).to_be_disabled()
    seat.press("Allow once")
    seat.is_told("Approved by you. The call needs more approvals.")
    finance.post(f"/consent/{payment.id}", json={"decision": "allow"}).raise_for_status()
    seat.is_told("Approved by you, finance. The call runs once, when the agent sends it again.")
    assert host.gate(agent).authorize("bank", "wire", STRANGER)
    seat.is_told("The gate let the call through")
    seat.press("Close")

    payment = pay(PAYMENT, "wire", GRANTGATE_CONSENT_TIMEOUT="0.5")
    seat.press("Deny")
    seat.is_told("Denied by you")
    seat.press("Close")
    seat.press("Take back")
    seat.submit("Take back")
    seat.sees("The answer no longer stands")
    assert finance.get("/allowances").json()["answered"] == []

    payment = pay()
    seat.sees("For session", within=seat.dialog)
    seat.press("Allow for session")
    assert payment.decision() == "ran"
    seat.press("Close")
    allowances = seat.section("Allowed for a session")
    seat.sees("bank:send", "amount_sats up to 5", within=allowances)
    seat.press("End", allowances.get_by_role("row").filter(has_text=agent))
    seat.submit("End")
    seat.sees("The allowance has ended")
    assert finance.get("/allowances").json()["allowances"] == []


def test_signing_in_and_out_says_why_and_leaves_no_session_behind(browser, host, server):
    server.token("clerk")
    with seated(browser, host, server, "clerk") as seat, closing(Operators(host.home)) as operators:
        page = seat.page
        expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Prompts"])
        page.route(re.compile("/session"), lambda route: route.fulfill(status=502, body="Bad Gateway"), times=1)
        page.reload()
        seat.sees("502. You are still signed in", "No call is waiting")

        session = page.evaluate("() => localStorage.getItem('grantgate-session')")
        with seat.link.silent():
            seat.press("Sign out")
            seat.sees("valid until the server hears")
            assert operators.authenticate(session)
        expect(page.get_by_text("valid until the server hears")).to_be_hidden()
        assert operators.authenticate(session) is None

        link = sign_in_link(host, seat.link.url, "clerk")
        page.get_by_label("Token or link").fill(f" {link} ")
        seat.press("Sign in")
        seat.sees("No call is waiting")
        operators.revoke("clerk")
        seat.sees("Your session has expired or was ended")
        page.goto(link)
        seat.sees("used up")


def test_an_agents_page_says_what_it_may_really_do_and_each_change_has_a_reason(host, server, seat, agent):
    most = 90071992547409931
    pays = {"op": "tool:bank:send", "limits": [{"sum": "amount_sats", "max": most, "per": "24h"}]}
    grant_id = host.grant(pays, sub=agent, recipients=["bc1qalice"], deny=["tool:bank:wipe"])
    other_id = host.put("agent_grant", match_sub=agent, match_thumbprint="k" * 43, status="active", capabilities=[])
    with host.store() as store:
        set_status(store, other_id, "suspended", "the laptop was stolen")
    row = {"operator": "*", "tool": "bank:delete", "effect": "deny"}
    server.client("lead", admin=True).post(f"{agent_path(agent)}/mcp/acl", json=row)
    gate, grant = host.gate(agent), seat.main.locator(".grant", has_text=grant_id)

    seat.open(f"agent?name={agent}")
    seat.sees("tool:bank:wipe", '["bc1qalice"]', str(most), within=grant)
    seat.sees("bank:delete", within=seat.section("ACL rows that bind it"))
    assert gate.authorize("bank", "send", PAYMENT)
    seat.sees(f"5 of {most:,}", within=seat.section("Budgets"))

    seat.button("Suspend", grant).dblclick(delay=40)
    seat.submit("Suspend", Reason="odd payments")
    seat.sees("The grant is now suspended", "Every call is denied")
    assert not gate.authorize("bank", "send", PAYMENT)
    seat.press("Restore", grant)
    seat.submit("Restore", Reason="false alarm")
    seat.sees("The grant is now active")
    seat.sees("suspended", "the laptop was stolen", within=seat.main.locator(".grant", has_text=other_id))
    seat.sees("odd payments", "false alarm", "ops", within=seat.section("History"))

    seat.press("Freeze…")
    seat.submit("Freeze", Reason="drill")
    seat.sees("Every call is denied: this agent is frozen")
    assert gate.authorize("bank", "send", PAYMENT).decision.code == "frozen"
    seat.follow("Agents")
    seat.press("Unfreeze")
    seat.submit("Unfreeze", Reason="the drill is over")
    seat.sees("Unfrozen")
    assert gate.authorize("bank", "send", PAYMENT)


def test_an_agent_that_is_permissive_expired_or_without_its_key_is_shown_so(host, phone, agent):
    phone.open(f"agent?name={agent}")
    phone.sees("permissive", "It may call any tool", "It has no grant")
    host.put("agent_grant", match_sub=f"{agent}-old", status="suspended", expires_at="2020-01-01T00:00:00Z")
    phone.open(f"agent?name={agent}-old")
    phone.press("Restore")
    phone.submit("Restore", Reason="needed again")
    phone.sees("The grant is now expired")

    host.grant("tool:bank:*", sub=agent)
    with keys.Operator() as signer:
        signer.mint(host, agent)
        signer.revoke(host, agent)
    phone.open(f"agent?name={agent}")
    phone.sees(re.compile("Every call is denied.*revoked"))
    phone.open(f"agents?q={agent}")
    phone.sees("revoked", within=phone.main.get_by_role("row").filter(has=phone.page.get_by_text(agent, exact=True)))


def test_the_fleet_table_agrees_with_migrate_status_and_takes_its_steps(host, seat, agent):
    team, now = agent.partition("/")[0], time.time()
    ready, nameless = f"{team}/crane", f"{team}/tern"
    for name in (agent, ready):
        host.grant("tool:bank:send", sub=name, enforcement="shadow")
    calls = [*[(agent, "wipe")] * 6, (ready, "send"), (nameless, "echo")]
    with host.store() as store:
        at = now - 20 * 86400
        store.deliver([made_up_record(next(_numbers), at, sub, tool, mode="shadow") for sub, tool in calls])
        [status] = fleet_status(store, parse_moment(RECENT, now), [agent])
    assert (status.would_deny, status.next_step) == (6, "review")

    seat.follow("Agents")
    seat.main.get_by_label("Search").fill(f"{team}/")
    names = seat.main.locator("tbody td:first-child")
    expect(names).to_have_text([ready, agent, nameless])
    seat.follow("Calls")
    expect(names.first).to_have_text(agent)
    seat.main.get_by_label("Readiness").select_option("review")
    expect(seat.main.locator("tbody td")).to_contain_text([agent, "shadow", "Needs review", "6", "0", "6", "0"])
    seat.follow(agent)
    seat.sees("6would deny", "tool:bank:wipe", within=seat.section("Migration"))

    seat.press("Enforce")
    seat.submit("Enforce")
    seat.is_told("6 of the recent calls would be denied")
    assert host.checker(agent).mode == "shadow"
    seat.dialog.get_by_role("checkbox").check()
    seat.submit("Enforce")
    seat.sees("It was shadow, and is now enforced")
    assert not host.gate(agent).authorize("bank", "wipe")
    seat.press("Roll back")
    seat.submit("Roll back")
    seat.sees("It was enforced, and is now shadow")
    assert host.gate(agent).authorize("bank", "wipe")


def test_from_a_run_to_a_denied_call_which_is_allowed_for_an_hour_and_then_by_an_edit(host, seat, agent):
    capped = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 100}}
    host.grant({"op": "tool:mail:read", "marks": ["untrusted"]}, capped, sub=agent)
    gate = host.gate(agent)
    assert gate.authorize("mail", "read", subagent="reviewer")
    assert not gate.authorize("bank", "balance")
    connection = {"kind": "network", "mcp_server": "network", "run_id": gate.claim.run_id}
    with host.store() as store:
        store.deliver([made_up_record(next(_numbers), time.time(), agent, "docs.example.org:443", **connection)])

    seat.open(f"run?id={gate.claim.run_id}")
    in_order = ["mail:read.*Sub-agent: reviewer.*untrusted", "denied.*bank:balance", "Connection to docs.example.org"]
    expect(seat.main.locator("tbody tr")).to_have_text([re.compile(it) for it in in_order])
    seat.follow("Why")
    seat.sees("Why: bank:balance is not granted", "max_amount_sats")
    seat.press("Allow for an hour")
    seat.submit("Allow", Reason="month end")
    seat.sees("tool:bank:balance is allowed until")
    assert gate.authorize("bank", "balance")
    seat.press("Allow for an hour")
    seat.submit("Allow", Call="tool:bank:send", Constraints="{max: 1}", Reason="one large invoice")
    seat.is_told("not JSON")
    seat.submit("Allow", Constraints='{"max_amount_sats": 200}')
    seat.sees("tool:bank:send is allowed until")
    assert gate.authorize("bank", "send", {"amount_sats": 200})
    seat.press("Check under today's policy")
    seat.submit("Check", Call="bank:send", Arguments='{"amount_sats": 500}')
    seat.sees("deny", "100", within=seat.dialog.get_by_role("status"))
    seat.press("Cancel")

    seat.press("Edit grant")
    editor = seat.dialog.get_by_role("textbox")
    text = editor.input_value().replace(": 100", ": 900")
    seat.submit("Review the change", YAML=text + "  capabilites: []\n")
    expect(seat.dialog.get_by_role("alert")).to_be_visible()
    seat.submit("Review the change", YAML=text)
    seat.sees("This widens", within=seat.dialog)
    seat.sees("900", within=seat.dialog.get_by_role("insertion"))
    assert not gate.authorize("bank", "send", {"amount_sats": 500})
    # What someone else saves meanwhile is not overwritten unseen.
    host.grant(capped, sub=agent, deny=["tool:bank:wipe"])
    seat.submit("Save", Reason="larger invoices")
    expect(editor).to_have_value(text)
    seat.press("Review the change")
    seat.sees("wipe", within=seat.dialog)
    seat.submit("Save", Reason="larger invoices")
    seat.sees("The grant is saved")
    assert gate.authorize("bank", "send", {"amount_sats": 500})
    seat.follow(agent)
    seat.press("End", seat.main.get_by_role("row").filter(has_text="tool:bank:balance").first)
    seat.submit("End")
    seat.sees("The entry has ended")
    assert not gate.authorize("bank", "balance")


def test_allowing_a_denied_command_does_not_open_the_whole_shell(host, phone, agent):
    host.grant({"op": "builtin:Bash", "rules": ["git status:*"]}, sub=agent)
    shell = partial(host.gate(agent).authorize, "builtin", "Bash", kind="builtin")
    phone.open(f"call?id={shell({'command': 'git status && make test'}).call_id}")
    phone.press("Allow for an hour")
    phone.submit("Allow", Reason="a release")
    phone.sees("is allowed until")
    assert shell({"command": "git status && make test"})
    assert not shell({"command": "make deploy"})


def test_a_team_admin_searches_the_trail_and_sees_each_row_that_binds_the_team(browser, host, server, agent):
    team, crane = agent.partition("/")[0], agent.replace("heron", "crane")
    server.token("team-lead", admin=f"{team}/*")
    for glob in ("*/crane", agent):
        row = {"operator": "*", "tool": f"{team}:wipe", "effect": "deny"}
        server.client("lead", admin=True).post(f"{agent_path(glob)}/mcp/acl", json=row).raise_for_status()
    reason, noon = "the payee is not among the recipients, " * 8 + "so add it", parse_time("2024-03-01T03:00:00Z")
    denial = {"result": "denied", "decision": "constraint", "reason": reason}
    with host.store() as store:
        store.deliver(
            [made_up_record(next(_numbers), noon + day * 86400, agent, f"day{day}", **denial) for day in range(3)]
        )
        store.deliver([made_up_record(next(_numbers), noon, crane, "fly")])
        store.deliver([made_up_record(next(_numbers), noon + 86401, "another/team") for _ in range(20_001)])

    with seated(browser, host, server, "team-lead") as seat:
        main, rows = seat.main, seat.main.locator("tbody tr")
        seat.follow("Agents")
        seat.sees("No agent has a grant")
        seat.open("agent?name=*")
        seat.sees("not an admin")
        seat.open(f"call?id={host.gate(f'other-{agent}').authorize('bank', 'echo').call_id}")
        seat.sees("No record has that call id")
        seat.follow("ACL")
        expect(rows.filter(has_text=f"{team}:wipe")).to_have_count(2)
        expect(seat.button("Remove", rows.filter(has_text="*/crane"))).to_have_count(0)
        seat.press("Remove", rows.filter(has_text=agent))
        seat.submit("Remove")
        expect(rows.filter(has_text=f"{team}:wipe")).to_have_count(1)
        seat.press("Add a row")
        seat.submit("Add", Agent="*", Tool="bank:send")
        seat.is_told("not an admin")
        seat.submit("Add", Agent=agent)
        seat.sees("The row is in force")
        assert host.gate(agent).authorize("bank", "send").decision.code == "acl_deny"

        seat.follow("Audit")
        main.get_by_label("Period").select_option("dates")
        main.get_by_label("From (Asia/Tokyo)").fill("2024-03-02T11:30")
        main.get_by_label("Before (Asia/Tokyo)").fill("2024-03-02T12:30")
        expect(rows).to_have_text([re.compile(r"12:00:00 GMT\+9.*day1")])
        expect(main.locator("figcaption")).to_have_text("0 allowed1 denied")
        assert rows.get_by_text(reason).evaluate("it => it.scrollWidth <= it.clientWidth")

        seat.page.route(
            re.compile("crane/mcp/audit"), lambda route: route.fulfill(status=400, json={"error": "no good"})
        )
        main.get_by_label("Agent").fill(crane)
        seat.sees("No good")
        expect(rows).to_have_count(0)
        seat.page.unroute_all()
        seat.open(f"agent?name={crane}")
        seat.follow("All calls")
        expect(main.get_by_label("Period")).to_have_value("all")
        expect(rows).to_have_text([re.compile("bank:fly")])


def test_on_postgresql_and_behind_tls_an_admin_answers_another_host_and_outlasts_an_outage(browser, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    subprocess.run(
        [need("openssl"), *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres())
        url = postgres.database()
        host = stack.enter_context(closing(Host(tmp_path / "console", GRANTGATE_STORE=url)))
        host.grant(ASKS | {"limits": [{"calls": 10, "per": "1h"}]}, sub="heron")
        far = stack.enter_context(closing(Host(tmp_path / "far", GRANTGATE_STORE=postgres.agent_url(url))))
        seat = stack.enter_context(seated(browser, host, stack.enter_context(serving(host)), tls=tls))
        assert seat.page.url.startswith("https:")
        seat.sees("No call is waiting")
        with postgres.down():
            seat.sees("Prompts cannot be read", "Calls may be waiting")
        seat.sees("No call is waiting")

        payment = Payment(host, far.gate("heron"), PAYMENT, "send")
        stack.callback(payment.withdraw)
        seat.press("Allow once")
        seat.is_told("The gate let the call through")
        assert payment.decision() == "ran"
        seat.press("Close")
        seat.follow("Agents")
        seat.follow("heron")
        seat.sees("1 of 10", "bank:send", "allow by ops")
        seat.press("Suspend")
        seat.submit("Suspend", Reason="odd payments")
        seat.sees("odd payments", within=seat.section("History"))
        seat.follow("Run")
        seat.sees("1 call, 0 denied")
        seat.follow("Audit")
        seat.sees("1 allowed")
        seat.follow("ACL")
        seat.sees("The ACL is empty")
