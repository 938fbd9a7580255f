"""A flow that labels texts, with its releases, runs, trials and watcher all in this process.

A text is its own label, unless the prompt is `SOFT`. The agents are functions, so a call costs
nothing, and `calls` counts them. Only the flow `priced` asks the scripted model.
"""

import json
import shutil
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

from harness.ledgers import SETTINGS, Ledgers
from harness.projects import REPOSITORY, Project
from pinfold.bundles import transfer
from pinfold.engine import planner
from pinfold.records.releases import ReleaseEvidence
from pinfold.releases import moves, watcher
from pinfold.store import channels

SOFT = "Never say negative."
POLICY, PROMPT = "artifacts/policies/label.yaml", "artifacts/prompts/label.md"
MONITOR = "monitor: {label: {max_shift: 0.1}}"

_CODE = """
import sys
from typing import Literal

from pydantic import BaseModel

import pinfold


class Sentiment(BaseModel):
    label: Literal["positive", "negative", "neutral"]


class Topic(BaseModel):
    topic: str


def label(item):
    return sys.modules["review_hooks"].answer(item["text"], pinfold.prompt("label"))


def topic(item):
    return {"topic": item["text"]}


def sentences(item):
    return ({"text": each} for each in item["text"].split("|"))


@pinfold.flow
def reviews(items, agent="label"):
    return pinfold.agent(agent).map(items)


@pinfold.flow
def letters(items):
    parts = pinfold.agent("label").map(items.split(sentences))
    customers = parts.join("sentences").group("customer")
    return customers.with_output(lambda group: {"label": "neutral"}, schema=Sentiment)


@pinfold.flow
def topics(items):
    return pinfold.agent("topic").map(items)


@pinfold.flow
def priced(items):
    return pinfold.agent("ask").map(items)
"""


def texts(negative, positive):
    return ["negative"] * negative + ["positive"] * positive


class Reviews(Ledgers):
    def __init__(self, folder, endpoint):
        ExitStack.__init__(self)  # It builds its bundles as they are asked for.
        self.folder, self.endpoint, self._lock = folder, endpoint, threading.RLock()
        self.project, self._home, self._built = self._write_project(), folder, {}
        self._stay_in_process()
        self.hooks = sys.modules["review_hooks"] = SimpleNamespace()
        self.callback(sys.modules.pop, "review_hooks")

    def reset(self, folder):
        super().reset(folder).endpoint.reset()
        self.calls, self.model, self.hooks.answer = 0, lambda label: label, self._answer
        self.flow = "reviews"
        return self

    def _answer(self, text, prompt):
        self.calls += 1
        label = self.model(text.partition(" ")[0])
        return {"label": "neutral" if label == "negative" and SOFT in prompt else label}

    def _write_project(self):
        root = self.folder / "project"
        shutil.copytree(REPOSITORY / "src/pinfold/templates/minimal", root)
        for name in "artifacts", "evals":
            shutil.rmtree(root / name)
        project = Project(root)
        project.git("init", "-q")
        project.write(".dvc/config", "")
        project.edit("dvc.yaml", "      - requirements.lock\n", "")
        project.edit("dvc.yaml", "classify.params", "reviews.params")
        project.write("flows/classify.py", _CODE)
        usual = {"sees": ["text"], "policy": "label", "output": "flows.classify:Sentiment"}
        topic = {"function": "flows.classify:topic", "output": "flows.classify:Topic"}
        for name, spec in {
            "label": usual | {"function": "flows.classify:label"},
            "renamed": usual | {"function": "flows.classify:label", "policy": None},
            "ask": usual | {"instructions": "label"},
            "topic": topic | {"sees": ["text"], "choices": {"topic": "{{ [item.text] }}"}},
        }.items():
            project.write(f"artifacts/agents/{name}.yaml", json.dumps(spec))
        project.point_at(self.endpoint, price={"input": 1, "output": 1})
        return project

    def bundle(self, prompt="Label it.", policy=MONITOR, agent="label"):
        if (key := (prompt, policy, agent)) not in self._built:
            self.project.write(PROMPT, prompt)
            self.project.write(POLICY, policy or "{}")
            self.project.write("params.yaml", json.dumps({"reviews": {"params": {"agent": agent}}}))
            self._built[key] = self._build(self._home / f"bundle-{len(self._built)}")
        return self._built[key]

    def release(self, *bundle, channel="production", accepted_shifts=(), **more):
        """Makes a bundle live, with no eval."""
        self.live = pinned = self.bundle(*bundle, **more)
        seen = channels.head(self.store, self.flow, channel)
        evidence = ReleaseEvidence(accepted_shifts=list(accepted_shifts))
        with transfer.publishing(pinned.bundle, self.store, None):
            place = (self.store, self.flow, channel, seen, "promote", pinned.bundle.id)
            return moves.move_channel(*place, pinned.origin, None, evidence)

    def night(self, rows, **plan):
        """A run on the live bundle. Each night's ids start at 1, as a file's row numbers do."""
        source = self.table({str(n): row for n, row in enumerate(rows, 1)})
        given = SETTINGS.model_dump(exclude_unset=True) | {"input": str(source)}
        job = planner.new_job(self.store, self.live, self.flow, given, self.scratch(), actions=True)
        return self.attempt(replace(job, plan=job.plan.model_copy(update=plan)))

    def watch(self):
        """One round. `calls` then has those that it made."""
        self.calls = 0
        seen = watcher.watch(self.store, self.flow, "production", undo=False, reprocess=False)
        assert seen.errors == []
        return seen
