import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"], timeout=120_000
        )


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and checks afterwards that the page asked for nothing and logged no error."""
    path, events, pages = tmp_path / "report.html", [], []

    def open_page(report, **options):
        report.save(path)
        pages.append(page := browser.new_page(offline=True, **options))
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(error))
        page.goto(path.as_uri())
        return page

    yield open_page
    pages[0].close()
    assert events == [path.as_uri()]
