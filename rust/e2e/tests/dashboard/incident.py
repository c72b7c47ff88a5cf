"""Monitors the site `shop` while its primary, a peer and the node itself fail."""

import re

from browser import (
    check_viewports,
    expect,
    focus_with_tab,
    get_panel,
    open_dashboard,
    parameters,
    request_action,
    sign_in,
)

# It takes the figure, because a refresh can replace the legend entry before the function runs.
IS_COLOR_ON_CANVAS = """(figure, label) => {
    const entry = [...figure.querySelectorAll("li")].find((li) => li.textContent.includes(label));
    const swatch = entry.querySelector(".swatch");
    const canvas = figure.querySelector("canvas");
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const color = swatch.style.backgroundColor.match(/\\d+/g).map(Number);
    return data.some((_, i) => i % 4 === 0 && color.every((value, n) => data[i + n] === value));
}"""


def get_tile(page, title):
    return page.locator("#summary > div", has_text=title)


def expect_drawn(page, label):
    entry = page.get_by_role("figure").get_by_role("listitem").filter(has_text=label)
    expect(entry).to_be_visible()
    figure = page.get_by_role("figure").filter(has_text=label)
    assert figure.evaluate(IS_COLOR_ON_CANVAS, label), f"no bar has the color of {label}"


def check_failover(page):
    connectors = get_panel(page, "Connectors")
    expect(get_tile(page, "Active origin")).to_contain_text("primary of shop")
    expect_drawn(page, "primary of shop")
    expect(page.get_by_text("backup of shop")).to_have_count(0)
    expect(connectors.get_by_role("heading", level=3)).to_have_text(["archive", "shop"])
    expect(connectors.get_by_text("up from 3 nodes")).to_have_count(3)

    request_action("stop the primary")
    expect(get_tile(page, "Active origin")).to_contain_text("backup of shop")
    expect_drawn(page, "backup of shop")
    expect_drawn(page, "Success 200")
    expect(get_tile(page, "Current status code").locator(".value")).to_have_text("200")
    expect(get_tile(page, "Error rate during traffic shifts")).to_contain_text(
        re.compile(r"[1-9]\d* failed over")
    )
    expect(connectors.get_by_text("down from 3 nodes")).to_be_visible()
    expect(connectors.get_by_role("heading", level=3)).to_have_text(["shop", "archive"])
    expect(connectors).to_contain_text(re.compile(r"Down since .*\d\d:\d\d:\d\d: \w"))
    check_viewports(page, "failover")


def is_one_hour_traffic_response(response):
    return "/v1/traffic" in response.url and len(response.json()["failovers"]) >= 360


def check_keyboard_navigation(page):
    focus_with_tab(page, page.get_by_label("Host", exact=True))
    page.keyboard.insert_text(" HTTPS://Archive.waypost.localhost:8443/a?b ")
    page.keyboard.press("Enter")
    expect(get_panel(page, "Traffic of archive.waypost.localhost")).to_contain_text("No requests")
    focus_with_tab(page, page.get_by_role("button", name="Traffic of shop.waypost.localhost"))
    page.keyboard.press("Enter")
    expect(get_tile(page, "Active origin")).to_contain_text("backup of shop")
    with page.expect_response(is_one_hour_traffic_response):
        page.keyboard.press("End")
    expect(page.get_by_label("Time range")).to_have_value("3600")
    focus_with_tab(page, page.get_by_role("application", name="Requests by origin"))
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#by-origin")).to_contain_text(re.compile(r"at \d\d:\d\d:\d0.*\d/s"))
    page.get_by_label("Unhealthy only").press("Space")
    expect(get_panel(page, "Connectors").get_by_role("heading", level=3)).to_have_text(["shop"])


def check_peer_outage(page):
    members = get_panel(page, "Cluster").get_by_role("listitem")
    expect(members.filter(has_text="leader")).to_have_count(1)
    expect(members.filter(has_text="up to date")).to_have_count(3)
    request_action("stop the peer")
    expect(members.filter(has_text=parameters.peer)).to_contain_text("no contact")
    for name in ["Traffic", "Connectors"]:
        expect(get_panel(page, name)).to_contain_text(f"No response from {parameters.peer}")


def check_node_outage(page):
    request_action("suspend the node")
    expect(page.get_by_role("alert")).to_contain_text(f"{parameters.node} is not responding")
    expect(page.get_by_role("status").filter(has_text="Not live")).to_have_count(5)
    expect(page.locator("#liveness")).to_have_text("✕ Not live")
    check_viewports(page, "unresponsive")
    request_action("resume the node")
    expect(page.locator("#liveness")).to_have_text("✓ Live")
    expect(page.get_by_role("alert")).to_have_count(0)


with open_dashboard() as page:
    sign_in(page, parameters.password)
    check_failover(page)
    check_keyboard_navigation(page)
    check_peer_outage(page)
    check_node_outage(page)
