"""Signs in and out, finds routes and reads changes, with the password and with a scoped token."""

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


def expect_routes(page, names):
    expect(get_panel(page, "Routes").locator("li b")).to_have_text(names)


def check_route_search(page):
    names = sorted([*map(str, range(25)), "erp", "erp-test", "erp.example.com"])
    names.append("xn--bcher-kva.example")
    expect_routes(page, names[:10])
    focus_with_tab(page, page.get_by_role("button", name="Next"))
    for start in [10, 20]:
        page.keyboard.press("Enter")
        expect_routes(page, names[start : start + 10])
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    page.get_by_role("button", name="Previous").click()
    expect_routes(page, names[10:20])

    for query, expected_names in [
        (" ERP ", ["erp", "erp-test", "erp.example.com"]),
        ("https://ERP.waypost.localhost:8443/app?x=1", ["erp"]),
        ("Erp.Example.com.", ["erp.example.com"]),
        ("erp.way", ["erp"]),
        ("Bücher.example/shelf", ["xn--bcher-kva.example"]),
        ("24", ["24"]),
        (parameters.markup, []),
    ]:
        page.get_by_label("Find routes").fill(query)
        expect_routes(page, expected_names)
    expect(get_panel(page, "Routes").get_by_text("No route matches.")).to_be_visible()


def check_recent_changes(page):
    newest = get_panel(page, "Recent changes").get_by_role("listitem").first
    expect(newest).to_contain_text("by " + parameters.markup.replace("\u202e", r"\u202e"))
    expect(newest).to_contain_text('sites/erp 127.0.0.1 → "-"')
    command = f"waypost revert {parameters.generation}"
    newest.get_by_role("button", name=f"Copy {command}").press("Enter")
    expect(newest.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == command
    request_action(command)
    expect(newest).to_contain_text(f"Reverted #{parameters.generation}")
    expect(newest).to_contain_text('sites/erp "-" (responds with 503) → 127.0.0.1')
    expect(newest).to_contain_text(f"waypost revert {parameters.generation + 1}")


def check_markup_input(page):
    page.get_by_label("Find connectors").fill(parameters.markup)
    expect(get_panel(page, "Connectors")).to_contain_text("0 connectors")
    page.get_by_label("Host", exact=True).fill(parameters.markup)
    page.keyboard.press("Enter")
    expect(page.locator("#traffic h2")).to_contain_text(parameters.markup)
    expect(page.locator("#traffic").get_by_role("status")).to_contain_text("Cannot show this")
    expect(page.locator("main img, main script")).to_have_count(0)
    check_viewports(page, "markup")


def check_scoped_token(page):
    sign_in(page, f"Bearer {parameters.token} ")
    expect_routes(page, ["erp", "erp-test"])
    expect(get_panel(page, "Routes")).to_contain_text("This token may not read domains.")
    expect(get_panel(page, "Recent changes")).to_contain_text("sites/erp")
    expect(get_panel(page, "Recent changes")).not_to_contain_text("connectors/pages")
    expect(page.get_by_text("waypost revert")).to_have_count(0)
    for name in ["Traffic", "Connectors", "Cluster"]:
        expect(get_panel(page, name)).to_contain_text("This token may not read this. It needs")
    expect(page.locator("#liveness")).to_have_text("✓ Live")
    check_viewports(page, "scoped")

    request_action("revoke the key")
    expect(page.get_by_role("alert")).to_contain_text("expired or been revoked")
    expect(page.locator("#dashboard")).to_be_empty()


with open_dashboard() as page:
    sign_in(page, "not the password €")
    expect(page.get_by_role("alert")).to_contain_text("does not accept")
    sign_in(page, parameters.password)
    check_route_search(page)
    check_recent_changes(page)
    expect(get_panel(page, "Recent changes")).to_contain_text("connectors/pages created")
    expect(get_panel(page, "Recent changes")).to_contain_text(
        "pages/objects/<img src=x>.html created"
    )
    check_markup_input(page)

    page.reload()
    expect(page.get_by_label("Password or token")).to_have_value("")
    expect(page.locator("#dashboard")).to_be_empty()
    check_scoped_token(page)

    sign_in(page, parameters.password)
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("#dashboard")).to_be_empty()
    expect(page.get_by_label("Password or token")).to_have_value("")
