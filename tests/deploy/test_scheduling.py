import importlib.util
import signal
import socket
from datetime import UTC, datetime

import pytest

from harness import production
from harness.production import Deployments, api, flow_runs, new_flow_run
from harness.projects import REPOSITORY
from harness.services import eventually
from pinfold.bundles.project import Project
from pinfold.deploy.deployments import _validate, read_deployments
from pinfold.engine import attempts, inputs
from pinfold.errors import PinfoldError, UsageError
from pinfold.store import runs

BERLIN = {"timezone": "Europe/Berlin", "active": False}
SOURCE = """
def rows(scheduled):
    if scheduled.day == 1:
        yield {"id": "only", "text": scheduled.isoformat()}
"""


@pytest.fixture
def deployments(project):
    return Deployments(project)


def test_each_kind_of_schedule_keeps_its_local_time_as_the_clocks_change(project, deployments):
    schedules = {
        "cron": {"cron": "0 6 * * *"},
        "interval": {"interval": 86400, "anchor_date": "2025-01-01T06:00"},
        "rrule": {"rrule": "DTSTART:20250101T060000\nRRULE:FREQ=DAILY"},
    }
    deployments.write(**{name: {"schedules": [each | BERLIN]} for name, each in schedules.items()})
    deployed = project.json("deploy")["deployments"]
    assert deployed[0]["schedules"] == ["0 6 * * * (Europe/Berlin), off"]
    parameters = api(f"deployments/{deployed[0]['id']}", method="GET")["parameters"]
    assert parameters == {"input": "data/items.csv", "output": None, "settings": {}}
    for name in schedules:
        filled = deployments.backfill(name, "2025-03-29", "2025-03-31T06:00")
        times = [each["scheduled_for"] for each in filled]
        assert times == ["2025-03-29T05:00:00+00:00", "2025-03-30T04:00:00+00:00"], name


@pytest.mark.slow
def test_a_backfill_runs_each_time_once_and_a_source_is_given_that_time(
    project, deployments, tmp_path
):
    project.write("tasks/source.py", SOURCE)
    production.release(project)
    parameters = {"input": "tasks.source:rows", "output": "var/{scheduled:%d}.jsonl"}
    daily = {"schedules": [{"interval": 86400} | BERLIN], "parameters": parameters}
    [deployment] = deployments.deploy(daily=daily)
    queued = deployments.backfill("daily", "2025-03-01", "2025-03-03")
    assert [each["status"] for each in queued] == ["queued"] * 2

    job = deployments.pull(flow_runs(deployment)[0]["id"], tmp_path / "worker")
    assert job.plan.run_id == queued[0]["run_id"]
    assert '"text":"2025-03-01T00:00:00+01:00"' in job.input.read_text().replace(" ", "")
    assert job.settings.output == str(project.root / "var/01.jsonl")
    attempts.begin(job)
    with pytest.raises(UsageError, match="already running"):
        deployments.pull(flow_runs(deployment)[0]["id"], tmp_path / "worker")

    deployments.deploy(daily=daily)
    arguments = (deployments.name("daily"), "--from", "2025-03-01", "--until", "2025-03-04")
    again = project.json("backfill", *arguments)["runs"]
    assert [each["status"] for each in again] == ["running", "queued", "queued"]
    assert len(flow_runs(deployment)) == 3
    died = {"state": {"type": "CRASHED"}, "force": True}
    production.api(f"flow_runs/{flow_runs(deployment)[-1]['id']}/set_state", died)
    for _ in range(2):
        deployments.backfill("daily", "2025-03-01", "2025-03-04")
    assert len(flow_runs(deployment)) == 4, "one that died before its run began is queued again"
    with pytest.raises(UsageError, match="--until must be later"):
        deployments.backfill("daily", "2025-03-04", "2025-03-01")

    options = ("--input", parameters["input"], "--at", "2025-03-02", "--out", "var/none.jsonl")
    empty = project.json("run", "--channel", "production", *options)
    assert (empty["status"], project.read("var/none.jsonl")) == ("succeeded", "")


def test_a_lock_that_cannot_be_built_stops_the_run_and_is_on_record(project, deployments, tmp_path):
    project.write("requirements.lock", "--no-index\nabsent==1.0\n")
    production.release(project)
    [deployment] = deployments.deploy(nightly={})
    with pytest.raises(PinfoldError, match=r"absent is not installed.*uv could not build"):
        deployments.pull(new_flow_run(deployment), tmp_path / "worker")
    failed = runs.find(project.store, "latest")
    assert (failed.status, failed.plan.input.read) == ("failed", False)
    assert list((tmp_path / "worker").iterdir()) == []

    with pytest.raises(UsageError, match="names no format that can be written"):
        deployments.pull(new_flow_run(deployment, output="out.doc"), tmp_path / "worker")
    with pytest.raises(UsageError, match="channel staging of classify has no release yet"):
        deployments.pull(new_flow_run(deployment, channel="staging"), tmp_path / "worker")


def test_serve_deploys_and_works_until_it_is_told_to_stop(project, deployments):
    deployments.write(nightly={})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, no_server = taken.getsockname()[1], {"PREFECT_API_URL": None}
        refused = project.pinfold("serve", "--port", port, env=no_server, status=2)
    assert refused.error.startswith(f"port {port} is taken")

    [paused] = deployments.deploy(nightly={})
    api(f"deployments/{paused}/pause_deployment")
    serving = project.start("serve")
    eventually(lambda: "Serving." in serving.stderr)
    eventually(lambda: api(f"work_pools/{deployments.pool}/workers/filter", {}))
    serving.signal(signal.SIGTERM)
    stopped = serving.wait(130)
    assert deployments.name("nightly") in stopped.stderr
    assert "no channel has a release yet" in stopped.stderr
    assert api(f"deployments/{paused}", method="GET")["paused"]


def test_a_mistake_in_one_deployment_is_named_and_none_is_registered(deployments):
    mistakes = {
        'did you mean "Europe/Berlin"': {
            "schedules": [{"interval": 60, "timezone": "Europe/Berln"}]
        },
        "Invalid cron string": {"schedules": [{"cron": "nightly"}]},
        "Only one of": {"schedules": [{"cron": "0 2 * * *", "interval": 60}]},
        'did you mean "channel"': {"parameters": {"chanel": "staging"}},
        "names no format": {"parameters": {"output": "results.json.gz"}},
        "is the input too": {"parameters": {"input": "a.csv", "output": "./a.csv"}},
        "FILE:FUNCTION": {"entrypoint": "flows/classify.py:clasify"},
        '"flow" is missing': {"entrypoint": "pinfold.watch"},
        "other pull steps": {"pull": [{"pinfold.pull": {}}, {"another.step": {}}]},
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UsageError, match=rf"prefect.yaml:\d+: .*{message}"):
            deployments.deploy(fine={}, wrong=mistake)
    assert api("work_pools/filter", {"work_pools": {"name": {"any_": [deployments.pool]}}}) == []


@pytest.mark.parametrize(
    ("root", "names"),
    [(".", ["triage", "pinfold-watch"]), ("src/pinfold/templates/minimal", ["classify"])],
)
def test_the_templates_deployments_are_sound(root, names):
    project = Project(REPOSITORY / root)
    assert [_validate(project, *each)[0] for each in read_deployments(project)] == names


def test_a_place_is_filled_in_with_the_time_and_found_from_the_project(monkeypatch):
    monkeypatch.setenv("PINFOLD_PROJECT", "/project")
    moment = datetime(2025, 3, 1, 2, tzinfo=UTC)
    filled = inputs.fill_time("{scheduled:%Y/%m}/{scheduled}-{other}.csv", moment)
    assert inputs.from_project_root(filled) == "/project/2025/03/2025-03-01T020000+0000-{other}.csv"
    for place in "s3://bucket/in.csv", "tasks.source:rows", "/data/in.csv":
        assert inputs.from_project_root(place) == place


def test_the_helpdesk_gives_the_tickets_received_by_then_and_not_yet_queued(tmp_path, monkeypatch):
    monkeypatch.setenv("PINFOLD_PROJECT", str(tmp_path))
    spec = importlib.util.spec_from_file_location("helpdesk", REPOSITORY / "tasks/helpdesk.py")
    spec.loader.exec_module(helpdesk := importlib.util.module_from_spec(spec))
    received = {"queued": "00:10", "new": "00:59", "late": "01:01"}
    with helpdesk.connect() as database:
        for name, time in received.items():
            row = [name, f"2025-03-01 {time}:00"]
            database.execute("INSERT INTO tickets VALUES (?, 'C-1', 'Help', ?)", row)
        database.execute("INSERT INTO queue VALUES ('queued', '', '')")
    found = helpdesk.new_tickets(datetime.fromisoformat("2025-03-01T02:00+01:00"))
    assert found == [{"id": "new", "customer_id": "C-1", "text": "Help"}]


def test_a_deploy_leaves_an_operators_pause_alone(deployments, capsys):
    def deploy(*hours, **more):
        schedules = [{"cron": f"0 {hour} 1 1 *"} for hour in hours]
        [identity] = deployments.deploy(nightly={"schedules": schedules} | more)
        found = api(f"deployments/{identity}", method="GET")
        return found, {int(each["schedule"]["cron"][2]): each for each in found["schedules"]}

    def active(schedules):
        return {hour for hour, each in schedules.items() if each["active"]}

    first, schedules = deploy(1, 2)
    assert (first["paused"], active(schedules)) == (False, {1, 2})
    api(f"deployments/{first['id']}/schedules/{schedules[2]['id']}", {"active": False}, "PATCH")
    assert active(deploy(1, 2)[1]) == {1}
    assert "is paused in Prefect, and stays so" in capsys.readouterr().err
    assert active(deploy(1, 3)[1]) == {1}, "an edit of its time does not resume a schedule"
    assert active(deploy(1, 3, 4)[1]) == {1, 4}

    api(f"deployments/{first['id']}/pause_deployment")
    assert deploy(1, paused=False)[0]["paused"]
    api(f"deployments/{first['id']}/resume_deployment")
    assert not deploy(1)[0]["paused"]
    assert deploy(1, paused=True)[0]["paused"]
