"""One agent, answering in this process: the whole path of an item, without DVC or Prefect."""

import asyncio
import json
from types import SimpleNamespace
from typing import Literal
from unittest import mock

from pydantic import BaseModel, ConfigDict

from pinfold import retrieval
from pinfold.actions.context import ActionContext
from pinfold.actions.runner import ActionRunner
from pinfold.agents import validation
from pinfold.agents.adapters.functions import FunctionAgent
from pinfold.agents.agent import Agent
from pinfold.agents.budgets import Spending
from pinfold.agents.invocation import Invocation
from pinfold.agents.spec_loop import SpecLoop
from pinfold.artifacts.catalog import Catalog, embedder_pointer, path_of
from pinfold.items import Item
from pinfold.models.client import Connections, ModelClient
from pinfold.recording import scope
from pinfold.recording.tape import Recorder, Tape
from pinfold.secrets import Secrets
from pinfold.specs import RunSettings
from pinfold.store import Address, Store
from pinfold.store.fencing import Fence

GOOD = {"label": "positive"}


class Sentiment(BaseModel):
    model_config = ConfigDict(extra="forbid")

    label: Literal["positive", "negative", "neutral"]


def in_turn(*replies):
    """A script that gives these replies one after another, and then the last for good."""
    left = list(replies)
    return lambda request: left.pop(0) if len(left) > 1 else left[0]


def rules(outcome):
    return [each.rule for each in outcome.violations]


def _reference(thing):
    return f"{thing.__module__}:{thing.__name__}"


def action_runner(store, run="run", attempt=1, channel=None):
    """For an attempt that nothing has fenced, of a run that need not be in the store."""
    context, fence = ActionContext(run, "flow", "bundle", channel), mock.Mock(Fence)
    return ActionRunner(store, context, attempt, Secrets({}), fence)


class Bench:
    """Other keywords are the agent spec's. A function or class stands for its reference."""

    def __init__(
        self, root, endpoint, *, policy=(), pointer=(), prompt="Go.", docs=(), files=(), **spec
    ):
        """`files` are more of the project's files, by path."""
        self.root, self.endpoint, self.calls = root, endpoint, []
        pointer = {"provider": "openai", "name": "scripted", **dict(pointer)}
        path = "/v1" if pointer["provider"] == "openai" else ""
        self._write(path_of("model", "default"), {"base_url": endpoint.url + path} | pointer)
        self._write(path_of("policy", "it"), dict(policy))
        self._write(path_of("prompt", "it"), prompt)
        usual = {"instructions": "it", "policy": "it", "sees": ["text"], "output": Sentiment}
        self._write(path_of("agent", "it"), usual | spec)
        if docs:
            self._write("docs.jsonl", "".join(f"{json.dumps(each)}\n" for each in docs))
            self._write(path_of("index-spec", "docs"), {"source": "docs.jsonl"})
        for path, content in dict(files).items():
            self._write(path, content)
        self.catalog = Catalog.read(root)
        for name, index in self.catalog.indexes.items():
            (root / path_of("index", name)).parent.mkdir(parents=True, exist_ok=True)
            target, embedder = root / path_of("index", name), embedder_pointer(root, name)
            self.built = retrieval.build(index, root, target, pointer=embedder)
        for path, content in validation.freeze_schemas(
            [Agent(root, self.catalog, "it", {})]
        ).items():
            self._write(path, content.decode())
        self.agent = Agent(root, self.catalog, "it", {})
        validation.check(self.agent, {"it": self.agent}, self.catalog, {})

    def _write(self, path, content):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content, default=_reference)
        (self.root / path).write_text(text)

    def ask(self, *replies, item=None, **settings):
        """The outcome of one item, to which the model gives these replies."""
        self.endpoint.requests.clear()
        if replies:
            self.endpoint.script = in_turn(*replies)
        return self.ask_each([item or {"text": "Lovely."}], **settings)[0]

    def ask_each(self, items, *, together=False, **settings):
        connections = Connections()
        models = ModelClient(RunSettings(**settings), self.catalog.pointers, connections)
        # Reading the certificates, which plain HTTP never needs, would be most of a test's time.
        with mock.patch("ssl.SSLContext.load_verify_locations"):
            for pointer in self.catalog.pointers.values():
                connections.connect(pointer, "default.yaml:1")
        self.calls, self._items = [], items
        recorder = Recorder(self.calls.append, Secrets.from_env([self.agent.pointer]))
        return asyncio.run(self._answer(models, [], recorder, together))

    def replay(self):
        """The last items again, from their recording alone."""
        return asyncio.run(self._answer(None, self.calls, None, together=False))

    async def _answer(self, models, recorded, recorder, together):
        store = Store(Address(str(self.root / "store")))
        actions = action_runner(store)
        run = SimpleNamespace(models=models, actions=actions, spending=Spending(), batching=None)

        async def one(number, fields):
            own = [call for call in recorded if call.item == str(number)]
            tape = Tape("it", str(number), own, recorder, seconds=self.agent.policy.limits.seconds)
            with scope.enter(tape=tape):
                loop = FunctionAgent if self.agent.function else SpecLoop
                outcome = await Invocation(self.agent, tape, run).outcome(
                    Item(str(number), fields), loop
                )
            tape.check()
            return outcome

        work = [one(*each) for each in enumerate(self._items, 1)]
        return await asyncio.gather(*work) if together else [await each for each in work]
