"""What `pinfold report` writes, and what it leaves alone."""

import shutil

import pytest

from pinfold.errors import ServiceError, UsageError
from pinfold.report import items, output, site

TICKETS = {"1": "Hello"}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_real_run_becomes_one_file_that_links_to_no_other(project):
    run = project.json("run")["run_id"]
    path = project.root / "pinfold-report.html"
    assert project.json("report", "latest")["pages"] == [str(path)]
    assert f"pinfold replay {run}" in path.read_text()
    assert '.html"' not in path.read_text()


def test_an_empty_store_has_an_overview_that_may_be_one_file(scribe):
    scribe.report("--out", "all.html")
    assert "There is no run yet." in (scribe.folder / "all.html").read_text()


def test_an_eval_or_an_ablation_is_named_like_a_run(scribe):
    bundle = scribe.bundle()
    assert "<h1>Eval" in site.single_page(scribe.store, scribe.eval(bundle)[:8])()
    assert "<h1>Ablation" in site.single_page(scribe.store, scribe.ablation(bundle))()
    with pytest.raises(UsageError, match='no run "nothing"'):
        site.single_page(scribe.store, "nothing")


def test_an_eval_says_where_its_cases_are_groups(scribe):
    bundle = scribe.bundle()
    plain, grouped = (
        site.single_page(scribe.store, scribe.eval(bundle, groups=n)) for n in (0, 30)
    )
    assert "a case is a group" not in plain()
    assert "a case is a group with all its rows. The suite has 30 groups." in grouped()


def test_a_new_report_removes_its_own_old_pages_and_nothing_else(scribe):
    folder, bundle = scribe.folder / "out", scribe.bundle()
    old = scribe.run(TICKETS, bundle)
    output.write_site(folder, site.project_pages(scribe.store, 1))
    shutil.copy(folder / f"run-{old}.html", folder / "incident.html")
    (folder / "run-notes.html").write_text("mine")
    new = scribe.run(TICKETS, bundle)
    scribe.report("--out", folder, "--limit", 1)
    kept = {"incident.html", "run-notes.html"}
    assert set(files_in(folder)) == {"index.html", f"run-{new}.html", *kept}


@pytest.mark.parametrize("out", [".", "index.html"])
def test_a_file_that_is_no_report_is_never_replaced(scribe, out):
    (scribe.folder / "index.html").write_text("mine")
    assert "is not a report" in scribe.report("--out", out, status=2).error
    assert (scribe.folder / "index.html").read_text() == "mine"


def test_a_report_that_fails_half_way_changes_nothing(scribe):
    def outage():
        raise ServiceError("the store is down")

    folder = scribe.folder / "out"
    output.write_site(folder, site.project_pages(scribe.store, 1))
    before = files_in(folder)
    scribe.run(TICKETS, scribe.bundle())
    for target in folder, folder / "new":
        with pytest.raises(ServiceError):
            output.write_site(target, site.project_pages(scribe.store, 1) | {"last.html": outage})
    assert files_in(folder) == before


def test_a_damaged_run_costs_only_its_own_page(scribe):
    run = scribe.run(TICKETS, scribe.bundle())
    (scribe.folder / "store" / "runs" / run / "input.jsonl").unlink()
    pages = site.project_pages(scribe.store, 5)
    assert "input.jsonl is missing" in pages[f"run-{run}.html"]()
    assert f'href="run-{run}.html"' in pages["index.html"]()


def test_past_its_limit_a_page_lists_what_went_wrong_and_says_so(scribe, monkeypatch):
    monkeypatch.setattr(items, "MOST_LISTED", 2)
    tickets = {"1": "first", "2": "second", "3": "reject the third"}
    html = site.single_page(scribe.store, scribe.run(tickets, scribe.bundle()))()
    assert "lists 2 of 3 items" in html
    assert "reject the third" in html
    assert '"second"' not in html
