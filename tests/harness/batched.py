"""A project whose runs use batches, in this process.

`read` looks a number up with a tool, and must be repaired where its text says "wrong". `double`
then sees its output. Each API has a bundle of its own.
"""

import json
import re
from datetime import timedelta
from unittest import mock

from harness.endpoint import Say
from harness.ledgers import SETTINGS, Ledgers
from pinfold.engine import attempts, planner
from pinfold.engine.batches import collecting, rounds, sending
from pinfold.flows import waiting
from pinfold.store import runs

PROVIDERS = {"chat": "openai", "responses": "openai-responses", "messages": "anthropic"}
PRICE = {"input": 1000, "output": 1000}
"""A live reply of the scripted model then costs $0.11."""

_TASKS = """
import asyncio, contextlib, time

import pinfold


@pinfold.tool
def look_up(number: int) -> int:
    "Find an amount."
    return number * 10


URL = "{url}/v1"


def _body(text, **more):
    return {{"model": "scripted", "messages": [{{"role": "user", "content": text}}], **more}}


_http = pinfold.http_client()


def _ask(text, **more):
    reply = _http.post(f"{{URL}}/chat/completions", json=_body(text, **more))
    return reply.raise_for_status().json()["choices"][0]["message"]["content"]


def by_http(item):
    text = item["text"]
    if "stream" in text:
        return _ask(text, stream=True)
    if "clock" in text:
        return _ask(f"{{text}} {{time.time_ns()}}")
    try:
        return _ask(text)
    except Exception:
        return _ask("second thoughts 1")


def by_capability(item):
    from pydantic_ai import Agent
    from tasks.schemas import Amount

    model = "test" if "own" in item["text"] else None
    agent = Agent(model, output_type=Amount, tools=[look_up], capabilities=[pinfold.capability()])
    return agent.run_sync(item["text"]).output
"""
_FLOWS = """
import pinfold


@pinfold.flow
def two(items):
    return pinfold.agent("double").map(pinfold.agent("tooled").map(items))
"""
_SINGLE = """

@pinfold.flow
def {0}(items):
    return pinfold.agent("{0}").map(items)
"""


def script(request):
    said = " ".join(request.said)
    number = int(next(iter(re.findall(r"\d+", said)), 7))
    if "Double" in request.system:
        return {"amount": 2 * number}
    if "look_up" not in request.tools:
        return {"amount": number}
    if not request.results:
        return Say(calls=[("look_up", {"number": number})])
    is_wrong = "wrong" in said and request.turn < 2
    return {"amount": -1 if is_wrong else int(request.results[0])}


class Batched(Ledgers):
    def _prepare(self):
        self.project = project = self._write_project()
        (project.root / "flows/ledgers.py").unlink()
        project.write("tasks/batched.py", _TASKS.format(url=self.endpoint.url))
        project.write("artifacts/prompts/double.md", "Double it.")
        policy = {"repairs": 1, "rules": {"positive": "output.amount > 0"}, "max_not_accepted": 0}
        project.write("artifacts/policies/tooled.yaml", json.dumps(policy | {"tools": ["look_up"]}))
        project.write("artifacts/policies/capped.yaml", json.dumps({"budget": {"usd": 1}}))
        specs = {
            "tooled": {
                "instructions": "read",
                "tools": ["tasks.batched:look_up"],
                "policy": "tooled",
            },
            "double": {"instructions": "double", "sees": ["tooled"]},
            "capped": {"instructions": "read", "policy": "capped"},
            "by_http": {"function": "tasks.batched:by_http", "policy": "positive"},
            "by_capability": {"function": "tasks.batched:by_capability", "policy": "tooled"},
        }
        for name, spec in specs.items():
            usual = {"sees": ["text"], "output": "tasks.schemas:Amount"}
            project.write(f"artifacts/agents/{name}.yaml", json.dumps(usual | spec))
        singles = ("read", "look", "capped", "by_http", "by_capability")
        project.write("flows/batched.py", _FLOWS + "".join(map(_SINGLE.format, singles)))
        self._bundles, self._home = {}, self.folder
        for target, name, value in (
            (waiting, "FIRST_POLL_SECONDS", 0.001),
            (collecting, "SETTLE", timedelta(0)),
            (sending, "PAUSE", timedelta(0)),
            (rounds, "CANCEL_SECONDS", 0),
        ):
            self.enter_context(mock.patch.object(target, name, value))

    def bundle(self, api, **more):
        if (key := json.dumps([api, more])) not in self._bundles:
            url = self.endpoint.url + ("" if api == "messages" else "/v1")
            pointer = {"provider": PROVIDERS.get(api, api), "base_url": url, "price": PRICE}
            self.project.point_at(self.endpoint, **pointer | more)
            self._bundles[key] = self._build(f"bundle-{len(self._bundles)}", self._home)
        return self._bundles[key]

    def reset(self, folder):
        super().reset(folder)
        self.endpoint.script = script
        collecting.warn_once.cache_clear()
        return self

    def job(self, flow, source, api="chat", pointer=None, **settings):
        if isinstance(source, list):
            source = self.table({str(n): text for n, text in enumerate(source, 1)})
        given = SETTINGS.model_dump(exclude_unset=True) | {"input": str(source), "batch": True}
        pinned = self.bundle(api, **pointer or {})
        arguments = (self.store, pinned, flow, given | settings, self.scratch())
        return planner.new_job(*arguments, actions=False)

    def drive(self, job, *, wait=True):
        with attempts.prepare(job) as runner:
            waiting.drive(job, runner.attempt, wait=wait)
        return runs.load(self.store, job.plan.run_id)

    def start(self, *arguments, wait=True, **options):
        return self.drive(self.job(*arguments, **options), wait=wait)

    def resume(self, run, *, wait=True, **settings):
        run = runs.load(self.store, run.id)
        return self.drive(planner.resume_job(run, settings, self.scratch()), wait=wait)

    def cancel(self, run):
        waiting.cancel(planner.stored_job(run, {}, self.scratch()))
        return runs.load(self.store, run.id)

    def results(self, run):
        run.download_results(path := self.scratch() / "results")
        return [json.loads(line) for line in path.read_bytes().splitlines()]

    def replay(self, run):
        with attempts.prepare(planner.replay_job(run, {}, self.scratch())) as runner:
            return runner.attempt()
