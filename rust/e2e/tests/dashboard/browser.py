"""Opens the dashboard, and checks the invariants that apply to every scenario."""

import json
import shutil
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from playwright.sync_api import expect, sync_playwright

parameters = SimpleNamespace(**json.loads(sys.argv[1]))
expect.set_options(timeout=30_000)

GET_STORAGE_SIZES = """async () => [
    localStorage.length, sessionStorage.length, document.cookie.length,
    (await indexedDB.databases()).length, (await caches.keys()).length,
]"""


def request_action(action):
    """Sends `action` to the Rust test, and waits until it has been applied to the cluster."""
    print(action, flush=True)
    input()


def sign_in(page, credential):
    expect(page.get_by_label("Password or token")).to_be_focused()
    page.keyboard.insert_text(credential)
    page.keyboard.press("Enter")


def focus_with_tab(page, target):
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"the keyboard cannot reach {target}")


def get_panel(page, name):
    return page.get_by_role("region", name=name)


def check_viewports(page, name):
    for width, scheme in [(360, "dark"), (1280, "light")]:
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        page.screenshot(
            path=f"{parameters.screenshot_directory}/{name}-{width}.png", full_page=True
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@contextmanager
def open_dashboard():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        requests, messages, failures = [], [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message))
        page.on("pageerror", lambda error: failures.append(error))
        page.on("dialog", lambda dialog: failures.append(dialog.message))
        policy = page.goto(f"{parameters.url}/dashboard").headers["content-security-policy"]
        assert policy.startswith("default-src 'none';") and "unsafe" not in policy, policy

        yield page

        # Content-Security-Policy violations are logged to the console, as are failed requests.
        errors = [message.text for message in messages if message.type == "error"]
        failures += [text for text in errors if not text.startswith("Failed to load resource")]
        assert not failures, failures
        assert page.evaluate(GET_STORAGE_SIZES) == [0] * 5
        for url in requests:
            assert url == f"{parameters.url}/dashboard" or url.startswith(
                f"{parameters.url}/v1/"
            ), url
            assert parameters.password not in url
