"""Whole runs of a flow in this process, without DVC, Prefect or a model: milliseconds each.

The agents `a`, `b` and `c` are functions, which answer as `Flows.answer` does.
"""

import json
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

from harness import building
from pinfold import tables
from pinfold.bundles import workspace
from pinfold.bundles.project import Project
from pinfold.engine import attempts, executor, inputs, planner
from pinfold.engine.job import INPUT, Job
from pinfold.records.runs import End, Plan
from pinfold.specs import RunSettings
from pinfold.store import runs

_CODE = """
import sys

from pydantic import BaseModel

import pinfold

HOOKS = sys.modules["pinfold_test_hooks"] if "pinfold_test_hooks" in sys.modules else None


class Answer(BaseModel):
    value: int
    by: str


def a(item):
    return HOOKS.answer("a", item)


def b(item):
    return HOOKS.answer("b", item)


def c(item):
    return HOOKS.answer("c", item)


@pinfold.action(key=lambda item: item.id, irreversible=True, scope="channel")
def act(item):
    HOOKS.acted.append(item)


@pinfold.flow
def classify(items):
    return HOOKS.body(items)
"""
_POLICY = "{repairs: 0, rules: {positive: output.value > 0}, actions: {act: {max_per_run: 99}}, %s}"


def write_project(project):
    """`a` and `b` tolerate any failures, and `c` and the policy `strict` none.

    `sums` answers as `c` does, and sees the field `read`.
    """
    project.write("flows/classify.py", _CODE)
    for name, policy in ("a", "lenient"), ("b", "lenient"), ("c", "strict"):
        spec = {"function": f"flows.classify:{name}", "output": "flows.classify:Answer"}
        spec |= {"policy": policy, "sees": ["id"]}
        project.write(f"artifacts/agents/{name}.yaml", json.dumps(spec))
    sums = spec | {"policy": "lenient", "sees": ["id", "read"]}
    project.write("artifacts/agents/sums.yaml", json.dumps(sums))
    project.write("artifacts/policies/lenient.yaml", _POLICY % "max_not_accepted: 1")
    project.write("artifacts/policies/strict.yaml", _POLICY % "max_not_accepted: 0")
    return project.freeze()


@dataclass
class Ran:
    end: End
    lines: list
    job: Job

    @property
    def by_id(self):
        return {line["id"]: line for line in self.lines}

    @property
    def statuses(self):
        return {line["id"]: line["status"] for line in self.lines}

    def step(self, name):
        return next(each for each in self.end.steps if each.name == name)


class Flows(ExitStack):
    def __init__(self, project, folder):
        super().__init__()
        self.store, self._folder, self.acted = project.store, folder, []
        self._bundle, _ = workspace.pin(Project(project.root), folder / "bundle", push=False)
        self.hooks = SimpleNamespace(acted=self.acted)
        # `mock.patch.dict` would also unload all that is imported meanwhile, such as boto3.
        sys.modules["pinfold_test_hooks"] = self.hooks
        self.callback(sys.modules.pop, "pinfold_test_hooks", None)
        # Another module's project has the same package names.
        building.forget_project_modules()
        self.callback(building.forget_project_modules)
        self.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        self.enter_context(mock.patch.object(executor, "task", lambda function, *_: function))

    def run(self, body, rows, verdicts=()):
        """`verdicts` gives the value for "AGENT ID": 0 is rejected, and None raises."""

        def answer(agent, item):
            given = verdicts if callable(verdicts) else lambda key: dict(verdicts).get(key, 1)
            if (value := given(f"{agent} {item['id']}")) is None:
                raise ConnectionError("it is down")
            return {"value": value, "by": agent}

        self.hooks.body, self.hooks.answer, run_id = body, answer, runs.new_id()
        scratch = self._folder / run_id
        rows = rows if isinstance(rows, dict) else {each: {} for each in rows}
        taken = inputs.snapshot(
            "rows", [tables.Row(*each, 1) for each in rows.items()], scratch / INPUT
        )
        plan = Plan(
            run_id=run_id,
            flow="classify",
            bundle_id=self._bundle.id,
            commit=None,
            dirty=False,
            input=taken,
            actions=True,
            channel=run_id,
        )
        return self._attempt(Job(self.store, plan, self._bundle, RunSettings(), scratch))

    def replay(self, ran):
        run = runs.load(self.store, ran.end.run_id)
        job = planner.replay_job(run, {}, ran.job.scratch / "replay")
        return self._attempt(replace(job, bundle=self._bundle))

    def _attempt(self, job):
        with attempts.prepare(job) as runner:
            result = runner.attempt()
        assert not result.divergence, result.divergence
        written = job.results.read_bytes().splitlines() if result.end.results else []
        return Ran(result.end, list(map(json.loads, written)), job)
