"""Refunds, of which those over 100 wait for a person. Runs stay in this process.

The model refunds the number in a text. The agent `clerk` answers with it, and the flow pays. The
agent `teller` asks for the actions `transfer` and `notify` as tools.
"""

import json
import re
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

from harness.endpoint import Say
from harness.ledgers import SETTINGS, Ledgers
from harness.projects import REPOSITORY, Project
from pinfold.bundles import transfer
from pinfold.bundles.workspace import Origin
from pinfold.engine import attempts, planner
from pinfold.flows import waiting
from pinfold.history import approvals, cases
from pinfold.history.current_items import CurrentItems
from pinfold.prefect_api import events
from pinfold.records.releases import ReleaseEvidence
from pinfold.releases import moves
from pinfold.releases.restate.planning import RestatePlan
from pinfold.releases.restate.restater import Restater
from pinfold.store import channels, runs

FLOWS = """
import sys

from pydantic import BaseModel, Field

import pinfold

BANK = sys.modules.get("pinfold_test_bank")


class Refund(BaseModel):
    amount: float = Field(le=10_000)
    method: str = "card"


def balance(text: str) -> float:
    return 2000.0


def in_whole_units(draft):
    draft.correct("amount", float(round(draft.output["amount"])))


@pinfold.action(key=lambda item: item.id, undo=lambda item: BANK.undo(item.output["amount"]))
def pay(item):
    BANK.do("pay", item.id, item.output["amount"])


@pinfold.action(key=lambda to, amount: to, irreversible=True)
def transfer(to: str, amount: float):
    BANK.do("transfer", to, amount)


@pinfold.action(key=lambda to: to, irreversible=True)
def notify(to: str):
    BANK.do("notify", to, None)


@pinfold.flow
def refunds(items):
    answered = pinfold.agent("clerk").map(items)
    return pay.map(answered, where=lambda item: item.output["method"] != "voucher")


@pinfold.flow
def aside(items):
    answered = pinfold.agent("clerk").map(items)
    noted = answered.with_field("note", lambda item: "seen")
    pay.map(answered)
    return noted


@pinfold.flow
def twice(items):
    answered = pinfold.agent("clerk").map(items)
    pay.map(answered)
    return answered.with_output(lambda item: {"paid": item.output["amount"]})


@pinfold.flow
def tools(items):
    return pinfold.agent("teller").map(items)


@pinfold.flow
def escalated(items):
    first = pinfold.agent("teller").map(items)
    return first.merge(pinfold.agent("teller").map(first.rejected))


@pinfold.flow
def totals(items):
    parts = items.split(lambda item: ({"text": each} for each in item["text"].split("|")))
    joined = pinfold.agent("clerk").map(parts).join("parts")
    total = lambda item: {"amount": sum(each["amount"] for each in item["parts"])}
    return pay.map(joined.with_output(total, schema=Refund, policy="totals"))
"""
_PAY = {"pay": {"max_per_run": 99, "approve": "output.amount > 100.0 || item.flagged"}}
POLICIES = {
    "clerk": {
        "tools": ["balance"],
        "checks": {"whole": "flows.refunds:in_whole_units"},
        "rules": {"positive": "output.amount > 0.0", "covered": "output.amount <= tools.balance"},
        "actions": _PAY,
    },
    "totals": {"rules": {"positive": "output.amount > 0.0"}, "actions": _PAY},
    "teller": {
        "tool_rules": {"transfer": {"positive": "arguments.amount > 0.0"}},
        "rules": {
            "told": "calls.all(c, c.tool != 'transfer' || c.arguments.amount == output.amount)"
        },
        "actions": {
            "transfer": {"max_per_run": 99, "approve": "arguments.amount > 100.0"},
            "notify": {"max_per_run": 99},
        },
    },
}


def answer(request):
    amount = float(re.search(r"\d+", request.text)[0])
    if "transfer" in request.tools and not request.results:
        to = request.text.split()[0]
        return Say(calls=[("notify", {"to": to}), ("transfer", {"to": to, "amount": amount})])
    return {"amount": amount}


def write_project(project):
    for name in "artifacts/agents", "artifacts/policies", "artifacts/prompts", "evals":
        shutil.rmtree(project.root / name)
    (project.root / "flows/classify.py").unlink()
    project.write("params.yaml", "{}")
    project.edit("dvc.yaml", "    params:\n      - classify.params\n", "")
    project.write("flows/refunds.py", FLOWS)
    project.write("artifacts/prompts/refund.md", "Refund it.")
    lookup = {"tool": "flows.refunds:balance", "arguments": {"text": "{{ item.text }}"}}
    own = {
        "clerk": {
            "lookups": {"balance": lookup},
            "choices": {"method": "{{ ['card', 'voucher'] }}"},
        },
        "teller": {"tools": ["flows.refunds:transfer", "flows.refunds:notify"]},
    }
    for name, keys in own.items():
        spec = {"instructions": "refund", "sees": ["text"], "output": "flows.refunds:Refund"}
        project.write(f"artifacts/agents/{name}.yaml", json.dumps(spec | keys | {"policy": name}))
    for name, policy in POLICIES.items():
        project.write(f"artifacts/policies/{name}.yaml", json.dumps(policy))


class Refunds(Ledgers):
    """`good` is the bundle that runs, and `older` one to roll back to."""

    def _prepare(self):
        self.bank = sys.modules["pinfold_test_bank"] = SimpleNamespace()
        self.callback(sys.modules.pop, "pinfold_test_bank")
        shutil.copytree(
            REPOSITORY / "src/pinfold/templates/minimal", root := self.folder / "project"
        )
        project = self.project = Project(root)
        project.git("init", "-q")
        project.write(".dvc/config", "")
        project.edit("dvc.yaml", "      - requirements.lock\n", "")
        write_project(project)
        project.point_at(self.endpoint)
        self.good = self._build("good")
        project.write("artifacts/prompts/refund.md", "Pay it back.")
        self.older = self._build("older")

    def reset(self, folder, monkeypatch):
        super().reset(folder)
        self.endpoint.script, self.done, self.undone, self.events = answer, [], [], []
        self.bank.do, self.bank.undo = lambda *effect: self.done.append(effect), self.undone.append
        monkeypatch.setattr(events, "emit", lambda *event: not self.events.append(event))
        monkeypatch.setattr(events, "has_server", lambda: False)
        monkeypatch.setattr("pinfold.prefect_api.waiting.wake", lambda run: True)
        return self

    def start(self, flow, texts, *, actions=True, **settings):
        """A row that is only its text is not flagged."""
        rows = {
            key: row if isinstance(row, dict) else {"text": f"{key} wants {row}", "flagged": False}
            for key, row in texts.items()
        }
        given = (
            SETTINGS.model_dump(exclude_unset=True) | {"input": str(self.table(rows))} | settings
        )
        arguments = self.store, self.good, flow, given, self.scratch()
        self.job = planner.new_job(*arguments, actions=actions)
        return self.resume()

    def resume(self):
        with attempts.prepare(self.job) as runner:
            waiting.drive(self.job, runner.attempt, wait=False)
        return self.stored

    @property
    def stored(self):
        return runs.load(self.store, self.job.plan.run_id)

    @property
    def results(self):
        return {line["id"]: line for line in cases.stored_lines(self.stored, self.scratch())}

    @property
    def pending(self):
        return {each.item: each for each in approvals.list_requests(self.stored).pending}

    def decide(self, item=None, *, deny=False, reason=None, **changes):
        choice = approvals.DecisionRequest(item, frozenset(), deny, changes, reason)
        return approvals.Ballot(self.stored, choice).cast()

    def replays(self):
        """Whether it gives its own bytes, with no model and no effect."""
        before = len(self.endpoint.requests), len(self.done)
        job = replace(planner.replay_job(self.stored, {}, self.scratch()), bundle=self.good.bundle)
        with attempts.prepare(job) as runner:
            result = runner.attempt()
        assert not result.divergence, result.divergence
        assert before == (len(self.endpoint.requests), len(self.done))
        return result.end.results == self.stored.end.results

    def release(self, pinned, kind="promote", flow="refunds"):
        seen, origin = channels.head(self.store, flow, "production"), Origin(None, dirty=False)
        with transfer.publishing(pinned.bundle, self.store, None):
            arguments = flow, "production", seen, kind, pinned.bundle.id, origin, "it overpays"
            moves.move_channel(self.store, *arguments, ReleaseEvidence())

    def restate(self, live):
        def launch(job):
            with attempts.prepare(job) as runner:
                return runner.attempt()

        releases = channels.history(self.store, "refunds", "production")
        items = CurrentItems(self.store, releases, live.bundle.id, None, unfinished=True)
        return Restater(RestatePlan(self.store, releases, live, items, undoes=True), {}).apply(
            launch
        )
