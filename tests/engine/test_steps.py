"""Agents, actions and fields are one kind of step: selected, executed, and joined back by id."""

import random

from pinfold.engine.executor import ItemResult
from pinfold.engine.steps.base import _join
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


@pinfold.tool
def look_up(query: str) -> bool:
    return True


def size(item):
    if item["text"] == "hangs" and look_up(os.environ.get("QUERY", "")) and not REPLAYING:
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
        "flows/classify.py:22: SystemExit: 3",
        None,
    ]
    project.pinfold("replay", "latest", "--out", "again.jsonl", env={"REPLAYING": "1"})
    assert project.read("again.jsonl") == project.read("live.jsonl")
    strayed = project.json("replay", "latest", env={"QUERY": "another"}, status=1)["divergence"]
    assert (strayed["item"], strayed["reason"]) == ("2", 'the tool call "look_up" differs')


SUBMITS = """
import prefect
from prefect.task_runners import ThreadPoolTaskRunner

import pinfold


@prefect.task
def size(text):
    return len(text)


@pinfold.flow(task_runner=ThreadPoolTaskRunner(max_workers=1))
def classify(items):
    sized = items.with_field("size", lambda item: size.submit(item["text"]).result(), seconds=20)
    return pinfold.agent("classify").map(sized)
"""


def test_a_step_leaves_the_flows_own_thread_pool_to_the_tasks_that_a_field_submits(project):
    project.write("flows/classify.py", SUBMITS)
    assert project.freeze().json("run")["counts"]["accepted"] == 5
