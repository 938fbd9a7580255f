"""The minimal project, made to use everything that a recording holds."""

import random
import time

from harness.endpoint import Fail, Say

TOOLS = """
import asyncio
import os
import random
import time

import pinfold


@pinfold.tool
def weather(city: str) -> dict:
    "Never the same twice, and finishing in any order."
    assert not os.environ.get("TOOLS_ARE_DOWN")
    time.sleep(random.random() / 200)
    if city == "Atlantis":
        raise ConnectionError(f"no station, try {random.random()}")
    if city == "Limbo":
        time.sleep(60)
    return {"city": city, "degrees": random.random(), "at": pinfold.now()}


@pinfold.tool
async def dice() -> float:
    assert not os.environ.get("TOOLS_ARE_DOWN")
    await asyncio.sleep(random.random() / 200)
    return random.random()
"""

FLOW = """
import prefect

import pinfold
from tasks.tools import weather


@prefect.task
def draw(number: int) -> float:
    return number + pinfold.random()


@pinfold.flow
def classify(items: pinfold.Items) -> pinfold.Results:
    drawn = draw.map(range(4)).result()
    note = f"{pinfold.now()} {drawn} {weather('Oslo')}"
    noted = items.with_field("note", lambda item: f"{note} {pinfold.random()}")
    return pinfold.agent("classify").map(noted)
"""


def make(project, endpoint, **pointer):
    project.point_at(endpoint, **pointer)
    project.write("tasks/tools.py", TOOLS)
    project.write("flows/classify.py", FLOW)
    project.edit("tasks/schemas.py", '"neutral"]', '"neutral"]\n    why: str')
    project.edit("artifacts/agents/classify.yaml", "[text]", "[text, note]")
    project.append(
        "artifacts/agents/classify.yaml",
        """
        message: "{{ item.text }}"
        tools: [tasks.tools:weather, tasks.tools:dice]
        """,
    )
    project.append("artifacts/prompts/classify.md", "{{ item.note }}")
    project.write(
        "artifacts/policies/classify.yaml",
        "{tools: [weather, dice], max_not_accepted: 1, limits: {seconds: 4, model_calls: 6}}",
    )
    return project.freeze()


def answer(request):
    """What it says holds all that the tools returned, so any slip in a replay changes the bytes."""
    why = f"{random.random()} {request.results} {request.system[-30:]}"
    return {"label": random.choice(["positive", "negative", "neutral"]), "why": why}


MOVES = {
    "parallel": lambda _: Say(calls=[("weather", {"city": "Rome"}), ("dice", {})] * 2),
    "repeat": lambda _: Say(calls=[("dice", {})]),
    "unknown": lambda _: Say("Let me see ☃\u2028", [("telepathy", {})]),
    "fumble": lambda _: Say(calls=[("weather", '{"city": ')]),
    "raise": lambda _: Say(calls=[("weather", {"city": "Atlantis"})] * 2 + [("dice", {})]),
    "hang": lambda _: Say(calls=[("weather", {"city": "Limbo"}), ("dice", {})]),
    "refuse": lambda _: Fail(400, message=f"no {random.random()}"),
    "wrong": lambda _: {"label": f"furious {random.random()}"},
    "prose": lambda _: f"I think {random.random()}",
    "cut": lambda _: Say('{"label": "posi', cut_off=True),
}


def script(request):
    """An item's text lists the model's moves. After the last, it answers."""
    time.sleep(random.random() / 200)
    moves = request.text.split()
    return (
        MOVES.get(moves[request.turn], answer)(request)
        if request.turn < len(moves)
        else answer(request)
    )
