"""`pinfold cases`, on runs that stay in this process."""

import json
import os

import pytest

from harness.erasure import erase
from pinfold import tables
from pinfold.bundles import dvc_pipeline
from pinfold.bundles.project import Project
from pinfold.errors import UsageError
from pinfold.experiments.new_cases import add_cases
from pinfold.store import runs


@pytest.fixture
def table(ledgers, tmp_path):
    return tmp_path / "suite" / "cases.csv"


def add(ledgers, run, table, content=None, suite=(), **choice):
    if content is not None:
        table.parent.mkdir(exist_ok=True)
        table.write_text(content)
    spec = {"cases": str(table), "threshold": 0.5, "target": 0.9} | dict(suite)
    ledgers.project.write(f"evals/{run.plan.flow}.yaml", json.dumps(spec))
    return add_cases(Project(ledgers.project.root), run, **choice)


def column(table, name):
    return [row.fields[name] for row in tables.read(table)]


def test_rejected_items_are_added_once_under_free_ids_with_nothing_expected(ledgers, table, caplog):
    texts = {"a": "5|6", "b": "7|-8", "c": "-9", "twin": "-9", "d": "down", "e": "=-1", "f": "-3"}
    rows = {key: {"text": text, "expected": 1, "email": "x"} for key, text in texts.items()}
    run = ledgers.run("pages", ledgers.table(rows))
    short = run.id[:8]

    first = add(ledgers, run, table, "id,text,legal,expected\nb,1,no,1\nz,-3,no,3\n", rejected=True)

    assert (first.added, first.present, first.to_fill) == (3, 2, ["expected"])
    assert table.read_text().splitlines() == [
        "id,text,legal,expected,expected_todo",
        "b,1,no,1,",
        "z,-3,no,3,",
        f'b-{short},"7|-8",,,item b of run {short}',
        f"c,-9,,,item c of run {short}",
        f"e,'=-1,,,item e of run {short}",
    ]
    assert "an apostrophe keeps a spreadsheet from running 1 new cell" in caplog.text
    assert "has no column for email" in caplog.text
    assert [row.id for row in ledgers.judge("pages", table).cases] == ["b", "z"]

    edited = (
        table.read_text()
        .replace("7|-8", "anonymous")
        .replace(f",,,item e of run {short}", ",yes,1,")
    )
    again = add(ledgers, run, table, edited, rejected=True)
    assert (again.added, again.present, table.read_text()) == (0, 5, edited)
    assert add(ledgers, run, table, items=["a/2", "a"]).ids == {"a": "a"}
    assert add(ledgers, run, table).ids == {"d": "d"}


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("cases.jsonl", '{"id": 7, "text": "1"}\n', ["8", "9"]),
        ("cases.csv", "text\n1\n", ["2", "3"]),
        ("cases.csv", None, ["7", "x"]),
    ],
)
def test_ids_are_of_the_table_s_own_kind(ledgers, table, name, content, ids):
    run = ledgers.run("pages", ledgers.table({"7": "5", "=x": "6"}))
    result = add(ledgers, run, table := table.with_name(name), content)
    assert list(result.ids.values()) == ids == [row.id for row in tables.read(table)][-2:]
    assert ("expected_todo" in table.read_text()) == (content is None)


def test_a_group_is_added_whole_and_never_into_a_case_that_the_table_has(ledgers, table):
    owners = {"1": "ada", "2": "ada", "3": "bob", "4": "cy"}
    rows = {key: {"text": "5", "customer": owner} for key, owner in owners.items()}
    run = ledgers.run("accounts", ledgers.table(rows))

    old = "id,text,customer,expected\nx,9,bob,9\n"
    result = add(ledgers, run, table, old, items=["2", "bob"])

    assert (result.added, list(result.skipped)) == (1, ["bob"])
    assert column(table, "customer") == ["bob", "ada", "ada"]
    assert add(ledgers, run, table, items=["ada"]).present == 1
    with pytest.raises(UsageError, match='"customer", by which it groups'):
        add(ledgers, run, table, "id,text,expected\nx,9,9\n")


def test_files_are_copied_from_the_store_beside_the_table(ledgers, table):
    folder = ledgers.pdfs({"one.pdf": "1|2", "empty.pdf": b""})
    run, content = ledgers.run("invoices", folder), (folder / "one.pdf").read_bytes()
    (folder / "one.pdf").unlink()
    with pytest.raises(UsageError, match='add that column to "files"'):
        add(ledgers, run, table)

    result = add(ledgers, run, table, suite={"files": ["file"]})

    [path] = column(table, "file")
    assert (path.endswith("/one.pdf"), (table.parent / path).read_bytes()) == (True, content)
    assert result.skipped == {"empty.pdf": "the run has no copy of empty.pdf (is empty)"}
    unmarked = f"id,file,expected\nother,{path},3\n"
    assert add(ledgers, run, table, unmarked, suite={"files": ["file"]}).added == 0


def test_nothing_of_an_erased_item_or_its_group_is_added(ledgers, table):
    owners = {"gone": "ada", "2": "ada", "3": "bob"}
    rows = {key: {"text": "5", "customer": owner} for key, owner in owners.items()}
    run = ledgers.run("accounts", ledgers.table(rows))
    erase(ledgers.store, "id=gone")
    run = runs.load(ledgers.store, run.id)

    with pytest.raises(UsageError, match='has no item "gone"'):
        add(ledgers, run, table, items=["gone"])
    assert add(ledgers, run, table).ids == {"3": "3"}


def test_a_suite_that_is_no_local_table_is_refused(ledgers, table):
    run = ledgers.run("pages", ledgers.table({"1": "5"}))
    for place, message in [
        (table.parents[1], "no table on this machine"),
        ("build/results.jsonl", "is an output of the stage run"),
    ]:
        with pytest.raises(UsageError, match=message):
            add(ledgers, run, place)


@pytest.mark.slow
def test_a_table_in_dvc_is_brought_up_to_date_and_its_cached_copy_is_untouched(ledgers, tmp_path):
    run = ledgers.run("pages", ledgers.table({"1": "5"}))
    project, old = ledgers.project.copy(tmp_path / "copy"), "id,text,expected\nx,9,9\n"
    project.write(".dvc/config", "[cache]\ntype = symlink\n")
    project.write("data/kept.csv", old)
    project.write("evals/pages.yaml", "{cases: data/kept.csv, threshold: 0.5, target: 0.9}")
    dvc_pipeline.run_dvc(project.root, "add", "data/kept.csv")
    cached = (table := project.root / "data/kept.csv").resolve()
    table.unlink()

    result = add_cases(Project(project.root), run)

    assert (result.dvc_add, column(table, "id")) == (["data/kept.csv"], ["x", "1"])
    assert cached != table
    assert cached.read_text() == old
    assert os.access(table, os.W_OK)
    assert add_cases(Project(project.root), run).present == 1
