"""A support desk whose releases differ in chosen ways. Runs, plans and restates stay in process.

`route` retrieves an article and looks the customer up, and answers with the article's queue.
`reply` writes to those in the queue `refunds`. Then each ticket is filed, and refunds are paid.
"""

import json
import os
import re
import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

from harness import building
from harness.endpoint import Fail
from harness.ledgers import SETTINGS, Ledgers
from harness.projects import REPOSITORY, Project
from pinfold.artifacts import code
from pinfold.bundles import transfer
from pinfold.bundles.workspace import Origin
from pinfold.engine import attempts, delivery, inputs, planner
from pinfold.experiments.impact import planning
from pinfold.experiments.impact.sampling import SampleSpec
from pinfold.history.current_items import CurrentItems
from pinfold.records.releases import ReleaseEvidence
from pinfold.releases import moves
from pinfold.releases.restate.planning import RestatePlan
from pinfold.releases.restate.restater import Restater
from pinfold.store import channels, runs

TABLE = "db:DW/tickets"
TOPICS = ("card", "parcel", "password", "invoice")
CHANGES = ("article", "gold", "tone", "rule", "limit", "tool", "model")

_FLOW = """
import sys
from typing import Literal

from pydantic import BaseModel

import pinfold

WORLD = sys.modules.get("pinfold_test_world")


class Route(BaseModel):
    queue: Literal["refunds", "shipping", "accounts", "urgent"]


class Reply(BaseModel):
    text: str


@pinfold.action(key=lambda item: item.id, undo=lambda item: WORLD.undo("file", item.id))
def file(item):
    WORLD.do("file", item.id, item.outputs["route"]["queue"])


@pinfold.action(key=lambda item: item["customer"], undo=lambda i: WORLD.undo("pay", i["customer"]))
def pay(item):
    WORLD.do("pay", item["customer"], "paid")


@pinfold.action(key=lambda item: item.id, irreversible=True)
def mail(item):
    WORLD.do("mail", item.id, item.output["queue"])


def is_refund(item):
    return item.outputs["route"]["queue"] == "refunds"


@pinfold.flow
def desk(items, limit):
    replied = pinfold.agent("reply").map(pinfold.agent("route").map(items), where=is_refund)
    return pay.map(file.map(replied), where=lambda x: is_refund(x) and x["amount"] <= limit)


@pinfold.flow
def labels(items):
    return pinfold.agent("route").map(items)


@pinfold.flow
def mailing(items):
    return mail.map(pinfold.agent("route").map(items))


@pinfold.flow
def refund_mails(items):
    return mail.map(pinfold.agent("route").map(items), where=is_refund)


@pinfold.flow
def filed_groups(items):
    grouped = file.map(pinfold.agent("route").map(items)).group("customer")
    return grouped.with_output(lambda x: {"queues": [m["output"]["queue"] for m in x["members"]]})


@pinfold.flow
def parts(items):
    split = items.split(lambda item: ({"text": each} for each in item["text"].split("|")))
    return file.map(pinfold.agent("route").map(split))


@pinfold.flow
def customers(items):
    grouped = pinfold.agent("route").map(items).group("customer")
    return grouped.with_output(lambda x: {"queues": [m["output"]["queue"] for m in x["members"]]})
"""
_TOOL = """
import sys


def tier(customer: str) -> str:
    sys.modules["pinfold_test_world"].lookups.append(customer)
    # In one process, the first bundle's module stays imported.
    edited = sys.modules["pinfold_test_world"].tool_edited()
    return "gold" if customer in ("c1", "c2" if edited else "c1") else "plain"
"""
_PROMPT = """## Task
Article: {%% for doc in retrieved %%}{{ doc.queue }}{%% endfor %%}. Tier: {{ tools.tier }}.

## Gold
%s
"""


class World:
    """What the actions have done, and every step that it took."""

    def __init__(self):
        self.effects, self.log, self.lookups, self.fails = {}, [], [], lambda *_: False

    def do(self, action, key, value):
        self._note("do", action, key)
        assert (action, key) not in self.effects
        self.effects[action, key] = value

    def undo(self, action, key):
        self._note("undo", action, key)
        del self.effects[action, key]

    def _note(self, *step):
        if self.fails(*step):
            raise ConnectionError("the desk is down")
        self.log.append(step)


def answer(request):
    if "down" in request.text:
        return Fail(500)
    if "Write" in request.system:
        return {"text": "Dear customer" if "warmly" in request.system else "Hello"}
    if "Hurry" in request.system or (request.body["model"] == "next" and "now" in request.text):
        return {"queue": "urgent"}
    return {"queue": re.search(r"Article: (\w*)", request.system)[1] or "accounts"}


def ticket(text, customer="c0", amount=10):
    return {"text": text, "customer": customer, "amount": amount}


class Desk(Ledgers):
    def __init__(self, folder, endpoint):
        self._home, self._world = folder, SimpleNamespace()
        sys.modules["pinfold_test_world"] = self._world
        self.bundle = cache(self._bundle)
        super().__init__(folder, endpoint)
        self.callback(sys.modules.pop, "pinfold_test_world")

    def _prepare(self):
        root = self.folder / "project"
        shutil.copytree(REPOSITORY / "src/pinfold/templates/minimal", root)
        for name in "artifacts", "evals", "flows/classify.py":
            shutil.rmtree(root / name) if (root / name).is_dir() else (root / name).unlink()
        project = self.project = Project(root)
        project.git("init", "-q")
        project.write(".dvc/config", "")
        project.edit("dvc.yaml", "      - requirements.lock\n", "      - build/indexes\n")
        project.edit("dvc.yaml", "classify.params", "desk.params")
        project.edit("dvc.yaml", "stages:\n", building.INDEX_STAGE)
        project.write("flows/desk.py", _FLOW)
        project.write("artifacts/indexes/articles.yaml", "source: data/examples.csv\n")
        route = {"instructions": "route", "sees": ["text", "customer"], "policy": "desk"}
        route |= {"message": "{{ item.text }}", "output": "flows.desk:Route"}
        route["retrieve"] = {"index": "articles", "query": "{{ item.text }}", "k": 1}
        self._route = route
        lookup = {"tool": "tasks.tiers:tier", "arguments": {"customer": "{{ item.customer }}"}}
        reply = {"instructions": "reply", "sees": ["text"], "policy": "replies"}
        route["lookups"], reply["output"] = {"tier": lookup}, "flows.desk:Reply"
        project.write("artifacts/agents/reply.yaml", json.dumps(reply))

    def _bundle(self, changes):
        """`article` sends parcels to refunds, `gold` hurries gold customers, and `tool` makes c2
        one of those. `tone` changes the replies, `rule` rejects the queue `accounts`, `limit`
        stops large refunds, and `model` is one that hurries a text with "now". `language`
        needs a column that no ticket has, and `strict` fails a run that rejects over 30%.
        `swap` looks customers up with another module's tool.
        """
        project, has = self.project, changes.split().__contains__
        queues = ["refunds", "refunds" if has("article") else "shipping", "accounts", "accounts"]
        rows = (f"{topic},{topic},{queue}\n" for topic, queue in zip(TOPICS, queues, strict=True))
        project.write("data/examples.csv", "".join(["id,text,queue\n", *rows]))
        sees = {"sees": self._route["sees"] + ["language"] * has("language")}
        project.write("tasks/tiers2.py", "def tier(customer: str) -> str:\n    return 'gold'\n")
        if has("swap"):
            sees["lookups"] = {
                "tier": self._route["lookups"]["tier"] | {"tool": "tasks.tiers2:tier"}
            }
        project.write("artifacts/agents/route.yaml", json.dumps(self._route | sees))
        gold = "{% if tools.tier == 'gold' %}Hurry.{% endif %}" * has("gold")
        project.write("artifacts/prompts/route.md", _PROMPT % gold)
        project.write("artifacts/prompts/reply.md", f"Write {'warmly' * has('tone')}.")
        project.write("tasks/tiers.py", _TOOL + "# Edited.\n" * has("tool"))
        project.write("params.yaml", f"desk: {{params: {{limit: {50 if has('limit') else 500}}}}}")
        actions = {name: {"max_per_run": 99} for name in ("file", "pay", "mail")}
        policy = {"repairs": 0, "max_not_accepted": 1, "actions": actions}
        project.write("artifacts/policies/replies.yaml", json.dumps(policy))
        policy |= {"tools": ["tier"], "rules": {"open": "output.queue != 'accounts'"}}
        policy["rules"] = policy["rules"] if has("rule") else {}
        policy["max_not_accepted"] = 0.3 if has("strict") else 1
        project.write("artifacts/policies/desk.yaml", json.dumps(policy))
        name = "next" if has("model") else "scripted"
        project.point_at(self.endpoint, name=name, price={"input": 1000, "output": 1000})
        return self._build(f"bundle {changes}", self._home)

    def reset(self, folder):
        super().reset(folder)
        self.world, self.endpoint.script = World(), answer
        vars(self._world).update(
            do=lambda *step: self.world.do(*step),
            undo=lambda *step: self.world.undo(*step),
            lookups=self.world.lookups,
            tool_edited=lambda: "Edited" in (code.active_root() / "tasks/tiers.py").read_text(),
        )
        return self

    def release(self, changes="", flow="desk", kind="promote"):
        bundle, origin = self.bundle(changes).bundle, Origin(None, dirty=False)
        seen = channels.head(self.store, flow, "production")
        with transfer.publishing(bundle, self.store, None):
            arguments = flow, "production", seen, kind, bundle.id, origin, None, ReleaseEvidence()
            moves.move_channel(self.store, *arguments)
        self.live, self.flow = self.bundle(changes), flow

    def night(self, rows, output=TABLE, only=None, at=None, plan=(), **settings):
        source = rows if isinstance(rows, str) else str(self.table(rows))
        given = SETTINGS.model_dump(exclude_unset=True) | {"input": source, "output": output}
        arguments = self.store, self.live, self.flow, given | settings, self.scratch()
        job = planner.new_job(*arguments, actions=True, only=inputs.Selection(**only or {}), at=at)
        job = replace(job, plan=job.plan.model_copy(update=dict(plan)))
        delivery.deliver(job, self.launch(job).end, job.settings.output)
        return runs.load(self.store, job.plan.run_id)

    def launch(self, job):
        with attempts.prepare(job) as runner:
            return runner.attempt()

    @property
    def releases(self):
        return channels.history(self.store, self.flow, "production")

    def plan(self, changes, *, since=None, sample=None, fields=(), causes=True):
        bundle = self.bundle(changes).bundle
        items = CurrentItems(self.store, self.releases, bundle.id, since)
        spec = sample and SampleSpec(sample, 1, fields, SETTINGS)
        return planning.plan(
            self.store, self.releases[-1], bundle, items, sample=spec, causes=causes
        )

    def restate_plan(self, *, since=None, undoes=True):
        items = CurrentItems(self.store, self.releases, self.live.bundle.id, since, unfinished=True)
        return RestatePlan(self.store, self.releases, self.live, items, undoes=undoes)

    def restate(self, plan=None, launch=None, **options):
        """The report, with the endpoint's requests and the world's log cleared beforehand."""
        self.endpoint.requests.clear()
        self.world.log.clear()
        return Restater(plan or self.restate_plan(**options), {}).apply(launch or self.launch)

    def rows(self, *columns):
        """The output table, by id."""
        query = f"SELECT id, {', '.join(columns or ['status', 'output'])} FROM tickets"
        with closing(sqlite3.connect(os.environ["DW"].removeprefix("sqlite:///"))) as database:
            return {row[0]: row[1] if len(row) == 2 else row[1:] for row in database.execute(query)}
