"""Agent tasks on a Dask cluster whose workers share only S3 and Prefect, and on a process pool."""

import json
import signal
import socket
import threading
import time
from collections import Counter
from contextlib import closing

import pytest

from harness import busy
from harness.cluster import Cluster
from harness.endpoint import Say
from harness.services import eventually, free_port
from pinfold.environments import mismatches, snapshot
from pinfold.errors import UsageError
from pinfold.processes import children
from pinfold.records.runs import Distribution
from pinfold.store import runs

POLICY = "artifacts/policies/classify.yaml"
ACTION = """
import os
import secrets
from pathlib import Path

import pinfold


def made(customer):
    return list(Path({world!r}).glob(f"{{customer}}.*"))


@pinfold.action(key=lambda customer: customer, irreversible=True, check=lambda c: bool(made(c)))
def refund(customer: str) -> None:
    Path({world!r}, f"{{customer}}.{{secrets.token_hex()}}.{{os.getpid()}}").touch()
"""


FRAGILE = """
import os
from pathlib import Path


def once() -> None:
    if not Path({flag!r}).exists():
        Path({flag!r}).touch()
        os._exit(137)
"""


@pytest.fixture
def cluster(tmp_path, prefect_server):
    with closing(Cluster(tmp_path / "cluster")) as started:
        yield started


def settings(project, **run):
    section = {"params": {}, "run": {"input": "data/items.csv"} | run}
    project.write("params.yaml", json.dumps({"classify": section}))


def refunding(project, world):
    """The model asks for a refund to the customer that the item names, and then answers."""
    world.mkdir()
    project.write("tasks/refunds.py", ACTION.format(world=str(world)))
    project.append("artifacts/agents/classify.yaml", "tools: [tasks.refunds:refund]\n")
    project.append(POLICY, "actions: {refund: {max_per_run: 1000}}\n")

    def script(request):
        asking = Say(calls=[("refund", {"customer": request.text})])
        return {"label": "positive"} if request.turn else asking

    return script


def holding(script, most):
    """Answers so many requests, and holds up the rest until the event is set."""
    allowed, released = threading.Semaphore(most), threading.Event()

    def held(request):
        if not allowed.acquire(blocking=False):
            released.wait()
        return script(request)

    return held, released


@pytest.mark.slow
def test_a_run_on_dask_keeps_its_limits_and_keys_and_outlives_a_worker(
    project, endpoint, bucket, cluster, tmp_path
):
    script = refunding(project.use(bucket), world := tmp_path / "world")
    on_dask = {"task_runner": "dask", "scheduler": cluster.address, "concurrency": 6, "workers": 5}
    settings(project, **on_dask)
    project.items(f"customer-{number % 50}" for number in range(120))
    project.freeze()
    cluster.wait()

    endpoint.script, released = holding(script, 100)
    running = project.start("run", "--out", "live.jsonl", "--json")
    eventually(lambda: len(endpoint.requests) == 106)
    time.sleep(2.5)  # For the workers to upload what they have.
    assert len(endpoint.requests) == 106, "two workers keep to one concurrency"
    cluster.kill_worker()
    released.set()
    run = running.wait().json
    assert run["counts"] == {"accepted": 120, "rejected": 0, "errored": 0}
    assert len(endpoint.requests) == 240 + 3, "only the requests in flight are paid for again"
    refunds = [path.name.split(".") for path in world.iterdir()]
    assert Counter(name for name, _, _ in refunds) == {f"customer-{n}": 1 for n in range(50)}
    assert not [key for key in bucket.keys() if "/work/" in key]  # noqa: SIM118

    # The surviving worker goes on to another version of the code, with another limit.
    cluster.add_worker()
    project.edit("tasks/schemas.py", '"neutral"]', '"neutral", "odd"]')
    project.append(POLICY, "budget: {tokens: 5500}\n")
    settings(project, **on_dask, rate_limit=1800)
    project.freeze()
    cluster.wait()
    times = []
    endpoint.script = lambda _: times.append(time.monotonic()) or {"label": "odd"}
    stopped = project.json("run", status=1)
    assert "budget of 5,500 tokens is spent" in stopped["reason"]
    assert 50 <= stopped["counts"]["accepted"] == len(times) <= 50 + 6
    assert times[-1] - times[0] >= (len(times) - 2) / 30 - 0.2

    cluster.close()
    for each, status in (run, 0), (stopped, 0):
        replayed = project.json("replay", each["run_id"], "--out", "again.jsonl", status=status)
        assert (replayed["identical"], replayed["live_calls"]) == (True, 0)
        if each is run:
            assert project.read("again.jsonl") == project.read("live.jsonl")
    assert project.json("verify")["ok"]


@pytest.mark.slow
def test_a_run_on_the_process_pool_stops_its_workers_resumes_and_replays(project, endpoint):
    settings(project, task_runner="processes", workers=2, concurrency=4)
    project.items(["parallel repeat", "wrong", "raise", "fumble"] * 5)
    busy.make(project, endpoint)
    endpoint.script, released = holding(busy.script, 15)
    running = project.start("run")
    eventually(lambda: len(endpoint.requests) == 19)
    running.signal(signal.SIGINT)
    running.wait(130)
    released.set()
    assert runs.find(project.store, "latest").status == "interrupted"
    assert len(endpoint.requests) == 19

    project.pinfold("run", "--resume", "latest", "--task-runner", "threads", "--out", "live.jsonl")
    assert len(endpoint.requests) == 5 * (3 + 2 + 1 + 2) + 4
    assert project.json("replay", "latest", "--out", "again.jsonl")["identical"]
    assert project.read("again.jsonl") == project.read("live.jsonl")


@pytest.mark.slow
def test_every_item_behind_a_straggler_runs_on_the_workers(project, endpoint):
    settings(project, task_runner="processes", workers=2, concurrency=5)
    project.items(["straggler", *(f"item {number}" for number in range(399))])
    all_asked, overtaken = threading.Event(), []

    def script(request):
        if len(endpoint.requests) == 400:
            all_asked.set()
        if "straggler" in request.text:
            overtaken.append(all_asked.wait(90))
        return {"label": "positive"}

    endpoint.script = script
    assert project.freeze().json("run")["counts"]["accepted"] == 400
    assert overtaken == [True]


@pytest.mark.slow
def test_dask_on_this_machine_outlives_a_child(project, tmp_path):
    settings(project, task_runner="dask", workers=1)
    project.write("tasks/fragile.py", FRAGILE.format(flag=str(tmp_path / "died")))
    project.append("artifacts/agents/classify.yaml", "lookups: {x: {tool: 'tasks.fragile:once'}}\n")
    project.append(POLICY, "tools: [once]\n")
    project.items(["one", "two", "three"])
    assert project.freeze().json("run")["counts"]["accepted"] == 3
    assert (tmp_path / "died").exists()


@pytest.mark.slow
def test_a_scheduler_that_is_down_is_an_outage_and_another_can_be_named(project, cluster):
    settings(project, task_runner="dask", scheduler=f"tcp://127.0.0.1:{free_port()}")
    project.append("artifacts/models/default.yaml", "api_key_env: ONLY_HERE\n")
    failed = project.freeze().json("run", status=4)
    assert "cannot use Dask at tcp://127.0.0.1" in failed["reason"]

    resume = ["run", "--resume", "latest", "--scheduler", cluster.wait().address]
    project.env["ONLY_HERE"] = "the-flows-own-key"
    reason = project.json(*resume, status=2)["reason"]
    assert f"on the worker at {socket.gethostname()}" in reason
    assert "ONLY_HERE is not set" in reason


@pytest.mark.parametrize(("key", "value"), [("workers", 2), ("scheduler", "tcp://127.0.0.1:1")])
def test_a_setting_for_workers_that_are_not_used_is_warned_of(project, key, value):
    settings(project, **{key: value})
    assert f"classify.run.{key} does nothing" in project.pinfold("run").stderr


def test_a_worker_must_have_the_locked_packages_of_the_flows_process(tmp_path):
    flows = snapshot.current()
    theirs = flows.distributions | {"boto3": Distribution(version="0.1")}
    other = flows.model_copy(update={"distributions": theirs})
    mismatches.check_worker_matches(other, tmp_path)
    (tmp_path / "requirements.lock").write_text("boto3==0.1\n")
    mismatches.check_worker_matches(flows, tmp_path)
    with pytest.raises(UsageError, match=r"boto3 was 0\.1 and is 1\..*builds no environment"):
        mismatches.check_worker_matches(other, tmp_path)


def test_a_bundles_process_gets_a_workers_rights_and_none_of_the_releasers(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "the releaser's")
    monkeypatch.setenv("PINFOLD_WORKER_AWS_ACCESS_KEY_ID", "the worker's")
    given = children.worker_environment()
    assert given["AWS_ACCESS_KEY_ID"] == "the worker's"
    assert not {"AWS_SESSION_TOKEN", "AWS_SECRET_ACCESS_KEY"} & given.keys()


def test_a_flow_takes_its_task_runner_from_params(project):
    project.edit(
        "flows/classify.py",
        "@pinfold.flow",
        "from prefect.task_runners import ProcessPoolTaskRunner\n"
        "@pinfold.flow(task_runner=ProcessPoolTaskRunner())",
    )
    assert "set classify.run.task_runner" in project.pinfold("build", "bundle", status=2).error
