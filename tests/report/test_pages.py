"""The pages, as headless Chromium shows them."""

from types import SimpleNamespace
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from pinfold.report import items, output
from pinfold.report.site import single_page

MARKUP = "</script><script>document.title='ran'</script><!--\"'><img src=x>&amp;#%+" + "w" * 80
TICKETS = {
    "T-1": "Where is my parcel?",
    "T-2": "Please repair my kettle",
    "T-3": "I reject this charge",
    "T-4": "An error at the checkout",
    "T-5": "Asked through an sdk",
    MARKUP: MARKUP,
}
EVERY_TEXT_IS_TEXT = """() =>
    !document.querySelector("img, main script:not([type='application/json'])")
    && document.title.endsWith("Pinfold")"""
CUT_OFF = """() => [document.documentElement, ...document.querySelectorAll(".card, .scroll")]
    .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.innerText)"""
BROKEN_WORDS = """(word) => {
    const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    const broken = [];
    while (walker.nextNode()) {
        const node = walker.currentNode, start = node.data.indexOf(word), range = new Range();
        if (start < 0) continue;
        range.setStart(node, start);
        range.setEnd(node, start + word.length);
        if (range.getClientRects().length > 1) broken.push(node.parentElement.outerHTML);
    }
    return broken;
}"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def site(new_scribe):
    scribe = new_scribe(MARKUP)
    good, bad = scribe.bundle("Be brief and kind."), scribe.bundle("Be brief and rude.")
    scribe.release(good)
    ids = {"run": scribe.run(TICKETS, good)}
    scribe.release(bad)
    ids["failed"] = scribe.run(dict.fromkeys(TICKETS, "reject"), bad, python="3.13.0")
    scribe.release(good, "rollback")
    ids["crashed"] = scribe.run(TICKETS, good, crash_at="T-4")
    scribe.run({}, good)
    scribe.run(TICKETS, good, flow="unpriced", cost=None)
    ids |= {"eval": scribe.eval(good), "ablation": scribe.ablation(good)}
    scribe.eval(bad, against=good)
    scribe.eval(bad, cases=0)
    scribe.report()
    scribe.report("--diff", ids["run"], ids["failed"], "--out", "pinfold-report/diff.html")
    folder = scribe.folder / "pinfold-report"
    named = {name: next(folder.glob(f"*-{each}.html")) for name, each in ids.items()}
    return SimpleNamespace(folder=folder, overview=folder / "index.html", **named)


def listed(page):
    return page.locator("#found b")


def test_every_page_is_quiet_shows_markup_as_text_and_fits_a_phone(site, visit):
    paths = list(site.folder.iterdir())
    assert len(paths) == 13
    for path in paths:
        page = visit(path, width=375)
        if page.locator("#item").count():
            expect(page.locator("#item")).not_to_be_empty()
        page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
        assert MARKUP in page.inner_text("main"), path.name
        assert page.evaluate(EVERY_TEXT_IS_TEXT), path.name
        assert page.evaluate(CUT_OFF) == [], path.name
        links = page.evaluate(
            "[...document.querySelectorAll('a')].map((a) => a.attributes.href.value)"
        )
        assert all(link.startswith("#") or (site.folder / link).is_file() for link in links)
        policy = page.get_attribute("meta[http-equiv=Content-Security-Policy]", "content")
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy


@pytest.mark.parametrize(
    ("name", "widths"),
    [("route_ticket", [375, 900, 1200]), ("escalate_to_the_billing_team", [900, 1200])],
)
def test_a_name_is_not_broken_to_make_room_for_long_data(new_scribe, visit, name, widths):
    scribe = new_scribe("a long remark " * 12, step=name, model="a-model-with-a-long-name-" * 6)
    bundle = scribe.bundle()
    runs = [scribe.run({name: text}, bundle, flow=name[:20]) for text in ("repair", "reject")]
    scribe.report()
    scribe.report("--diff", *runs, "--out", "pinfold-report/diff.html")
    for path in (scribe.folder / "pinfold-report").iterdir():
        for width in widths:
            page = visit(path, width=width)
            assert page.evaluate(BROKEN_WORDS, name) == [], (path.name, width)
            assert page.evaluate(CUT_OFF) == [], (path.name, width)


def test_a_link_opens_one_items_steps_whatever_its_id(site, visit):
    page = visit(site.run, f"#item={quote(MARKUP, safe='')}")
    expect(page.locator("#item h3")).to_contain_text(f"Item {MARKUP}")
    passages = [MARKUP, f"On {MARKUP}", f"Told: {MARKUP}", MARKUP, f"Said: {MARKUP}"]
    expect(page.locator("#item .call pre")).to_have_text(passages)
    assert page.evaluate(EVERY_TEXT_IS_TEXT)

    page.click("#found a:has-text('T-2')")
    expect(page.locator("#item .notice")).to_contain_text(f"then repaired rule {MARKUP}")
    page.go_back()
    expect(page.locator("#item h3")).to_contain_text(f"Item {MARKUP}")


def test_a_reply_of_an_unknown_shape_is_shown_as_json(site, visit):
    panel = visit(site.run, "#item=T-5").locator("#item")
    expect(panel).to_contain_text("user Asked through an sdk")
    expect(panel).to_contain_text('"choices": [ "made by an SDK" ]')


def test_items_are_found_by_text_status_and_rule(site, visit):
    page = visit(site.run)
    page.fill("#search", "KETTLE please")
    expect(listed(page)).to_have_text(["T-2"])
    page.fill("#search", "no such thing")
    expect(page.locator("#count")).to_have_text("No items match")
    page.fill("#search", "")
    page.select_option("#status", "errored")
    expect(listed(page)).to_have_text(["T-4"])
    page.click("[data-catch]")
    expect(listed(page)).to_have_text(["T-2", "T-3"])


def test_the_keyboard_alone_finds_opens_and_leaves_an_item(site, visit):
    page = visit(site.run)
    for key in ["/", "m", "y", "ArrowDown", "ArrowDown", "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#item:focus h3")).to_contain_text("Item T-2")
    assert page.url.endswith("#item=T-2")
    page.keyboard.press("Escape")
    expect(page.locator("#found a:focus")).to_contain_text("T-2")


def test_a_crashed_run_shows_how_far_it_got(site, visit):
    page = visit(site.crashed, "#item=T-4")
    expect(page.locator("h1")).to_contain_text("crashed")
    statuses = ["unfinished", "unfinished", "rejected", *["unfinished"] * 3]
    expect(page.locator("#found .badge")).to_have_text(statuses)
    expect(page.locator("#item")).to_contain_text(f"Said: {MARKUP}")
    expect(page.locator("#item")).to_contain_text("The recording ends before this step does.")
    expect(page.locator("#rebuild")).to_contain_text("pinfold run --resume")


def test_the_overview_marks_releases_and_filters_runs(site, visit):
    page = visit(site.overview)
    chart = page.locator("#flow-1 .chart.whole .plot")
    shapes = [".dot", ".cross", ".mark.promote", ".mark.rollback"]
    assert [chart.locator(each).count() for each in shapes] == [1, 1, 2, 1]
    expect(page.locator("#flow-2")).to_contain_text("1 run with no results or no known price")
    page.select_option("#runs [name=status]", "failed")
    page.click("#runs tbody tr:visible a")
    assert page.url == site.failed.as_uri()


def test_a_diff_keeps_changes_drift_and_outcomes_apart(site, visit):
    page = visit(site.folder / "diff.html")
    expect(page.locator("#changes mark")).to_have_text(["kind", "rude"])
    expect(page.locator("#drift")).to_contain_text("3.12.1 → 3.13.0")
    expect(page.locator("#outcomes tbody tr")).to_have_count(5)


def test_evidence_is_drawn_where_its_numbers_say(site, visit):
    page = visit(site.eval)
    assert [page.get_attribute(".range", end) for end in ("x1", "x2")] == ["72.0%", "99.0%"]
    expect(page.locator("#cases tbody .badge").first).to_have_text("missed")
    page = visit(site.ablation)
    expect(page.locator("[data-state=matters] b")).to_have_text("\N{MINUS SIGN}80")
    assert page.get_attribute("[data-state=matters] .estimate", "cx") == "10.0%"


def test_ten_thousand_items_keep_the_document_small(scribe, visit, monkeypatch):
    monkeypatch.setattr(items, "MOST_DETAILED", 200)
    tickets = {f"T-{n}": f"Parcel number {n}." for n in range(10_000)} | {"T-9990": "reject"}
    path = scribe.folder / "large.html"
    output.write_page(path, single_page(scribe.store, scribe.run(tickets, scribe.bundle())))

    page = visit(path, "#item=T-9990")
    expect(page.locator("#item")).to_contain_text("broke plain")
    expect(page.locator("#items")).to_contain_text("10,000 items and holds the steps of 200")
    assert page.locator("*").count() < 500
    page.fill("#search", "number 9876.")
    page.click("#found a")
    expect(page.locator("#item")).to_contain_text("--item 'T-9876'")
