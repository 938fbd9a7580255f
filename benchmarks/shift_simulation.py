"""Simulate the watcher's check of output shares. Exits 1 if a target is missed.

The counts go through the watcher's own suspicion and verdict. Only the model is simulated.
"""

import argparse
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

from pinfold.experiments.shifts import suspicion, verdict
from pinfold.experiments.shifts.verdict import MAX_CONTROLS, MAX_PAIRS, WAVE_SIZE, FreshPair
from pinfold.history.shares import CaseShares, FieldShares, RunShares, StepField, pooled
from pinfold.records.diagnoses import ShiftEvidence

FIELD = StepField("classify", "label")
MAX_SHIFT = 0.1


class Item(NamedTuple):
    label: int
    luck: float
    """Which items a fault hits is a property of the item, and the same each time it is asked."""


@dataclass(frozen=True)
class Scenario:
    """The label 0 is the one that moves. The others share the rest evenly."""

    title: str
    labels: int = 5
    noise: float = 0.0
    """The chance of a label at random, in each answer."""
    mix_before: float = 0.01
    mix_now: float = 0.01
    release: float = 0.0
    """The share of all items that the live bundle turns from another label into 0."""
    scatters: bool = False
    """It turns them into any of the first half of the labels instead."""
    drift: float = 0.0
    """The same, for a model that has changed under both bundles."""
    history: int = 1000
    runs: int = 1
    items: int = 200
    target: tuple[str, Callable[[Counter[str], int], bool]] | None = None


BLAMED = "95% rolled back", lambda seen, runs: seen["rolled back"] >= 0.95 * runs
SPARED = "at most 1% rolled back", lambda seen, runs: seen["rolled back"] <= 0.01 * runs
BAD = Scenario("release: 1% to 45%", release=0.44, target=BLAMED)
MOVED = Scenario("input: 1% to 45%", mix_now=0.45, target=SPARED)
SAME = Scenario("nothing: 20% noise, for 30 runs", noise=0.2, runs=30, target=SPARED)
SCENARIOS = (
    BAD,
    replace(BAD, title="release: the same, 20% noise", noise=0.2),
    replace(BAD, title="release: the same, 77 labels, 20% noise", labels=77, noise=0.2),
    replace(BAD, title="release: the same, no earlier run", history=0),
    replace(BAD, title="release: the same, in 40 runs of 5", runs=40, items=5),
    Scenario("release: 1% to 21%", release=0.2),
    Scenario("release: 1% to 21%, a run of 1,000", release=0.2, items=1000),
    Scenario("release: 1% to 11%, a run of 1,000", release=0.1, items=1000, target=SPARED),
    Scenario("release: 39 of 77 labels each lose 60%", 77, release=0.6, scatters=True),
    MOVED,
    replace(MOVED, title="input: the same, 20% noise", noise=0.2),
    replace(MOVED, title="input: the same, 50% noise", noise=0.5),
    replace(MOVED, title="input: the same, 77 labels, 20% noise", labels=77, noise=0.2),
    replace(MOVED, title="input: the same, 20% noise, for 30 runs", noise=0.2, runs=30),
    Scenario("model: 1% to 45%, 20% noise", noise=0.2, drift=0.44, target=SPARED),
    SAME,
    replace(SAME, title="nothing: the same, 77 labels", labels=77),
    replace(SAME, title="nothing: the same, no earlier run", history=0),
)
OUTCOMES = ("rolled back", "release", "input", "environment", "undecided", "no alarm")


class World:
    def __init__(self, scenario: Scenario, chance: random.Random) -> None:
        self.scenario, self.chance, self.calls = scenario, chance, 0
        self.recorded: dict[str, list[tuple[Item, CaseShares]]] = {}
        self.tried: list[str] = []
        self.baseline: list[str] = []

    def answer(self, item: Item, *, live: bool, now: bool = True) -> CaseShares:
        scenario, label = self.scenario, item.label
        turned = (scenario.release * live + scenario.drift * now) / (1 - scenario.mix_before)
        if item.luck < turned:
            label = label % (scenario.labels // 2) if scenario.scatters else 0
        if self.chance.random() < scenario.noise:
            label = self.chance.randrange(scenario.labels)
        return {FIELD: [[str(label)]]}

    def run(self, items: int, *, live: bool) -> RunShares:
        scenario, draw, run_id = self.scenario, self.chance.random, str(len(self.recorded))
        mix = scenario.mix_now if live else scenario.mix_before
        labels = (
            0 if draw() < mix else self.chance.randrange(1, scenario.labels) for _ in range(items)
        )
        drawn = [Item(label, draw()) for label in labels]
        self.recorded[run_id] = [(each, self.answer(each, live=live, now=live)) for each in drawn]
        counts = dict.fromkeys(map(str, range(scenario.labels)), 0)
        counts |= Counter(answer[FIELD][0][0] for _, answer in self.recorded[run_id])
        field = FieldShares(**FIELD._asdict(), outputs=items, counts=counts)
        started = datetime.now(UTC)
        return RunShares(
            run_id=run_id, bundle_id="", started_at=started, items=items, fields=[field]
        )

    def _waves(self, runs: Sequence[str], most: int) -> Iterator[list[tuple[Item, CaseShares]]]:
        cases = [case for run_id in runs for case in self.recorded[run_id]]
        drawn = self.chance.sample(cases, min(most, len(cases)))
        return (drawn[first : first + WAVE_SIZE] for first in range(0, len(drawn), WAVE_SIZE))

    def pairs(self) -> Iterator[list[FreshPair]]:
        for wave in self._waves(self.tried, MAX_PAIRS):
            self.calls += 2 * len(wave)
            yield [
                FreshPair(self.answer(item, live=True), self.answer(item, live=False), recorded)
                for item, recorded in wave
            ]

    def controls(self) -> Iterator[list[tuple[CaseShares, CaseShares]]]:
        for wave in self._waves(self.baseline, MAX_CONTROLS):
            self.calls += len(wave)
            yield [(self.answer(item, live=False), recorded) for item, recorded in wave]


def watch(world: World) -> str:
    """A round after each run. Gives the gravest outcome of them all."""
    scenario = world.scenario
    before = [world.run(scenario.history, live=False)] if scenario.history else []
    made: list[RunShares] = []
    earlier: list[ShiftEvidence] = []
    seen = {"no alarm"}
    for _ in range(scenario.runs):
        made.append(world.run(scenario.items, live=True))
        fields = pooled(each for run in before for each in run.fields)
        if found := suspicion.find(suspicion.Baseline(fields, {FIELD: MAX_SHIFT}), made, earlier):
            world.tried = [run.run_id for run in found.window.runs]
            world.baseline = [run.run_id for run in before]
            judged = verdict.judge(found, world)
            earlier.append(judged.evidence("production", 2, found))
            if earlier[-1].breaks_limit:
                return "rolled back"
            if judged.verdict == "unchanged":
                before += found.window.runs if judged.state == "settled" else []
            else:
                seen.add(judged.verdict if judged.verdict in OUTCOMES else "undecided")
    return next(each for each in OUTCOMES if each in seen)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500, help="a row of many runs has a fifth")
    parser.add_argument("--only", default="", help="the rows whose title has this text")
    options, met = parser.parse_args(), True
    print(f"| what changes | {' | '.join(OUTCOMES)} | mean calls | target |")
    print(f"|---|{'--:|' * (len(OUTCOMES) + 1)}---|")
    for number, scenario in enumerate(SCENARIOS):
        if options.only not in scenario.title:
            continue
        runs = options.runs if scenario.runs == 1 else max(options.runs // 5, 1)
        seen, calls = Counter[str](), 0
        for seed in range(runs):
            seen[watch(world := World(scenario, random.Random(f"{number} {seed}")))] += 1
            calls += world.calls
        text, holds = scenario.target or ("", lambda *_: True)
        met &= holds(seen, runs)
        shares = " | ".join(f"{seen[each] / runs:.1%}" for each in OUTCOMES)
        text += "" if holds(seen, runs) else ", missed"
        print(f"| {scenario.title} | {shares} | {calls / runs:.0f} | {text} |", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
