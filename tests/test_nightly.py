"""The table-to-table job end to end: the manual's page, and three nights on a real worker."""

import csv
import os
import re
import subprocess

import psutil
import pytest

from harness.databases import PASSWORD
from harness.manual import follow
from harness.production import Deployments, api, flow_runs, new_flow_run, release
from harness.projects import REPOSITORY
from harness.services import eventually
from pinfold import hashes
from pinfold.store import runs

CASES = REPOSITORY / "src/pinfold/templates/minimal/data/cases.csv"


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_server")
def test_the_page_leads_from_a_table_to_a_scheduled_incremental_job(endpoint, tmp_path):
    with CASES.open(newline="") as file:
        labels = {row["text"]: row["expected"] for row in csv.DictReader(file)}
    endpoint.script = lambda request: {"label": labels.get(request.text, "positive")}

    _, printed = follow("docs/nightly.md", tmp_path, endpoint)

    one, two, three = rows = [line.split(" | ") for line in printed["python"].splitlines()]
    assert [row[:4] for row in rows] == [
        [item, customer, "accepted", "positive"]
        for item, customer in (("R-1", "C-17"), ("R-2", "C-23"), ("R-3", "C-17"))
    ]
    assert one[4] == two[4] != three[4]
    assert float(three[6]) > 0
    assert "1 accepted" in printed["run"]
    deployed = api("deployments/name/classify/labels", method="GET")
    assert deployed["parameters"]["output"] == "db:WAREHOUSE/labels_{channel}"
    assert deployed["parameters"]["settings"]["incremental"]


@pytest.fixture
def deployments(project, minio_bucket, database, tmp_path):
    deployments = Deployments(project.use(minio_bucket))
    api("work_pools/", {"name": deployments.pool, "type": "process"})
    command = ["prefect", "worker", "start", "--pool", deployments.pool]
    variables = os.environ | {"PREFECT_WORKER_QUERY_SECONDS": "1"}
    worker = psutil.Popen(command, cwd=tmp_path, env=variables, stdin=subprocess.DEVNULL)
    yield deployments
    for process in [*worker.children(recursive=True), worker]:
        process.kill()
    worker.wait()


@pytest.mark.slow
@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_three_nights_pay_only_for_what_changed(deployments, database, endpoint, minio_bucket):
    project = deployments.project
    project.point_at(endpoint, price={"input": 1, "output": 4})
    endpoint.script = lambda request: {
        "label": "negative" if "edit" in request.text else "positive"
    }
    bundle = release(project)
    places = {"input": "db:DW/tickets", "output": "db:DW/labels"}
    settings = {"incremental": True, "concurrency": 32}
    [nightly] = deployments.deploy(nightly={"parameters": places | {"settings": settings}})
    edits = {f"T-{n}": f"edited {n}" for n in range(10)}
    nights = [
        {f"T-{n}": f"ticket {n}" for n in range(1000)},
        {f"T-{n}": f"ticket {n}" for n in range(1000, 1050)} | edits,
        edits,
    ]

    calls = []
    for texts in nights:
        database.put_tickets(texts)
        endpoint.requests.clear()
        new_flow_run(nightly)
        eventually(lambda: flow_runs(nightly)[-1]["end_time"])
        assert flow_runs(nightly)[-1]["state_type"] == "COMPLETED"
        calls.append(len(endpoint.requests))

    assert calls == [1000, 60, 0]
    rows = database.sql("SELECT id, output_label, bundle_id, model, cost FROM labels")
    assert len(rows) == 1050
    assert {row[0] for row in rows if row[1] == "negative"} == edits.keys()
    assert {row[2:4] for row in rows} == {(bundle, "scripted-2026-01-01")}
    third, second, first = project.json("runs")["runs"]
    assert [run["input"].get("skipped", 0) for run in (first, second, third)] == [0, 990, 1050]
    [(cost,)] = database.sql(f"SELECT sum(cost) FROM labels WHERE run_id = '{second['run_id']}'")
    assert cost == pytest.approx(second["usage"]["cost"]) != 0
    assert not any(
        PASSWORD.encode() in stored for stored in map(minio_bucket.get, minio_bucket.keys())
    )

    database.sql("DROP TABLE tickets, labels")
    for run in first, second, third:
        assert project.json("replay", run["run_id"])["identical"]
    for run in second, third:
        project.pinfold("checkout", run["run_id"], "--branch", branch := f"night-{run['run_id']}")
        clone = project.clone(project.root.with_name(branch), "--branch", branch)
        clone.dvc("repro")
        stored = runs.load(project.store, run["run_id"]).end.results.sha256
        assert hashes.hash_file(clone.root / "build/results.jsonl").sha256 == stored
    assert (len(endpoint.requests), database.tables) == (0, [])
    project.pinfold("verify")


@pytest.mark.slow
@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_dvc_repro_follows_a_table_and_one_flow_feeds_another(project, database, endpoint):
    project.edit("params.yaml", "data/items.csv", "db:DW/tickets\n    incremental: true")
    project.pinfold("init", ".", "--flow", "mood")
    project.write(
        "params.yaml", re.sub(r"data/\S+", "results:classify", project.read("params.yaml"))
    )

    for texts, calls in ({"a": "one"}, 1), ({"a": "one"}, 0), ({"b": "two"}, 2):
        database.put_tickets(texts)
        endpoint.requests.clear()
        project.dvc("repro", "run")
        assert len(endpoint.requests) == calls
    assert [line["id"] for line in project.lines("build/results.jsonl")] == ["a", "b"]

    upstream, fed = project.json("show", "latest"), project.json("run", "mood")
    assert (fed["input"]["from_run"], fed["counts"]["accepted"]) == (upstream["run_id"], 2)
