"""A project whose flows split, group and escalate, with its runs and trials in this process.

The model reads the number in a text. The agent `read` needs the section "Digits" of its prompt,
and the agent `strong` also drops a minus sign, which the gate would reject.
"""

import json
import re
import shutil
import sys
import threading
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest import mock

from harness import building
from harness.documents import write_pdf
from harness.endpoint import Fail
from harness.projects import REPOSITORY, Project
from pinfold.artifacts import code, import_guard
from pinfold.bundles import project as projects
from pinfold.bundles.bundle import Bundle, activated
from pinfold.bundles.workspace import Origin
from pinfold.documents.file import File
from pinfold.engine import attempts, executor, planner
from pinfold.experiments import trials
from pinfold.experiments.evals import evaluation, suites
from pinfold.prefect_api import events
from pinfold.specs import RunSettings
from pinfold.store import Address, Store, runs

SETTINGS = RunSettings(concurrency=4, retries=0, patience=0)
DAMAGED = b"%PDF-1.7 and no more"

_FLOWS = """
import pinfold


def paged(item):
    pages = item["file"].pages() if "file" in item else item["text"].split("|")
    return ({"text": page} for page in pages)


def total(item):
    outputs = item["pages"] if "pages" in item else [each["output"] for each in item["members"]]
    return {"amount": sum(each["amount"] for each in outputs if each)}


@pinfold.flow
def pages(items):
    return pinfold.agent("read").map(items.split(paged))


@pinfold.flow
def invoices(items):
    return pinfold.agent("read").map(items.split(paged)).join("pages").with_output(total)


@pinfold.flow
def tolerant(items):
    parts = pinfold.agent("read").map(items.split(paged))
    return parts.join("pages", allow_failed=True).with_output(total)


@pinfold.flow
def accounts(items):
    return pinfold.agent("read").map(items).group("customer").with_output(total)


@pinfold.flow
def folders(items):
    whole = pinfold.agent("read").map(items.split(paged)).join("pages").with_output(total)
    filed = whole.with_field("folder", lambda item: item.id.partition("/")[0])
    return filed.group("folder").with_output(total)


@pinfold.flow
def summarised(items):
    each = pinfold.agent("read").map(items)
    return each.merge(each.group().with_output(total))


@pinfold.flow
def escalated(items):
    cheap = pinfold.agent("read").map(items)
    return cheap.merge(pinfold.agent("strong").map(cheap.rejected))


@pinfold.flow
def attached(items):
    return pinfold.agent("look").map(items)


@pinfold.flow
def looked_at(items):
    typed = items.with_output(lambda item: {"amount": int(item["file"].text())})
    return typed.merge(pinfold.agent("look").map(typed.errored))
"""
_SCHEMAS = "from pydantic import BaseModel\n\n\nclass Amount(BaseModel):\n    amount: int\n"
_POLICY = "{repairs: 0, max_not_accepted: 1, rules: {positive: output.amount > 0}}"
_PROMPT = "## Digits\nCopy each digit.\n\n## Manners\nBe brief.\n"


def _answer(request):
    text = " ".join(request.said)
    if "down" in text:
        return Fail(503)
    amount = int(next(iter(re.findall(r"-?\d+", text)), 7))
    if "Strong" in request.system:
        return {"amount": abs(amount)}
    return {"amount": amount if "Copy each digit" in request.system else -amount}


class Ledgers(ExitStack):
    """`good` is the bundle that reads correctly, and `bad` has a prompt that no longer does."""

    def __init__(self, folder, endpoint):
        super().__init__()
        self.folder, self.endpoint, self._lock = folder, endpoint, threading.RLock()
        self._prepare()
        self._stay_in_process()

    def _prepare(self):
        self.project = self._write_project()
        self.good = self._build("good")
        self.project.write("artifacts/prompts/read.md", _PROMPT.replace("Copy each", "Guess a"))
        self.project.edit("artifacts/prompts/read.md", "Be brief", "Be kind")
        self.bad = self._build("bad")

    def reset(self, folder):
        """Give a test a store, a folder for its data and a model of its own."""
        self.folder, self.store = folder, Store(Address(str(folder / "store")))
        self.endpoint.reset()
        self.endpoint.script = _answer
        return self

    def _write_project(self):
        root = self.folder / "project"
        shutil.copytree(REPOSITORY / "src/pinfold/templates/minimal", root)
        for name in "artifacts", "evals", "flows/classify.py":
            shutil.rmtree(root / name) if (root / name).is_dir() else (root / name).unlink()
        project = Project(root)
        project.git("init", "-q")
        project.write(".dvc/config", "")
        project.write("params.yaml", "{}")
        project.edit("dvc.yaml", "      - requirements.lock\n", "")
        project.edit("dvc.yaml", "    params:\n      - classify.params\n", "")
        project.write("flows/ledgers.py", _FLOWS)
        project.write("tasks/schemas.py", _SCHEMAS)
        project.write("artifacts/policies/positive.yaml", _POLICY)
        project.write("artifacts/prompts/read.md", _PROMPT)
        project.write("artifacts/prompts/strong.md", "Strong.")
        for name, prompt, field in (
            ("read", "read", "text"),
            ("strong", "strong", "text"),
            ("look", "strong", "file"),
        ):
            spec = {"instructions": prompt, "sees": [field], "policy": "positive"}
            spec |= {"output": "tasks.schemas:Amount"}
            project.write(f"artifacts/agents/{name}.yaml", json.dumps(spec))
        project.point_at(self.endpoint, price={"input": 1000, "output": 1000})
        return project

    def _build(self, name, home=None):
        building.build(self.project)
        bundle = Bundle.open(self.project.root / "build/bundle").copy((home or self.folder) / name)
        return planner.PinnedBundle(bundle, Origin(None, dirty=False), None, channel="production")

    def _stay_in_process(self):
        """Trials take turns here, with no Prefect. All the bundles have the same code."""

        def call(runner, bundle, function, *arguments):
            with self._lock, activated(bundle):
                return function(*arguments)

        for target, name, value in (
            (trials.TrialRunner, "call", call),
            (trials, "prefect", SimpleNamespace(flow=lambda **_: lambda function: function)),
            (trials, "server", SimpleNamespace(connection=lambda: nullcontext(lambda: None))),
            (trials, "outages", SimpleNamespace(flow_run=nullcontext)),
            (trials, "internals", mock.MagicMock()),
            (executor, "task", lambda function, *_: function),
            (import_guard.ImportGuard, "_forget_earlier_imports", lambda *_: None),
            (events, "emit", lambda *_: None),
            (sys, "path", list(sys.path)),
            (sys, "meta_path", list(sys.meta_path)),
            (sys, "dont_write_bytecode", sys.dont_write_bytecode),
            (File, "_fetch", File._fetch),
            (code, "_root", code.active_root()),
        ):
            self.enter_context(mock.patch.object(target, name, value))
        self.enter_context(mock.patch("ssl.SSLContext.load_verify_locations"))
        self.callback(building.forget_project_modules)

    def scratch(self):
        (path := self.folder / runs.new_id()).mkdir()
        return path

    def table(self, rows):
        """The path of a table. Each row is its text, or its fields, by id."""
        lines = (
            json.dumps({"id": key} | (row if isinstance(row, dict) else {"text": row}))
            for key, row in rows.items()
        )
        (path := self.scratch() / "rows.jsonl").write_text("\n".join(lines))
        return path

    def pdfs(self, documents):
        """The path of a folder. Each document is its pages with `|` between, or its bytes."""
        folder = self.scratch()
        for name, pages in documents.items():
            if isinstance(pages, bytes):
                (folder / name).write_bytes(pages)
            else:
                write_pdf(folder / name, *pages.split("|"))
        return folder

    def run(self, flow, source, pinned=None):
        given = SETTINGS.model_dump(exclude_unset=True) | {"input": str(source)}
        arguments = (self.store, pinned or self.good, flow, given, self.scratch())
        return self.attempt(planner.new_job(*arguments, actions=False))

    def attempt(self, job):
        with attempts.prepare(job) as runner:
            runner.attempt()
        return runs.load(self.store, job.plan.run_id)

    def judge(self, flow, cases, expect="output.amount == case.expected", **more):
        suite = {"cases": str(cases), "expect": {"right": expect}, "threshold": 0.5, "target": 0.95}
        self.project.write(f"evals/{flow}.yaml", json.dumps(suite | more))
        project = projects.Project(self.project.root)
        return suites.load(project, self.store, flow, [self.good.bundle], {})

    def evaluate(self, flow, *suite, pinned=None, against=None, **more):
        arguments = (self.store, flow, pinned or self.good, self.judge(flow, *suite, **more))
        return evaluation.evaluate(*arguments, SETTINGS, against=against, seed=1)
