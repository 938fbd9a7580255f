"""A deployment's run waits for a batch and then for people, on real workers that come and go."""

import pytest

from harness import production, services
from harness.batch_endpoint import BatchEndpoint
from harness.production import Deployments, api, flow_runs, new_flow_run
from pinfold.prefect_api.waiting import wake
from pinfold.store import runs

FLOW = """
import os
from pathlib import Path

import pinfold


def note(line):
    with Path(os.environ["PINFOLD_PROJECT"], "notes.txt").open("a") as file:
        print(line, file=file)


def hook(flow, flow_run, state):
    note(state.name)


@pinfold.action(key=lambda item: item.id, irreversible=True)
def pay(item: pinfold.Item) -> None:
    note(item.id)


@pinfold.flow(on_completion=[hook], on_failure=[hook])
def classify(items: pinfold.Items) -> pinfold.Results:
    return pay.map(pinfold.agent("classify").map(items))
"""
POLICY = """actions: {pay: {max_per_run: 9, approve: 'output.label == "negative"'}}\n"""


@pytest.fixture
def provider():
    with BatchEndpoint() as provider:
        provider.script = lambda request: {"label": request.text.strip()}
        provider.hold = True
        yield provider


@pytest.mark.slow
def test_each_approved_action_is_taken_once_and_no_denied_one(project, provider):
    texts = {"small": "positive"} | dict.fromkeys(["approved", "denied", "disputed"], "negative")
    project.write("data/items.csv", "id,text\n" + "\n".join(map(",".join, texts.items())))
    project.write("flows/classify.py", FLOW)
    project.append(production.POLICY, POLICY)
    project.edit("params.yaml", "data/items.csv", "data/items.csv\n    batch: true")
    project.point_at(provider)
    production.release(project)
    project.env = {"PINFOLD_PROJECT": project.root, "PREFECT_WORKER_PREFETCH_SECONDS": 20}
    deployments = Deployments(project)
    nightly = {"parameters": {"output": "var/out.jsonl"}, "concurrency_limit": 1}
    [deployment] = deployments.deploy(nightly=nightly)
    flow_run = new_flow_run(deployment)

    def worker(*options):
        arguments = "worker", "start", "--pool", deployments.pool, *options
        return project.start(*arguments, program="prefect")

    def state():
        return flow_runs(deployment)[0]["state_name"]

    def statuses():
        return {line["id"]: line["status"] for line in project.lines("var/out.jsonl")}

    first = worker()
    try:
        services.eventually(lambda: state() in ("Waiting", "Completed", "Failed", "Crashed"))
    finally:
        services.kill(first.pid)
    run = runs.find(project.store, "latest")
    assert (state(), list(run.end.waiting.needs)) == ("Waiting", ["batch"])

    provider.finish()
    wake(run)
    worker("--run-once").wait()
    assert (state(), project.read("notes.txt")) == ("Waiting", "small\n")
    assert statuses() == dict.fromkeys(texts, "waiting") | {"small": "accepted"}
    production.event_about("pinfold.approval.requested", run_id=run.id, pending=3)

    project.pinfold("approve", run.id, "--item", "approved")
    project.pinfold("approve", run.id, "--item", "denied", "--deny")
    both = [project.start("approve", run.id, "--item", "disputed", *x) for x in ([], ["--deny"])]
    approval, denial = (each.wait(None).status == 0 for each in both)
    assert approval != denial
    wake(run)
    worker("--run-once").wait()

    paid = ["small", "approved", *["disputed"] * approval]
    assert statuses() == dict.fromkeys(texts, "rejected") | dict.fromkeys(paid, "accepted")
    assert sorted(project.read("notes.txt").split()) == sorted([*paid, "Completed"])
    assert (len(provider.requests), provider.leftovers) == (len(texts), [])
    history = api(f"flow_run_states/?flow_run_id={flow_run}", method="GET")
    ends = [each["name"] for each in history if each["type"] not in ("PENDING", "RUNNING")]
    assert (set(ends[1:-1]), ends[-1]) == ({"Waiting"}, "Completed")
    assert runs.find(project.store, "latest").start.attempt == 3
