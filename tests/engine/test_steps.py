"""Agents, actions and fields are one kind of step: selected, executed, and joined back by id."""

import random

from pinfold.engine.executor import ItemResult
from pinfold.engine.step import _join
from pinfold.items import ItemFile, ItemState


def test_results_in_any_order_are_joined_to_their_own_items_in_input_order(tmp_path):
    generator = random.Random(1)
    states = [ItemState(id=str(number), fields={}) for number in range(50)]
    chosen = [each for each in states if generator.random() < 0.6]
    results = [ItemResult(each.id, f"of {each.id}") for each in chosen]
    generator.shuffle(results)

    files = ItemFile.write(tmp_path / "all", states), ItemFile.write(tmp_path / "chosen", chosen)
    joined = [(state, result and result.outcome) for state, result in _join(*files, iter(results))]

    assert joined == [(each, f"of {each.id}" if each in chosen else None) for each in states]


FIELD = """
import os
import sys
import threading

import pinfold
from pinfold.recording import time_limit

time_limit.GRACE_SECONDS = 0
REPLAYING = "REPLAYING" in os.environ
TOGETHER = threading.Barrier(4, timeout=60)


def size(item):
    if item["text"] == "hangs" and not REPLAYING:
        threading.Event().wait()
    if item["text"] == "exits":
        sys.exit(3)
    return len(item["text"])


@pinfold.flow
def classify(items):
    met = items.with_field("met", lambda item: TOGETHER.wait() >= 0, seconds=None)
    return pinfold.agent("classify").map(met.with_field("size", size, seconds=2))
"""


def test_a_field_runs_concurrently_under_a_time_limit_that_replays_with_no_clock(project):
    project.write("flows/classify.py", FIELD)
    project.freeze().items(["fine", "hangs", "exits", "good"])

    run = project.json("run", "--out", "live.jsonl", status=1)

    assert [(step["name"], step["counts"]["accepted"]) for step in run["steps"]] == [
        ("met", 4),
        ("size", 2),
        ("classify", 2),
    ]
    assert [line["error"] for line in project.lines("live.jsonl")] == [
        None,
        "the limit of 2 seconds ran out in the field size",
        "flows/classify.py:17: SystemExit: 3",
        None,
    ]
    project.pinfold("replay", "latest", "--out", "again.jsonl", env={"REPLAYING": "1"})
    assert project.read("again.jsonl") == project.read("live.jsonl")
