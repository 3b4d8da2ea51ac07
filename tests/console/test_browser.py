"""The console in real Chromium, in front of real proxies."""

import pytest
from playwright.sync_api import expect

from tests.console.calls import PAYMENT, Held, pending
from tests.console.chromium import chromium
from tests.support.host import AGENT
from tests.support.wire import PATIENCE, denial_of

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """Signed in by the link that `serve` printed."""
    with browser.new_context() as context:
        page, faults, requested = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: requested.append(request.url))
        page.goto(server.link)
        expect(page.get_by_text("No call is waiting")).to_be_visible()
        yield page
    assert faults == []
    assert all(url.startswith(server.url) for url in requested)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def fits_the_screen(page):
    return page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")


def test_a_held_call_is_approved_by_mouse_and_denied_by_keyboard(host, wire, server, page):
    assert page.url == f"{server.url}/"
    dialog = page.get_by_role("dialog")
    held = Held(host, wire, "send", PAYMENT | {"fee": 9007199254740993, "api_key": "hunter2"})
    for text in (AGENT, "bank:send", '"bc1qalice"', "9007199254740993", "[redacted]"):
        expect(dialog).to_contain_text(text)
    expect(dialog.get_by_role("timer")).to_contain_text("1:")
    assert "hunter2" not in page.content()
    assert wire.calls_run() == []
    button(page, "Allow once").click()
    assert held.denial() is None
    expect(dialog).to_be_hidden()
    assert "bc1qalice" not in page.content()

    held = Held(host, wire, "delete", {})
    expect(button(page, "Deny")).to_be_enabled()
    for key in ("Enter", "Space", "Escape"):
        page.keyboard.press(key)
    expect(dialog).to_be_hidden()
    assert pending(host) == [held.prompt]
    button(page, "Review").press("Enter")
    expect(button(page, "Deny")).to_be_enabled()
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert held.denial() == "consent_denied"
    assert [(it["consent"], it["consent_by"]) for it in host.records()] == [("allow", "ops"), ("deny_forever", "ops")]


def test_an_agents_text_stays_text_at_phone_width_and_a_double_click_answers_once(host, wire, page):
    page.set_viewport_size({"width": 360, "height": 640})
    dialog = page.get_by_role("dialog")
    arguments = {"memo": "m" * 30_000 + "end", "to": "<img src=x>bc1q\u0430lice\u202e\u3164"}
    first, second = Held(host, wire, "<b>send</b>", arguments), Held(host, wire, "delete", {"id": 7})
    expect(dialog).to_contain_text("bank:<b>send</b>")
    expect(dialog.get_by_text("<img src=x>bc1q\u0430lice\\u{202e}\\u{3164}")).to_be_in_viewport()
    expect(dialog.get_by_text("invisible or not ASCII")).to_be_in_viewport()
    assert dialog.locator("img, b").count() == 0
    dialog.get_by_role("button", name="10,005 characters not shown").click()
    expect(dialog).to_contain_text('mend"')
    for name in ("Allow once", "Allow for session", "Deny", "Deny forever"):
        expect(button(page, name)).to_be_in_viewport(ratio=1)
    button(page, "Allow for session").dblclick(delay=40)
    assert first.denial() is None
    expect(dialog).to_contain_text("bank:delete")
    assert pending(host) == [second.prompt]

    wire.stop()
    expect(dialog).to_be_hidden()
    for name, shown in (("Audit", "<b>send</b>"), ("Agents", "Last 7 days"), ("ACL", "The ACL is empty")):
        page.get_by_role("link", name=name).click()
        expect(page.locator("section:visible")).to_contain_text(shown)
        assert fits_the_screen(page)
    assert page.locator("main").locator("img, b").count() == 0


def test_an_admin_manages_agents_and_the_acl_and_searches_the_trail(host, page):
    host.grant({"op": "tool:bank:*", "limits": [{"calls": 10, "per": "1h"}]}, deny=["tool:bank:wipe"])
    gate, section = host.gate(), page.locator("section:visible")
    assert gate.authorize("bank", "send", PAYMENT)
    assert host.gate("tern@example.org").authorize("bank", "echo")

    page.get_by_role("link", name="ACL").click()
    section.get_by_role("textbox", name="Agent").fill("heron@*")
    section.get_by_role("textbox", name="Tool").fill("bank:delete")
    page.keyboard.press("Enter")
    expect(section.locator("tbody")).to_contain_text("bank:delete")
    assert gate.authorize("bank", "delete").decision.code == "acl_deny"
    button(section, "Remove").click()
    button(page.get_by_role("dialog"), "Remove").click()
    expect(section).to_contain_text("The ACL is empty")

    page.get_by_role("link", name="Audit").click()
    expect(section.locator("figcaption")).to_have_text("2 allowed1 denied")
    section.get_by_role("searchbox").fill("alice")
    expect(section.locator("tbody tr")).to_have_count(1)
    expect(section.locator("tbody")).to_contain_text("bank:send")

    page.get_by_role("link", name="Agents").click()
    for text in ("enforced", "tool:bank:*", "1 used", "Last 7 days: 2 calls, 1 denied", "tern@example.org"):
        expect(section).to_contain_text(text)
    expect(section).to_contain_text("Denied:tool:bank:wipe")
    button(page, "Suspend").click()
    expect(button(page, "Restore")).to_be_visible()
    assert gate.authorize("bank", "send").decision.code == "suspended"
    button(section, "Revoke").click()
    button(page.get_by_role("dialog"), "Revoke").click()
    expect(button(page, "Restore")).to_be_hidden()
    assert denial_of(host.proxy().call("send")) == "revoked"


def test_signing_in_and_being_signed_out(host, server, page):
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    page.goto(server.link)
    expect(page.get_by_text("used up")).to_be_visible()
    page.get_by_label("Token").fill(server.token("lead"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Prompts 0"])
    host.run("operator", "revoke", "lead")
    expect(page.get_by_label("Token")).to_be_visible()
