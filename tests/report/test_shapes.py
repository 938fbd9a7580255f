"""The pages of real runs that split, group and escalate their items, and take files."""

import base64
import json
import re
from dataclasses import replace
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

import pinfold
from harness.documents import write_pdf, write_png
from harness.flows import Flows, write_project
from pinfold.engine.steps import base
from pinfold.records.recording import Usage
from pinfold.report import items, output, run, site
from pinfold.report.rendering import PageLinks
from pinfold.store import runs

a, b = map(pinfold.agent, "ab")
MARKUP = "<img src=x>\"'&amp;#%+" + "w" * 60
PRICES = {"a": 0.001, "b": 0.01}
DOCUMENTS = {"x": {"pages": 2}, MARKUP: {"pages": 3}, "z": {"pages": 1}}
TOO_WIDE = "document.documentElement.scrollWidth > innerWidth"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def flows(built_minimal, tmp_path_factory):
    """An answer of each agent costs what `PRICES` says."""
    folder, usual = tmp_path_factory.mktemp("flows"), base._with_effects

    def priced(outcome, tape):
        usage = Usage(model_calls=outcome.step in PRICES, cost=PRICES.get(outcome.step, 0))
        return usual(outcome, tape).model_copy(update={"usage": usage})

    project = write_project(built_minimal.copy(folder / "project"))
    with Flows(project, folder) as flows, pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "_with_effects", priced)
        yield flows


@pytest.fixture
def show(visit, tmp_path):
    def show(html, item=None):
        output.write_page(path := tmp_path / "page.html", lambda: html)
        return visit(path, f"#item={quote(item, safe='')}" if item else "", width=375)

    return show


def pages(item):
    return ({"page": n} for n in range(1, item["pages"] + 1))


def escalated(items):
    cheap = a.map(items)
    return cheap.merge(b.map(cheap.rejected))


def whole(items):
    return escalated(items.split(pages)).join("read").with_output(lambda item: len(item["read"]))


def page_of(flows, ran):
    return site.single_page(flows.store, ran.end.run_id)()


def states(html):
    index = json.loads(re.search(r'id="index">(.*?)</script>', html)[1])
    return {name: " ".join(found) for name, _, found, *_ in index}


def test_a_document_has_its_parts_and_their_cost(flows, show):
    ran = flows.run(whole, DOCUMENTS, {f"a {MARKUP}/2": 0, "a z/1": 0, "b z/1": 0})
    page = show(page_of(flows, ran), MARKUP)
    expect(page.locator("#steps")).to_contain_text("a: 2 escalated, for $0.0200; 1 rescued")
    expect(page.locator("#found b")).to_have_text(list(DOCUMENTS))
    expect(page.locator("#found .badge")).to_have_text(["accepted", "rescued", "rejected"])
    expect(page.locator(".facts")).to_contain_text("$0.0130, 4 calls, with its parts")
    expect(page.locator(".relatives .figure")).to_have_text(["$0.0010", "$0.0110", "$0.0010"])
    assert not page.locator("img").count()
    assert not page.evaluate(TOO_WIDE)

    page.locator(".relatives a").nth(1).click()
    expect(page.locator("#item h3")).to_have_text(f"Part {MARKUP}/2 acceptedrescued")
    expect(page.locator(".rescued")).to_contain_text("after a had rejected it positive")
    page.click(".facts a")
    expect(page.locator("#item h3")).to_contain_text(f"Item {MARKUP}")

    page.locator("[data-catch]").first.click()
    expect(page.locator("#found b")).to_have_text([f"{MARKUP}/2", "z/1"])
    page.select_option("#kind", "")
    page.fill("#search", "x/2")
    expect(page.locator("#found b").first).to_have_text("x/2")


def test_returned_parts_are_not_taken_for_the_items_in_their_places(flows):
    ran = flows.run(lambda items: a.map(items.split(pages)), DOCUMENTS, {"a x/2": None})
    found = states(html := page_of(flows, ran))
    assert {name: found.pop(name) for name in ran.statuses} == ran.statuses
    assert found == {"x": "errored", MARKUP: "accepted", "z": "accepted"}
    assert "5 of 6 results, from 3 input items" in html

    overview = site.single_page(flows.store, None)()
    assert '>5 <span class="aside">/ 6<' in overview
    assert f"$2.00: run {ran.end.run_id[:8]}" in overview


def test_a_group_has_its_members_even_one_with_its_own_id(flows, show):
    rows = {"1": {"team": "1"}, "2": {"team": "1"}, "3": {"team": "1"}, "4": {"team": MARKUP}}
    ran = flows.run(lambda items: b.map(a.map(items).group("team")), rows, {"a 3": 0, "b 1": 0})
    html = page_of(flows, ran)
    accepted = dict.fromkeys(["1 (input)", "2", "4", MARKUP], "accepted")
    assert states(html) == accepted | {"1": "rejected", "3": "rejected"}

    page = show(html, "1")
    expect(page.locator("#item h3")).to_have_text("Group 1 rejected")
    expect(page.locator(".facts dd")).to_have_text(["3", "$0.0120, 3 calls, with its members"])
    expect(page.locator(".relatives a")).to_have_text(["1 (input)", "2"])
    page.locator(".relatives a").first.click()
    expect(page.locator(".facts")).to_contain_text("Member of1")


def test_a_rescued_item_is_accepted_and_a_dropped_one_is_not(flows):
    verdicts = {"a 2": 0, "a 3": 0, "b 3": 0}
    ran = flows.run(escalated, "123", verdicts)
    expected = {"1": "accepted", "2": "accepted rescued", "3": "rejected"}
    assert states(page_of(flows, ran)) == expected

    going = replace(runs.load(flows.store, ran.end.run_id), end=None)
    unfinished = dict.fromkeys("12", "unfinished")
    assert states(run.run_page(going, PageLinks())) == expected | unfinished

    ran = flows.run(lambda items: b.map(a.map(items).rejected), "123", verdicts)
    assert states(page_of(flows, ran)) == expected | {"1": "no result"}


def test_a_long_table_of_parts_keeps_those_that_went_wrong(flows, show, monkeypatch):
    monkeypatch.setattr(items, "MOST_RELATIVES", 2)
    monkeypatch.setattr(items, "MOST_LISTED", 3)
    html = page_of(flows, flows.run(whole, {"x": {"pages": 5}, "y": {"pages": 1}}, {"a x/5": None}))
    assert states(html) == {"x": "errored", "x/5": "errored", "y": "accepted"}
    page = show(html, "x")
    expect(page.locator("#items")).to_contain_text("lists 3 of 8 items, parts and groups")
    expect(page.locator(".relatives a")).to_have_text(["x/5", "x/1"])
    expect(page.locator(".facts")).to_contain_text("5 calls")


def test_a_file_is_described_and_its_bytes_stay_out(flows, show, tmp_path):
    file = pinfold.File(write_pdf(tmp_path / "a.pdf", "One"), f"{MARKUP}.pdf")
    image = write_png(tmp_path / "b.png").read_bytes() + bytes(range(256)) * 4000
    rows = {"1": {"file": file, "photo": base64.b64encode(image).decode()}}
    html = page_of(flows, flows.run(lambda items: items.with_output(lambda x: x["photo"]), rows))
    assert len(html) < 100_000
    panel = show(html).locator("#item")
    described = f"{MARKUP}.pdf, application/pdf, {file.size} bytes, sha256:{file.sha256}"
    expect(panel).to_contain_text(described)
    expect(panel.locator(".verdict")).to_contain_text(f"{len(image)} bytes, image/png>")


def test_a_diff_counts_documents_and_names_changed_files(flows, show, tmp_path):
    def ran(text, verdicts):
        file = pinfold.File(write_pdf(tmp_path / text / "a.pdf", text))
        rows = {"x": {"pages": 3, "file": file}, "y": {"pages": 1, "file": None}}
        return flows.run(lambda items: a.map(items.split(pages)), rows, verdicts).end.run_id

    before, after = ran("One", {}), ran("Two", {"a x/1": 0, "a x/3": 2})
    outcomes = show(site.comparison(flows.store, before, after, None)()).locator("#outcomes")
    expect(outcomes).to_contain_text("Files with other bytes, in 1 item: x")
    expect(outcomes).to_contain_text("Same result1of 2 in both runs")
    expect(outcomes).to_contain_text("Different result1in 2 lines of the results")
    expect(outcomes.locator("tbody b")).to_have_text(["x/1", "x/3"])


def test_a_diff_shows_why_two_lines_of_a_group_differ(flows, show):
    ids = [
        flows.run(lambda items: b.map(a.map(items).group()), "12", verdicts).end.run_id
        for verdicts in ({}, {"a 2": 0})
    ]
    rows = show(site.comparison(flows.store, *ids, None)()).locator("#outcomes tbody tr")
    expect(rows.first).to_contain_text(re.compile(r"inputs1, 2.*inputs1\s+left out2", re.DOTALL))
