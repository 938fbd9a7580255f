"""`pinfold.Client`, from the places that people call it."""

import json
import os
import pickle
import re
import shlex
import subprocess
import sys
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import pinfold
from harness import production
from harness.projects import REPOSITORY
from pinfold.client import input_rows

NOTEBOOK = """
import asyncio, logging, os, sys, threading
import pinfold, tasks

def state():
    loggers = [logging.root, logging.getLogger("pinfold")]
    logs = [(list(each.handlers), each.level, each.propagate) for each in loggers]
    own = sys.modules["tasks"], list(sys.path), list(sys.meta_path), dict(os.environ)
    return os.getcwd(), logs, logging.lastResort, own

async def cell():
    before = state()
    client = pinfold.Client(sys.argv[1])
    first = client.run("classify", [{"id": "a", "text": "Fine."}], out="first.jsonl")
    second = client.run("classify", "mine.csv")
    assert [each.id for each in client.runs()] == [second.id, first.id]
    assert client.runs(item="a")[0].item.status == "accepted"
    assert [each.id for each in second.results()] == ["b"]
    assert state() == before
    assert not {"prefect", "pandas", "flows"} & set(sys.modules)

asyncio.run(cell())
"""


def python(code, *arguments, cwd):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_page_prints_what_it_shows(project, endpoint):
    endpoint.script = lambda request: {
        "label": "negative" if "broke" in request.text else "positive"
    }
    page = (REPOSITORY / "docs/client.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert python(code, cwd=project.root).splitlines() == re.findall("^# → (.*)", code, re.M)

    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    listed, item, totals = (project.pinfold(*shlex.split(each)[1:]).stdout for each in commands)
    assert listed.count("succeeded") == 3
    assert len(re.findall("^prompt +classify [0-9a-f]{12}$", item, re.M)) == 2
    assert len(re.findall("^answered by +scripted", item, re.M)) == 2
    assert "unknown" in totals
    assert "$" not in totals


def test_a_notebook_keeps_its_modules_folder_logging_and_event_loop(project, tmp_path):
    (own := tmp_path / "notebooks").mkdir()
    (own / "tasks.py").write_text("")
    (own / "mine.csv").write_text("id,text\nb,Fine.\n")
    python(NOTEBOOK, project.root, cwd=own)
    assert json.loads((own / "first.jsonl").read_text())["id"] == "a"
    assert project.json("replay", pinfold.Client(project.root).runs()[-1].id)["identical"]


def test_a_failed_run_is_returned_and_a_refused_one_is_raised(project, endpoint):
    endpoint.script, client = production.script, pinfold.Client(project.root)
    run = client.run("classify", [{"text": "garbage"}, {"text": "easy"}])
    assert (run.status, run.counts.rejected) == ("failed", 1)
    assert "1 of 2 items were not accepted" in run.reason
    rejected, accepted = run.results()
    assert (rejected.id, rejected.output, rejected.violations[0].step) == ("1", None, "classify")
    assert accepted.output == {"label": "positive"}
    assert run.to_arrow()["output_label"].to_pylist() == [None, "positive"]

    with pytest.raises(pinfold.PinfoldError, match='rows:1: no column "text"') as refused:
        client.run("classify", [{"body": "easy"}])
    assert refused.value.exit_status == 2
    assert client.runs() == [run]


def test_a_store_alone_runs_a_channel_and_is_pickled_without_its_keys(project, bucket, monkeypatch):
    project.use(bucket).append(
        ".dvc/config", f"secret_access_key = {os.environ['AWS_SECRET_ACCESS_KEY']}\n"
    )
    project.append(".dvc/config", f"access_key_id = {os.environ['AWS_ACCESS_KEY_ID']}\n")
    project.commit()
    project.pinfold("promote", "--force", "--reason", "a test")
    monkeypatch.chdir(project.root.parent)
    client = pinfold.Client(f"{bucket.url}/pinfold?endpointurl={bucket.endpoint_url}")
    with pytest.raises(pinfold.PinfoldError, match="give a channel"):
        client.run("classify", [])
    run = client.run("classify", pa.table({"text": ["Fine."]}), channel="production")
    assert (run.status, run.channel) == ("succeeded", "production")

    pickled = pickle.dumps(pinfold.Client(project.root).get_run(run.id[:8]))
    assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in pickled
    assert [each.id for each in pickle.loads(pickled).results()] == ["1"]


def test_a_run_of_no_items_succeeds_and_says_so(project, endpoint):
    run = pinfold.Client(project.root).run("classify", pd.DataFrame({"text": []}))
    assert (run.status, list(run.results()), run.to_arrow()["id"].to_pylist()) == (
        "succeeded",
        [],
        [],
    )
    assert pinfold.Client(project.root / ".pinfold/store").runs() == [run]
    assert not endpoint.requests
    assert "succeeded: no items to process" in project.pinfold("show").stdout


def test_a_resumed_run_has_its_destination_checked_before_it_starts(project):
    client = pinfold.Client(project.root)
    run = client.run("classify", limit=1, out=project.root / "out/results.jsonl")
    (project.root / "out/results.jsonl").unlink()
    (project.root / "out/results.jsonl").mkdir()
    with pytest.raises(pinfold.PinfoldError, match="is a folder"):
        client.run(resume=run.id)
    assert client.get_run() == run


def written(given, folder):
    input_rows.write(given, path := folder / "rows.jsonl")
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_a_dataframe_keeps_its_values_and_its_gaps_become_none(tmp_path):
    columns = {
        "id": ["007", "008"],
        "Full Name": ["NaN", None],
        "count": pd.array([2**60 + 1, None], "Int64"),
        "whole": [2**60 + 1, 3],
        "share": [0.5, np.nan],
        "at": [pd.Timestamp("2026-03-01T02:00"), pd.NaT],
        "tags": [np.array([1, 2]), []],
    }
    first = {"id": "007", "Full Name": "NaN", "count": 2**60 + 1, "whole": 2**60 + 1, "share": 0.5}
    assert written(pd.DataFrame(columns).set_index("id"), tmp_path) == [
        first | {"at": "2026-03-01T02:00:00", "tags": [1, 2]},
        dict.fromkeys(columns) | {"id": "008", "whole": 3, "tags": []},
    ]


def test_arrow_batches_and_generators_give_the_same_rows(tmp_path):
    rows = [{"id": n, "day": date(2026, 3, 1), "sum": Decimal("1.50")} for n in range(2500)]
    table, expected = pa.Table.from_pylist(rows), written(iter(rows), tmp_path)
    assert expected[-1] == {"id": 2499, "day": "2026-03-01", "sum": "1.50"}
    assert written(table, tmp_path) == written(table.to_batches()[0], tmp_path) == expected


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["classify", {"text": "one"}], {}, "value of type dict; give a list of dicts"),
        (["classify", ["one"]], {}, "row 1: a row must be an object"),
        (["classify", [{}, {"x": object()}]], {}, 'row 2: "x" holds a value of type object'),
        (["classify", pd.DataFrame([[1, 2]], columns=["a", "a"])], {}, '2 columns are called "a"'),
        ([[{"text": "one"}]], {}, "give the name of a flow first"),
        (["classify"], {"limit": 0}, "limit must be a whole number"),
        (["classify"], {"env": "newest"}, "env must be"),
        (["classify"], {"channel": ""}, "--channel is empty"),
    ],
)
def test_a_mistake_is_named(project, arguments, options, message):
    with pytest.raises(pinfold.PinfoldError, match=message):
        pinfold.Client(project.root).run(*arguments, **options)


def test_a_place_that_is_neither_project_nor_store_is_refused(tmp_path):
    with pytest.raises(pinfold.PinfoldError, match="is no folder"):
        pinfold.Client(tmp_path / "absent")
    with pytest.raises(pinfold.PinfoldError, match=r"there is no dvc\.yaml"):
        pinfold.Client(tmp_path)
