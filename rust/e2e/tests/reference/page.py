"""Usage: page.py URL PASSWORD SCREENSHOT. Uses the reference page in a browser."""

import re
import sys

from playwright.sync_api import expect, sync_playwright

from browser import create_page, open_reference

url, password, screenshot = sys.argv[1:]


def check_clients(page):
    tabs = page.get_by_role("tablist", name="Client Libraries").get_by_role("tab")
    expect(tabs).to_have_text(["Shell"])
    expect(page.get_by_role("tabpanel", name="Shell")).to_have_text("Shell Curl")
    expect(page.get_by_text(f"curl {url}/healthz")).to_be_visible()
    page.screenshot(path=screenshot)
    page.get_by_role("button", name="Select from all clients").click()
    expect(page.get_by_role("option", name="Requests")).to_be_visible()
    page.keyboard.press("Escape")


def list_sites(page):
    page.get_by_role("button", name="Test Request (get /v1/sites)").click()
    client = page.get_by_role("dialog", name="API Client")
    with page.expect_response(f"{url}/v1/sites") as response:
        client.get_by_role("button", name=re.compile("^Send get request")).click()
    return response.value.status, client


with sync_playwright() as playwright:
    page = create_page(playwright)
    requests, messages, crashes = [], [], []
    page.on("request", lambda request: requests.append(request.url))
    # A request that the page's own policy stops shows only here.
    page.on("console", lambda message: messages.append(message))
    page.on("pageerror", lambda error: crashes.append(error))

    open_reference(page, url)
    check_clients(page)
    page.get_by_role("textbox", name="Bearer Token").fill(password)
    page.get_by_role("complementary").get_by_role("link", name="Sites", exact=True).click()
    status, client = list_sites(page)
    assert status == 200, status
    expect(client.get_by_text("seen-in-the-browser")).to_be_visible()
    errors = [message.text for message in messages if message.type == "error"]
    assert not errors and not crashes, (errors, crashes)

    page.reload()
    status, _ = list_sites(page)
    assert status == 401, status
    stored = page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")
    assert password not in stored
    assert all(request.startswith((f"{url}/", f"blob:{url}/")) for request in requests), requests
