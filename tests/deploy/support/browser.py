"""Fixtures that drive headless Chromium, for the debug page."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

# The tests would spend most of their time waiting for the next refresh.
_HURRY = "{ const wait = setTimeout; setTimeout = (work, ms) => wait(work, ms / 5); }"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH; `make test-deploy` installs it"
    with sync_playwright() as playwright:
        flags = ["--no-proxy-server", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def visit(browser):
    """Opens a router's page, which must raise nothing, break no policy and call no one else."""
    page, faults, requested, origins = browser.new_page(), [], [], []
    page.add_init_script(_HURRY)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
    page.on("request", lambda request: requested.append(request.url))

    def open_page(process, query=""):
        origins.append(process.http + "/")
        page.goto(process.http + query)
        return page

    yield open_page
    page.close()
    assert faults == []
    assert [url for url in requested if not url.startswith(tuple(origins))] == []
