"""A real, headless Chromium."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextlib.contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, _NAMES)), None)
    assert path, "no browser is on PATH: run tests/support/find_chromium.sh"
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=["--disable-gpu"])
        with contextlib.closing(browser):
            yield browser
