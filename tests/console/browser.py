"""An operator at the console, in real Chromium."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from playwright.sync_api import expect

from daemon_runtime.admin.operators import Operators
from daemon_runtime.policy.calls import Call
from tests.console.calls import pending
from tests.console.link import Link
from tests.support.host import OPERATOR
from tests.support.wire import PATIENCE, eventually

expect.set_options(timeout=PATIENCE * 1000)

DESKTOP, PHONE, PHONE_ON_ITS_SIDE = ({"width": w, "height": h} for w, h in ((1280, 800), (360, 640), (640, 340)))
_MOST_TABS = 200


class Seat:
    """At a desktop it uses the keyboard alone, and on a phone a finger."""

    def __init__(self, page, link, is_phone):
        self.page, self.link, self.is_phone = page, link, is_phone
        self.main, self.dialog = page.get_by_role("main"), page.get_by_role("dialog")

    def button(self, name, within=None):
        scope = within or self.page.locator("dialog, body:not(:has(dialog))")
        return scope.get_by_role("button", name=name, exact=isinstance(name, str))

    def use(self, control):
        expect(control).to_be_enabled()
        if self.is_phone:
            return control.tap()
        # Finding it by its role is slow, so that is done again only if the page has drawn it anew.
        element = control.element_handle()
        for _ in range(_MOST_TABS):
            has_focus = element.evaluate("it => it.isConnected ? it === document.activeElement : null")
            if has_focus is None:
                element = control.element_handle()
            elif has_focus:
                return self.page.keyboard.press("Enter")
            else:
                self.page.keyboard.press("Tab")
        raise AssertionError(f"Tab never reaches {control}")

    def press(self, name, within=None):
        self.use(self.button(name, within))

    def follow(self, name, within=None):
        self.use((within or self.page).get_by_role("link", name=name, exact=isinstance(name, str)))

    def submit(self, action, **fields):
        """Fills in the open form, and sends it."""
        for label, value in fields.items():
            self.dialog.get_by_label(label).fill(value)
        self.press(action)

    def open(self, address):
        self.page.goto(f"{self.link.url}/#{address}")

    def section(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def sees(self, *texts, within=None):
        for text in texts:
            expect(within or self.page.locator("body")).to_contain_text(text)
        assert self.page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")

    def is_told(self, text):
        """In the dialog, where nothing covers it, and without scrolling."""
        expect(self.dialog.locator(".notice", has_text=text)).to_be_in_viewport(ratio=1)


def sign_in_link(host, url, name=OPERATOR):
    with closing(Operators(host.home)) as operators:
        return operators.link(name, url)


@contextmanager
def seated(browser, host, server, name=OPERATOR, size=DESKTOP, tls=None):
    options = {"viewport": size, "has_touch": size != DESKTOP, "timezone_id": "Asia/Tokyo", "locale": "en-US"}
    with closing(Link(server.url, tls)) as link, browser.new_context(**options, ignore_https_errors=True) as context:
        page, faults, requested = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: requested.append(request.url))
        page.goto(sign_in_link(host, link.url, name))
        try:
            expect(page.get_by_role("heading", name="Prompts")).to_be_visible()
            yield Seat(page, link, size != DESKTOP)
        finally:
            assert faults == []
    assert all(url.startswith(link.url) for url in requested)


class Payment:
    """A call that waits for a person in a real gate, on a thread."""

    def __init__(self, host, gate, arguments, tool):
        earlier = {prompt.consent_id for prompt in pending(host)}
        self._has_left = False
        pool = ThreadPoolExecutor(1)
        self._ticket = pool.submit(lambda: gate.wait(gate.begin(Call("bank", tool, arguments)), lambda: self._has_left))
        pool.shutdown(wait=False)
        [self.id] = eventually(lambda: {prompt.consent_id for prompt in pending(host)} - earlier)

    @property
    def waits(self):
        return not self._ticket.done()

    def decision(self):
        """Waits for the call's end. `ran`, or the gate's code."""
        ticket = self._ticket.result(PATIENCE)
        return "ran" if ticket.allowed else ticket.decision.code

    def withdraw(self):
        self._has_left = True
        self._ticket.result(PATIENCE)
