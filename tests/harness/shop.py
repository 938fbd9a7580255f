"""The minimal project with two actions, in a world that shows an effect that happened twice."""

import random
import re
from collections import Counter

from harness.endpoint import Say

PROMPT = "artifacts/prompts/classify.md"

_ACTIONS = """
import secrets
import time
from pathlib import Path

import pinfold

WORLD = Path({world!r})


def happen(action, key, label=""):
    time.sleep(0.02)
    run = pinfold.context().run_id
    (WORLD / f"{{action}}.{{key}}.{{run}}.{{label}}.{{secrets.token_hex()}}").touch()
    time.sleep(0.01)


def effects(action, key):
    return list(WORLD.glob(f"{{action}}.{{key}}.*"))


@pinfold.action(
    key=lambda item: item.id,
    undo=lambda item: effects("ship", item.id)[0].unlink(),
    check=lambda item: bool(effects("ship", item.id)),
)
def ship(item: pinfold.Item) -> None:
    happen("ship", item.id, item.output["label"])


@pinfold.action(key=lambda order: order, undo=lambda order: effects("refund", order)[0].unlink())
def refund(order: str) -> None:
    "The model asks for this one, and nothing can check it."
    happen("refund", order)
"""

_FLOW = """
import pinfold
from tasks.shop import ship


@pinfold.flow
def classify(items: pinfold.Items) -> pinfold.Results:
    labelled = pinfold.agent("classify").map(items)
    ship.map(labelled)
    return labelled
"""


def script(request):
    """It refunds each order whose number ends in 0, and never repeats a label on purpose."""
    if request.text.endswith("0") and not request.turn:
        return Say(calls=[("refund", {"order": request.text})])
    return {"label": random.choice(["positive", "negative", "neutral"])}


def effects_of(orders):
    """What a whole run on these orders leaves in the world."""
    refunded = [each for each in orders if each % 10 == 0]
    return {("ship", str(each)) for each in orders} | {("refund", str(each)) for each in refunded}


class Shop:
    def __init__(self, project, world):
        self.project, self.world = project, world
        world.mkdir()
        project.write("tasks/shop.py", _ACTIONS.format(world=str(world)))
        project.write("flows/classify.py", _FLOW)
        project.append("artifacts/agents/classify.yaml", "tools: [tasks.shop:refund]\n")
        project.write(
            "artifacts/policies/classify.yaml",
            "{max_not_accepted: 0, actions: {ship: {max_per_run: 99}, refund: {max_per_run: 99}}}",
        )

    def version(self, number):
        self.project.write(PROMPT, f"Label the order. This is version {number}.")
        return self.project.freeze()

    def orders(self, numbers):
        """The path of an input, which lies outside the project."""
        path = self.world.with_name("orders.csv")
        path.write_text("id,text\n" + "".join(f"{each},{each}\n" for each in numbers))
        return path

    def effects(self):
        """Those in force, each of which is there once."""
        found = Counter(tuple(path.name.split(".")[:2]) for path in self.world.iterdir())
        assert not [each for each, times in found.items() if times > 1], "it took effect twice"
        return set(found)

    def shipments(self):
        """By order: the run that shipped it, and with which label."""
        parts = (path.name.split(".") for path in self.world.glob("ship.*"))
        return {key: (run_id, label) for _, key, run_id, label, _ in parts}

    def when_prefect_answers(self, *command):
        """Its server answers 503 while its SQLite is busy, as it is with several races at once."""
        for _ in range(10):
            done = self.project.pinfold(*command, status=None)
            if done.status != 4 or "Prefect could not run the flow" not in done.stderr:
                break
        return done

    def until_done(self, *command):
        """As the person on call would: look up what is in doubt, and go on. Returns how many."""
        settled = 0
        for _ in range(10):
            done = self.when_prefect_answers(*command, "--json")
            if not done.status:
                return settled
            doubts = set(re.findall(r"pinfold settle (\w+) (\w+)", done.stdout))
            assert doubts, f"it does not go on: {done.stdout}\n{done.stderr}"
            for action, key in doubts:
                assert action == "refund", "an action that can be checked is in doubt"
                word = "--in-effect" if (action, key) in self.effects() else "--not-in-effect"
                self.project.pinfold("settle", action, key, word)
            settled += len(doubts)
        raise AssertionError("it never came to an end")
