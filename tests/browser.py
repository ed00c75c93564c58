"""A page in a real browser, which can reach only this machine."""

import os
import shutil
from contextlib import contextmanager

import pytest

# Long, since it only bounds a failure: a loaded machine must not cause one.
PATIENCE_MS = 180_000


@contextmanager
def open_page():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        names = ("chromium", "chromium-browser", "google-chrome")
        found = [*filter(None, map(shutil.which, names)), driver.chromium.executable_path]
        if not os.path.exists(found[0]):
            pytest.skip("needs chromium on PATH, or `playwright install chromium`")
        browser = driver.chromium.launch(executable_path=found[0])
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(PATIENCE_MS)
        playwright.expect.set_options(timeout=PATIENCE_MS)
        # Formgrader's pages would fetch MathJax from the web.
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        yield page
