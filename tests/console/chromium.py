from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.peers import need

# Without these, Chromium calls home.
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    # The headless shell draws no browser window around each page, which takes the whole browser most of its time.
    path = need("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_QUIET) as browser:
        yield browser
