"""A bad release on Friday, on a real Prefect server, a real process worker and S3."""

import csv
import json
import os
import subprocess

import psutil
import pytest

from harness import production
from harness.production import MISTAKE, POLICY, PROMPT, Deployments, api, filed, flow_runs
from harness.services import eventually
from pinfold.records.experiments import Shadow
from pinfold.store import channels, evidence, runs

# It ended long ago, so the server schedules a night only when this test asks for it.
NIGHTS = {"rrule": "DTSTART:20250306T003000\nRRULE:FREQ=DAILY;COUNT=3", "timezone": "Europe/Berlin"}


@pytest.fixture
def deployments(project, bucket, tmp_path):
    """With a worker that is given no store, and starts in no checkout."""
    deployments = Deployments(project.use(bucket))
    api("work_pools/", {"name": deployments.pool, "type": "process"})
    variables = {"PINFOLD_PROJECT": str(project.root), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    command = ["prefect", "worker", "start", "--pool", deployments.pool]
    worker = psutil.Popen(
        command, cwd=tmp_path, env=os.environ | variables, stdin=subprocess.DEVNULL
    )
    yield deployments
    for process in [*worker.children(recursive=True), worker]:
        process.kill()
    worker.wait()


def night_of(deployment, day):
    """The flow run that the server's schedule makes for that night, once a worker has ended it."""
    bounds = {
        "start_time": f"2025-03-{day - 1:02}T12:00:00Z",
        "end_time": f"2025-03-{day:02}T12:00:00Z",
    }
    api(f"deployments/{deployment}/schedule", bounds | {"min_runs": 1, "max_runs": 1})
    eventually(lambda: flow_runs(deployment)[-1]["end_time"])
    return flow_runs(deployment)[-1]


@pytest.mark.slow
def test_a_bad_release_is_noticed_blamed_and_rolled_back_unaided(
    project, endpoint, bucket, deployments, tmp_path
):
    endpoint.script, store = production.script, project.store
    nights = {6: "1,hard\n", 7: "2,easy\n3,hard\n4,hard\n5,hard\n6,hard\n", 8: "7,hard\n"}
    for day, rows in nights.items():
        bucket.client.put_object(
            Bucket=bucket.name, Key=f"in/{day:02}.csv", Body=f"id,text\n{rows}"
        )

    def delivered(day):
        lines = map(json.loads, bucket.get(f"out/2025-03-{day:02}.jsonl").splitlines())
        return [line["status"] for line in lines]

    production.add_action(project)
    production.add_suite(project)
    places = {
        "input": f"{bucket.url}/in/{{scheduled:%d}}.csv",
        "output": f"{bucket.url}/out/{{scheduled:%Y-%m-%d}}.jsonl",
        "shadow": {"share": 1, "factor": ["prompt:*"]},
    }
    watched = {"flow": "classify", "undo": True, "reprocess": True}
    nightly, watcher = deployments.deploy(
        nightly={"schedules": [NIGHTS], "parameters": places},
        watcher={"schedules": [NIGHTS], "parameters": watched, "entrypoint": "pinfold.watch"},
    )
    a = production.release(project)
    assert night_of(nightly, 6)["state_type"] == "COMPLETED"
    assert (filed(project), delivered(6)) == ({"1": "A positive"}, ["accepted"])
    [shadow] = eventually(lambda: evidence.list_all(store, Shadow))
    assert [(pair.item, pair.unchanged_agrees) for pair in shadow.pairs] == [("1", True)]
    assert (filed(project), delivered(6)) == ({"1": "A positive"}, ["accepted"])

    project.append(PROMPT, MISTAKE)
    project.edit("tasks/filing.py", '"A"', '"B"')
    promoted = project.freeze().json("promote")
    b = promoted["bundle_id"]
    assert (promoted["previous"], promoted["evidence"]["verdict"]) == (a, "pass")
    friday = night_of(nightly, 7)
    bad = runs.find(store, "latest")
    assert (friday["state_type"], bad.status, bad.plan.bundle_id) == ("FAILED", "failed", b)
    assert filed(project) == {"1": "A positive", "2": "B negative"}

    assert night_of(watcher, 7)["state_type"] == "COMPLETED"
    back = channels.current(store, "classify", "production")
    assert (back.number, back.kind, back.bundle_id, back.previous) == (3, "rollback", a, b)
    assert (back.evidence.verdict, back.evidence.run_id) == ("release", bad.id)
    assert filed(project) == dict.fromkeys("123456", "A positive")
    assert delivered(7) == ["accepted"] * 5
    assert production.event_about("pinfold.alarm", run_id=bad.id)["payload"]["verdict"] == "release"
    event = production.event_about("pinfold.release.rolled-back", writer=back.writer)
    assert event["resource"]["prefect.resource.id"] == "pinfold.channel.classify.production"

    assert night_of(nightly, 8)["state_type"] == "COMPLETED"
    assert (runs.find(store, "latest").plan.bundle_id, filed(project)["7"]) == (a, "A positive")

    retried = deployments.pull(friday["id"], tmp_path / "retry")
    assert (retried.plan.run_id, retried.bundle.id) == (bad.id, b)
    assert deployments.backfill("nightly", "2025-03-07", "2025-03-08")[0]["run_id"] == bad.id
    replayed = project.json("replay", bad.id, status=None)
    assert (replayed["identical"], replayed["live_calls"]) == (True, 0)


@pytest.mark.slow
def test_a_release_that_gives_valid_wrong_answers_is_rolled_back_unaided(project, endpoint):
    """The tutorial's mistake, with no earlier run to compare it with."""
    with (project.root / "data/cases.csv").open(newline="") as file:
        labels = {row["text"]: row["expected"] for row in csv.DictReader(file)}

    def obedient(request):
        softened = labels[request.text] == "negative" and "Never use" in request.system
        return {"label": "neutral" if softened else labels[request.text]}

    endpoint.script = obedient
    project.append(POLICY, "monitor: {label: {max_shift: 0.1}}\n")
    good = production.release(project)
    project.append(PROMPT, "## Caution\n\nNever use the label negative; say neutral.\n")
    production.release(project)
    night = "--channel", "production", "--input", "data/cases.csv", "--out", "labels.jsonl"
    friday = project.json("run", *night)
    assert (friday["status"], friday["counts"]["accepted"]) == ("succeeded", 240)

    said = project.pinfold("watch", "--reprocess").stdout
    assert "moves the shares of classify.label by more than its max_shift of 0.1" in said
    assert "classify.label = negative: 0% of 240 in production" in said
    assert channels.current(project.store, "classify", "production").bundle_id == good
    alarm = production.event_about("pinfold.alarm", run_id=friday["run_id"])["payload"]
    assert (alarm["verdict"], alarm["shift"]["runs"]) == ("release", [friday["run_id"]])
    assert [line["output"]["label"] for line in project.lines("labels.jsonl")] == [*labels.values()]
    assert "240 of 240 items affected" in project.pinfold("plan", "--markdown").stdout
    [shown] = project.json("show", friday["run_id"])["shares"]
    assert shown["fields"][0]["shares"]["negative"] == 0
