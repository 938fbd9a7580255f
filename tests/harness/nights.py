"""A table-to-table job, planned, run and delivered in this process as `pinfold run` would.

An item's text decides its fate: `bad` is rejected, `boom` raises, and `down` is an outage.
"""

import json
from dataclasses import dataclass
from types import SimpleNamespace

from harness.flows import Flows
from pinfold.bundles.workspace import Origin
from pinfold.engine import delivery, inputs, planner
from pinfold.engine.job import Job
from pinfold.errors import ServiceError
from pinfold.records.runs import End
from pinfold.specs.params import FlowSection
from pinfold.store import Address, Store, runs

_CODE = """
import sys

from pydantic import BaseModel

import pinfold

HOOKS = sys.modules.get("pinfold_test_hooks")


class Answer(BaseModel):
    label: str
    length: int
    note: str | None = None
    tags: list[str] = []


def label(item):
    return HOOKS.answer(item)


@pinfold.action(key=lambda item: item.id, undo=lambda item: HOOKS.filed.discard(item.id))
def file_away(item):
    HOOKS.filed.add(item.id)


@pinfold.flow
def classify(items):
    labelled = pinfold.agent("label").map(HOOKS.before(items))
    return HOOKS.after(file_away.map(labelled))
"""
_AGENT = {"function": "flows.classify:label", "output": "flows.classify:Answer"}
_POLICY = {"repairs": 0, "rules": {"fine": "output.label != 'BAD'"}, "max_not_accepted": 1}
_USUAL = {"input": "db:DW/tickets", "output": "db:DW/labels", "incremental": True}


@dataclass
class Night:
    job: Job
    end: End
    asked: list

    @property
    def id(self):
        return self.job.plan.run_id

    @property
    def skipped(self):
        return self.job.plan.input.skipped

    @property
    def run(self):
        return runs.load(self.job.store, self.id)


class Nights(Flows):
    def __init__(self, project, folder):
        project.write("flows/classify.py", _CODE)
        agent = _AGENT | {"policy": "label", "sees": ["id", "text"]}
        project.write("artifacts/agents/label.yaml", json.dumps(agent))
        policy = _POLICY | {"actions": {"file_away": {"max_per_run": 5}}}
        project.write("artifacts/policies/label.yaml", json.dumps(policy))
        super().__init__(project.freeze(), folder)

    def reset(self, store):
        self.store, self.hooks.filed, self._asked = Store(Address(str(store))), set(), []
        self.hooks.before = self.hooks.after = lambda items: items
        self.hooks.answer = self._answer
        return self

    def _answer(self, item):
        self._asked.append(item["id"])
        if item["text"] in ("boom", "down"):
            raise (ValueError if item["text"] == "boom" else ServiceError)("no answer")
        return {"label": item["text"].upper(), "length": len(item["text"])}

    def plan(
        self,
        *,
        channel="production",
        dry_run=False,
        at=None,
        only=None,
        configured=None,
        **settings,
    ):
        """Read the input, as a run does when it starts. `configured` is in params.yaml."""
        project = None
        if configured:
            section = FlowSection(run=_USUAL | configured)
            project = SimpleNamespace(root=self._folder, section=lambda flow: section)
        else:
            settings = _USUAL | settings
        pinned = planner.PinnedBundle(
            self._bundle, Origin(None, dirty=False), project, channel=channel
        )
        scratch, only = self._folder / runs.new_id(), inputs.Selection(**only or {})
        options = {"actions": not dry_run, "at": at, "only": only}
        return planner.new_job(self.store, pinned, "classify", settings, scratch, **options)

    def execute(self, job, *, deliver=True):
        self._asked.clear()
        delivery.check(job, job.settings.output)
        end = self._attempt(job).end
        if deliver:
            delivery.deliver(job, end, job.settings.output)
        return Night(job, end, sorted(self._asked))

    def night(self, **settings):
        return self.execute(self.plan(**settings))
