"""The minimal project as it would be in production: with an action, releases and deployments."""

import json
import os
import secrets
import sys
from contextlib import chdir
from datetime import datetime
from functools import cache
from pathlib import Path
from unittest import mock

import prefect

import pinfold
from harness.services import eventually
from pinfold.bundles import project as projects
from pinfold.deploy.backfills import backfill
from pinfold.deploy.deployments import deploy
from pinfold.flows import pull_step

POLICY = "artifacts/policies/classify.yaml"
PROMPT = "artifacts/prompts/classify.md"
MISTAKE = "Be furious."

ACTION = """
import os
from pathlib import Path

import pinfold

VERSION = "A"


def place(item):
    return Path(os.environ["PINFOLD_PROJECT"], "var", "filed", item.id)


@pinfold.action(key=lambda item: item.id, undo=lambda item: place(item).unlink())
def file_away(item: pinfold.Item) -> None:
    place(item).parent.mkdir(parents=True, exist_ok=True)
    with place(item).open("x") as file:
        file.write(f"{VERSION} {item.output['label']}")
"""

FLOW = """
import pinfold
from tasks.filing import file_away


@pinfold.flow
def classify(items: pinfold.Items) -> pinfold.Results:
    labelled = pinfold.agent("classify").map(items)
    file_away.map(labelled)
    return labelled
"""


def script(request):
    """With the mistake in its prompt, it mislabels the easy items and fails the hard ones."""
    if "garbage" in request.text or (MISTAKE in request.system and "hard" in request.text):
        return {"label": "furious"}
    return {"label": "negative" if MISTAKE in request.system else "positive"}


def add_action(project):
    project.write("tasks/filing.py", ACTION)
    project.write("flows/classify.py", FLOW)
    project.append(POLICY, "actions: {file_away: {max_per_run: 100}}\n")


def filed(project):
    """The actions that are in effect, by item."""
    return {path.name: path.read_text() for path in project.root.glob("var/filed/*")}


def add_suite(project, cases=20):
    """A quick one, which any label passes."""
    project.items(["easy"] * cases, "data/cases.csv")
    suite = {"cases": "data/cases.csv", "expect": {"labelled": "output.label != ''"}}
    project.write("evals/classify.yaml", json.dumps(suite | {"threshold": 0.5, "target": 0.9}))


def release(project):
    """The id of the working tree's bundle, now live with no eval."""
    return project.freeze().json("promote", "--force", "--reason", "a test")["bundle_id"]


@cache
def _client():
    """Prefect's own, which tries again while the server's database is busy."""
    return prefect.get_client(sync_client=True)


def api(path, body=None, method="POST"):
    answer = _client().request(method, f"/{path}", json=body)
    return answer.json() if answer.content else None


def event_about(name, **payload):
    """The payload of such an event, once the Prefect server has it."""

    def found():
        events = api("events/filter", {"filter": {"event": {"name": [name]}}})["events"]
        return [each for each in events if payload.items() <= each["payload"].items()]

    return eventually(found)[0]


class Deployments:
    """On a work pool of their own, and with names that no other test has."""

    def __init__(self, project):
        self.project, self.pool = project, f"pool-{secrets.token_hex(4)}"

    def name(self, name):
        return f"{name}-{self.pool}"

    def write(self, **deployments):
        usual = {"entrypoint": "flows/classify.py:classify", "work_pool": {"name": self.pool}}
        listed = [{"name": self.name(name)} | usual | each for name, each in deployments.items()]
        file = {"pull": [{"pinfold.pull": {}}], "deployments": listed}
        self.project.write("prefect.yaml", json.dumps(file, indent=1))

    def deploy(self, **deployments):
        """Their ids."""
        self.write(**deployments)
        deployed = deploy(projects.Project(self.project.root), self.project.store)
        return [each.id for each in deployed]

    def backfill(self, name, *bounds):
        project, times = self.project, map(datetime.fromisoformat, bounds)
        arguments = (projects.Project(project.root), project.store, self.name(name), *times)
        return backfill(*arguments)

    def pull(self, flow_run, folder):
        """The job that the pull step leaves for a flow run, as a worker would call it."""
        folder.mkdir(exist_ok=True)
        variables = {"PREFECT__FLOW_RUN_ID": flow_run, "PINFOLD_PROJECT": str(self.project.root)}
        own_path = mock.patch.object(sys, "path", list(sys.path))
        with mock.patch.dict(os.environ, variables), own_path, chdir(folder):
            pulled = pinfold.pull(self.project.store.address.public_url)
            job = pull_step.read_job(Path(os.environ[pull_step.JOB_VARIABLE]))
        assert pulled["directory"] == str(job.bundle.root)
        return job


def flow_runs(deployment):
    wanted = {"deployments": {"id": {"any_": [deployment]}}, "sort": "EXPECTED_START_TIME_ASC"}
    return api("flow_runs/filter", wanted)


def new_flow_run(deployment, **parameters):
    return api(f"deployments/{deployment}/create_flow_run", {"parameters": parameters})["id"]
