"""With Prefect down or answering 503, a command ends by itself, with its own status."""

import asyncio
import signal
import threading
from contextlib import closing

import httpx
import pytest
from prefect import get_client
from prefect.settings import PREFECT_API_URL, temporary_settings

from harness import production, services
from harness.production import Deployments
from harness.proxy import Proxy
from pinfold.errors import ServiceError
from pinfold.experiments.trials import run_experiment
from pinfold.prefect_api import outages, server


@pytest.fixture
def proxy(prefect_server):
    """The Prefect server, behind a proxy that this process's settings point at."""
    with (
        closing(Proxy(prefect_server.removesuffix("/api"))) as proxy,
        temporary_settings({PREFECT_API_URL: f"{proxy.url}/api"}),
    ):
        yield proxy


def refuse(proxy, part=""):
    proxy.spoil = lambda method, path: "throttling" if part in path else None


def test_a_503_is_named_with_what_the_server_said(proxy):
    refuse(proxy)
    assert "503 Service Unavailable <Error><Code>SlowDown" in server.connection_problem()


def test_a_passing_503_is_retried_and_a_lasting_one_is_not(proxy, monkeypatch):
    with outages.bounded(), get_client(sync_client=True) as client:
        faults = iter(["throttling"] * 2)
        proxy.spoil = lambda method, path: next(faults, None)
        assert client.hello().status_code == 200
        refuse(proxy)
        monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0)
        with pytest.raises(outages.Outage, match="503"):
            client.hello()
    assert proxy.requests["GET", "/api/hello"] == 4


async def _hello():
    async with get_client() as client:
        return await client.hello()


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_busy_database_gets_more_tries_than_prefect_would_give_it(proxy, monkeypatch, kind):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 600)
    faults = iter(["busy"] * 7)
    proxy.spoil = lambda method, path: next(faults, None) if path == "/api/hello" else None
    with outages.bounded(), get_client(sync_client=True) as client:
        answer = client.hello() if kind == "sync" else asyncio.run(_hello())
    assert answer.status_code == 200


def test_an_experiment_that_prefect_will_not_start_is_a_service_error(proxy):
    refuse(proxy, "/flow_runs")
    with pytest.raises(ServiceError, match="Prefect could not run the flow: it answered 503"):
        run_experiment("eval", "id", "flow", None, lambda runner: "verdict")


def test_an_experiments_outcome_outlives_the_server(proxy, capsys):
    def work(runner):
        refuse(proxy)
        return "verdict"

    assert run_experiment("eval", "id", "flow", None, work) == "verdict"
    assert "Prefect may still show this as running" in capsys.readouterr().err


def test_an_interruption_is_not_lost_in_the_failure_to_report_it():
    def report():
        try:
            raise KeyboardInterrupt
        finally:
            raise httpx.ConnectError("refused")

    with pytest.raises(KeyboardInterrupt), outages.flow_run(lambda: False):
        report()


def test_deploy_and_backfill_say_what_the_server_answered(project, proxy):
    deployments = Deployments(project)
    refuse(proxy, "/deployments")
    with pytest.raises(ServiceError, match="it answered 503"):
        deployments.deploy(nightly={})
    with pytest.raises(ServiceError, match="it answered 503"):
        deployments.backfill("nightly", "2025-03-01", "2025-03-02")


def test_a_server_named_in_pyproject_gets_the_events(project, prefect_server):
    project.write("pyproject.toml", f'[tool.prefect]\napi.url = "{prefect_server}"\n')
    project.write("artifacts/prompts/classify.md", "A prompt of this test alone.")
    project.freeze().env = {"PREFECT_API_URL": None, "PREFECT_HOME": project.root / "var"}
    released = project.json("promote", "--force", "--reason", "a test")["bundle_id"]
    wanted = {"filter": {"event": {"prefix": ["pinfold.release"]}}}
    services.eventually(lambda: released in str(production.api("events/filter", wanted)), 60)


@pytest.mark.slow
def test_commands_end_with_their_own_status_when_the_server_dies_under_them(
    project, endpoint, tmp_path
):
    production.add_suite(project)
    project.items(["held", *["easy"] * 30])
    project.items(["held", *["easy"] * 19], "data/cases.csv")
    project.freeze()
    all_running, gone = threading.Semaphore(0), threading.Event()

    def script(request):
        if request.text == "held":
            all_running.release()
            gone.wait(300)
        return {"label": "positive"}

    endpoint.script = script
    with closing(services.OwnPrefect(tmp_path / "prefect")) as prefect:
        prefect.wait()
        project.env = {"PREFECT_API_URL": prefect.url}
        started = []
        for command in "run", "run", "eval":
            started.append(project.start(command, "--json"))
            assert all_running.acquire(timeout=120), started[-1].stderr
    run, interrupted, evaluation = started
    interrupted.signal(signal.SIGTERM)
    services.eventually(lambda: "To go on later" in interrupted.stderr)
    gone.set()
    assert run.wait().json["counts"]["accepted"] == 31
    assert evaluation.wait().json["verdict"] == "pass"
    interrupted.wait(130)
    for command in ["run"], ["eval"], ["deploy"], ["serve"], ["doctor"]:
        assert "does not answer" in str(project.json(*command, status=4))
