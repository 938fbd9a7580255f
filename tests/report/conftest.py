"""A store written directly, which is far quicker than running flows, and a browser to read it."""

import gzip
import json
import os
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import sync_playwright

from harness.commands import Started
from pinfold import hashes
from pinfold.engine.tally import StepTally
from pinfold.items import ItemState, Stop
from pinfold.records import evals, experiments, releases
from pinfold.records.bundles import BundleFile, Flow, Manifest
from pinfold.records.encoding import Record, encode
from pinfold.records.recording import Call, Failure, Outcome, Refusal, Usage, Violation
from pinfold.records.runs import End, Environment, Input, Plan, Process, ResultsFile, Start
from pinfold.store import Address, Store, channels, evidence, runs

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]


class Scribe:
    """Writes what the flow `triage` would leave behind. `word` goes wherever a user's text can."""

    def __init__(self, folder, word="plain", step="reply", model=None):
        self.folder, self.word, self.step, self.model = folder, word, step, model
        self.store = Store(Address(str(folder / "store")))
        self.clock = datetime(2025, 3, 1, tzinfo=UTC)

    def later(self):
        self.clock += timedelta(hours=5)
        return self.clock

    def report(self, *arguments, status=0):
        variables = {"PINFOLD_STORE": self.store.address.url}
        return Started(["report", *arguments], self.folder, variables).wait(status)

    def bundle(self, prompt="Be brief."):
        (source := self.folder / "prompt.md").write_text(f"{self.word}\n{prompt}\n")
        where = {"path": "artifacts/prompts/reply.md", "kind": "prompt", "name": "reply"}
        file = BundleFile(**hashes.hash_file(source)._asdict(), **where)
        flow = Flow(entrypoint="flows/triage.py:triage", agents=["reply"], needs=["text"])
        params = {"triage.params": {self.word: self.word}}
        manifest = Manifest(flows={"triage": flow}, params=params, files=[file])
        self.store.upload({file: source})
        self.store.add_manifest(manifest)
        return manifest.id

    def answer(self, row, cost):
        """The calls and outcome for a ticket whose text may say to repair, reject or error."""
        text, place = row["text"], {"step": self.step, "item": row["id"]}
        asked = {"instructions": f"Told: {self.word}", "messages": [{"role": "user", "text": text}]}
        own_sdk = {"messages": [{"role": "user", "content": [text]}]}
        exchanges = [
            ("retrieval", {"query": text}, [{"id": "faq", "score": 1, "text": f"On {self.word}"}]),
            ("model", own_sdk, {"choices": ["made by an SDK"]})
            if "sdk" in text
            else ("model", asked, {"text": f"Said: {self.word}"}),
        ]
        same = {"name": self.word, "key": "", "occurrence": 0, "seconds": 0.2, **place}
        calls = [
            Call(id=kind, kind=kind, request=request, response=response, **same)
            for kind, request, response in exchanges
        ]
        broken = [Violation(rule=f"rule {self.word}", message=f"broke {self.word}")]
        ending = {"status": "accepted", "output": {"answer": self.word}}
        if "reject" in text:
            ending = {"status": "rejected", "violations": broken}
        elif "error" in text:
            ending = {"status": "errored", "failure": Failure(kind="service", message=self.word)}
        elif "repair" in text:
            ending["refusals"] = [Refusal(text=self.word, violations=broken)]
        ending["answered_by"] = [self.model] if self.model else []
        usage = Usage(model_calls=1, input_tokens=90, cost=cost)
        return calls, Outcome(calls=[each.id for each in calls], usage=usage, **place, **ending)

    def run(self, texts, bundle, *, flow="triage", cost=0.001, crash_at=None, python="3.12.1"):
        """`texts` is by item id. With `crash_at`, it dies once that item's calls are made."""
        folder = runs.RunFolder(self.store, runs.new_id())
        rows = [
            ItemState(id=name, fields={"id": name, "text": text}) for name, text in texts.items()
        ]
        snapshot = b"".join(encode(row) + b"\n" for row in rows)
        self.store.backend.create(folder.input_key, snapshot)
        given = Input(source=self.word, sha256=hashes.sha256(snapshot), items=len(rows))
        origin = {"bundle_id": bundle, "commit": "c0ffee" * 6, "dirty": False}
        plan = Plan(run_id=folder.run_id, flow=flow, input=given, actions=True, **origin)
        start = Start(
            plan=plan,
            attempt=1,
            started_at=self.later(),
            started_by=Process(user=self.word, host="worker", pid=1, born=0),
            prefect_run_id=None,
            settings={},
            environment=Environment(platform="linux", python=python, distributions={}),
        )
        folder.begin(start)

        lines, results, tally = [Record()], [], StepTally(self.step, "agent", 0.5)
        for row in rows:
            calls, outcome = self.answer(row.fields, cost)
            lines += calls
            if row.id == crash_at:
                break
            lines.append(outcome)
            tally.add(outcome)
            done = row.model_copy(update={"outputs": {self.step: outcome.output}})
            if outcome.status != "accepted":
                done = done.stopped_by(Stop.of(outcome))
            results.append(json.dumps(done.result()) + "\n")
        recording = "\n".join(line.model_dump_json() for line in lines)
        folder.add_segment("0001-a-000000", gzip.compress(recording.encode(), 1))
        if crash_at:
            for listed in self.store.backend.list(folder.prefix):
                os.utime(self.folder / "store" / listed.key, (0, 0))
        else:
            self.finish(folder, start, tally, "".join(results).encode())
        return folder.run_id

    def finish(self, folder, start, tally, results):
        self.store.backend.create(folder.results_key(1), results)
        end = End(
            run_id=folder.run_id,
            attempt=1,
            ended_at=start.started_at + timedelta(seconds=9),
            status="failed" if tally.failure else "succeeded",
            reason=tally.failure and tally.failure.reason,
            exit_status=0,
            counts=tally.summary.counts,
            steps=[tally.summary],
            live_calls=0,
            results=ResultsFile(md5="0" * 32, sha256=hashes.sha256(results)),
            earlier={},
            segments=[listed.key.rpartition("/")[2] for listed in folder.segments()],
        )
        folder.finish(start.plan, end)

    def release(self, bundle, kind="promote"):
        head = channels.head(self.store, "triage", "production")
        release = releases.Release(
            flow="triage",
            channel="production",
            number=head.number + 1 if head else 1,
            kind=kind,
            bundle_id=bundle,
            previous=head and head.bundle_id,
            commit=None,
            dirty=False,
            at=self.later(),
            by=self.word,
            reason=f"Because {self.word}",
            overrode=[],
            evidence=releases.ReleaseEvidence(),
            writer="",
        )
        channels.append(self.store, release)

    def evidence(self, model, bundle, **fields):
        common = {"flow": "triage", "at": self.later(), "by": self.word, "seed": 1}
        record = model(id=runs.new_id(), bundle_id=bundle, **common | fields)
        evidence.add(self.store, record)
        return record.id

    def eval(self, bundle, against=None, cases=20, groups=0):
        tried = [
            evals.Case(
                id=f"{n} {self.word}",
                passed=[n != 3],
                passed_before=[True] if against else [],
                reasons=[self.word] if n == 3 else [],
                runs=["0" * 16],
                evidence=(n / cases, 0.1),
            )
            for n in range(1, cases + 1)
        ]
        fields = {"commit": None, "dirty": True, "suite": "", "threshold": 0.7, "target": 0.97}
        if cases:
            fields |= {"verdict": "pass", "pass_rate": 0.95, "interval": (0.72, 0.99)}
        if against:
            fields |= {"against": against, "margin": 0.2, "interval": (-0.18, 0.1)}
        return self.evidence(evals.Eval, bundle, cases=tried, groups=groups, **fields)

    def ablation(self, bundle):
        cause = f"prompt:{self.word}"
        changed = [[cause] * (n % 3 == 0) + ["tool:crm"] * (n % 2) for n in range(60)]
        return self.evidence(
            experiments.Attribution,
            bundle,
            kind="ablate",
            verdict="found",
            complete=True,
            baseline=(20, 20),
            causes=[{"factors": [cause], "relation": "any"}],
            effects=[
                {"factor": "tool:crm", "state": "idle", "effect": 0, "interval": (-0.1, 0.1)},
                {"factor": cause, "state": "matters", "effect": 0.8, "interval": (0.6, 0.9)},
                {"factor": "step:reply", "state": "cannot run", "detail": self.word},
            ],
            probes=[
                {"factors": each, "case": self.word, "passed": cause not in each, "run_id": "0"}
                for each in changed
            ],
        )


@pytest.fixture(scope="session")
def new_scribe(tmp_path_factory):
    return lambda *word, **names: Scribe(tmp_path_factory.mktemp("report"), *word, **names)


@pytest.fixture
def scribe(new_scribe):
    return new_scribe()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    # Playwright keeps an event loop running in this thread, so it must end with the module.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails if a page logs, throws, or asks for anything but a page."""
    complaints = []

    def on_request(request):
        if not (request.is_navigation_request() and request.url.startswith("file:")):
            complaints.append(request.url)

    def complain(about):
        complaints.append(str(about))

    listeners = {"console": complain, "pageerror": complain, "request": on_request}
    for event, listener in listeners.items():
        browser.on(event, listener)

    def visit(path, fragment="", width=1200):
        browser.goto("about:blank")
        browser.set_viewport_size({"width": width, "height": 800})
        browser.goto(path.as_uri() + fragment)
        return browser

    yield visit
    for event, listener in listeners.items():
        browser.remove_listener(event, listener)
    assert complaints == []
