"""Things to do on the debug page."""

import json

from playwright.sync_api import expect


def explain(page, request=None):
    """The words of each row of the explanation, below its headings."""
    if request is not None:
        page.fill("#request", json.dumps(request))
    page.click("#run")
    expect(page.locator("#run")).to_be_enabled()
    return [row.split() for row in page.locator("#outputs tbody tr:has(td)").all_inner_texts()]


def refreshes(page):
    """Waits until the page has shown a report that it asked for after this call began."""
    for _ in range(2):
        with page.expect_request("**/v1/shards"):
            pass
