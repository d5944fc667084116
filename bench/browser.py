"""Headless browsers, as the system has them, for the page's benchmark and tests."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager

from playwright.sync_api import Browser, sync_playwright

PROGRAMS = {
    "chromium": shutil.which("chromium") or shutil.which("chromium-browser"),
    "firefox": shutil.which("firefox-esr") or shutil.which("firefox"),
}
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def open_browser(name: str) -> Iterator[Browser]:
    """Neither calls its maker."""
    with sync_playwright() as playwright:
        if name == "chromium":
            browser = playwright.chromium.launch(executable_path=PROGRAMS[name], args=_CHROMIUM_FLAGS)
        else:
            browser = playwright.firefox.launch(
                channel="moz-firefox",  # an unpatched one, over WebDriver BiDi
                executable_path=PROGRAMS[name],
                firefox_user_prefs={"network.dns.disabled": True},
            )
        with closing(browser):
            yield browser
