"""Opens the reference page in Chromium."""

import shutil

from playwright.sync_api import expect

# The page's 5 MB script needs about 5 s of CPU time to start, which on a loaded machine exceeds
# Playwright's default of 30 s. Only a failing test reaches this timeout.
TIMEOUT_MS = 300_000
expect.set_options(timeout=TIMEOUT_MS)


def create_page(playwright):
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"),
        args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
    )
    page = browser.new_page(viewport={"width": 1400, "height": 1200})
    page.set_default_timeout(TIMEOUT_MS)
    return page


def open_reference(page, url):
    """Waits until the page has rendered the document, which is long after its load event."""
    page.goto(f"{url}/docs")
    expect(page.get_by_role("textbox", name="Bearer Token")).to_be_visible()
