"""Usage: forms.py URL PASSWORD SCREENSHOT. Compares each form with the request that it sends."""

import re
import sys
from urllib.parse import parse_qsl, urlsplit

from playwright.sync_api import expect, sync_playwright

from browser import create_page, open_reference

url, password, screenshot = sys.argv[1:]
API_URL = re.compile(f"^{re.escape(url)}/v1/")


def open_form(page, method, path, operation):
    tag = operation["tags"][0].lower().replace(" ", "-")
    navigation = page.get_by_role("complementary")
    link = navigation.locator(f'a[href="#tag/{tag}/{method.upper()}{path}"]')
    if not link.is_visible():
        navigation.locator(f'a[href="#tag/{tag}"]').click()
    link.click()
    page.get_by_role("button", name=f"Test Request ({method} {path})").click()
    form = page.get_by_role("dialog", name="API Client")
    expect(form.get_by_role("heading", name=operation["summary"], exact=True)).to_be_visible()
    return form


def get_value_cell(form, name):
    return form.locator(f'tr[id="{name}"] td').nth(2)


def enter_value(form, parameter, value):
    cell = get_value_cell(form, parameter["name"])
    if parameter["schema"]["type"] == "boolean":
        cell.get_by_role("button").first.click()
        form.page.get_by_role("menuitem", name=value).click()
    else:
        cell.get_by_role("combobox").click()
        form.page.keyboard.insert_text(value)
    expect(cell).to_have_text(value)


def send_form(form):
    with form.page.expect_response(API_URL) as response:
        form.get_by_role("button", name=re.compile("^Send .* request")).click()
    return response.value


def assert_shown_and_sent(form, parameters, expected):
    names = [parameter["name"] for parameter in parameters]
    shown = {name: get_value_cell(form, name).text_content().strip() for name in names}
    assert {name: value for name, value in shown.items() if value} == expected, shown
    request = send_form(form).request
    query = dict(parse_qsl(urlsplit(request.url).query, keep_blank_values=True))
    sent = {name: query.get(name, request.headers.get(name.lower())) for name in names}
    assert sent == {name: expected.get(name) for name in names}, (request.url, sent, expected)


def toggle_checkbox(form, name):
    form.locator(f'tr[id="{name}"] td').first.click()


def check_form(form, parameters):
    has_dry_run = any(parameter["name"] == "dry_run" for parameter in parameters)
    assert_shown_and_sent(form, parameters, {"dry_run": "true"} if has_dry_run else {})
    entered = {}
    for index, parameter in enumerate(parameters):
        value = "false" if parameter["schema"]["type"] == "boolean" else str(index + 1)
        enter_value(form, parameter, value)
        toggle_checkbox(form, parameter["name"])
        entered[parameter["name"]] = value
    assert_shown_and_sent(form, parameters, entered)


def check_every_form(page, paths):
    """Opens one form for each distinct list of optional parameters. No request reaches the node."""
    page.route(API_URL, lambda route: route.fulfill(status=204))
    checked = []
    for path, operations in paths.items():
        for method, operation in operations.items():
            parameters = [it for it in operation.get("parameters", []) if not it.get("required")]
            if parameters and parameters not in checked:
                form = open_form(page, method, path, operation)
                check_form(form, parameters)
                form.get_by_role("button", name="Close Client").click()
                checked.append(parameters)
    page.unroute(API_URL)
    return len(checked)


def replace_sites(page, operation):
    page.get_by_role("textbox", name="Bearer Token").fill(password)
    form = open_form(page, "put", "/v1/sites", operation)
    toggle_checkbox(form, "dry_run")
    assert send_form(form).json()["dry_run"] is True
    expect(form.get_by_text("/v1/sites/kept")).to_be_visible()
    page.screenshot(path=screenshot)
    (dry_run,) = [it for it in operation["parameters"] if it["name"] == "dry_run"]
    enter_value(form, dry_run, "false")
    assert send_form(form).json() == {"synced": True, "entries": 1}


with sync_playwright() as playwright:
    page = create_page(playwright)
    paths = page.request.get(f"{url}/docs/swagger.json").json()["paths"]
    open_reference(page, url)
    assert check_every_form(page, paths) >= 8
    page.goto("about:blank")
    open_reference(page, url)
    replace_sites(page, paths["/v1/sites"]["put"])
