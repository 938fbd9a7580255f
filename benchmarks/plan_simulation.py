"""How often the intervals of `plan --sample` hold the truth, under a model that is noisy.

Each of 1,000 affected items has a label, and a chance of its own of getting one at random. The
record is one draw from the current bundle. The candidate moves some of the items to one label.
"""

import random
import sys
from collections import Counter
from statistics import fmean

from pinfold.experiments import trials
from pinfold.experiments.impact import sampling

ITEMS, LABELS, REPEATS = 1000, "abcde", 400
TARGET = 0.95

# The mean noise under the current bundle and under the candidate, and the share that is moved.
SCENARIOS = [(0.1, 0.1, 0), (0.1, 0.1, 0.05), (0.1, 0.1, 0.4), (0.4, 0.4, 0.4), (0.05, 0.4, 0)]
SCENARIOS += [(0.4, 0.05, 0.05), (0.1, 0.1, 1)]


def chance(label, usual, noise):
    return (1 - noise) * (label == usual) + noise / len(LABELS)


def ask(draw, usual, noise):
    return draw.choice(LABELS) if draw.random() < noise else usual


def outcome(label):
    return {"item": frozenset([("label", label)])}


def once(seed, size, before, after, moved):
    """Whether the intervals of the count, and of the shift in `a`, held. And the count's width."""
    draw, items = random.Random(seed), []
    for _ in range(ITEMS):
        usual, shakiness = draw.choice(LABELS), draw.uniform(0, 2)
        current = usual, before * shakiness
        candidate = "a" if draw.random() < moved else usual, after * shakiness
        items.append((ask(draw, *current), current, candidate))
    changed = max(sum(chance(was, *old) - chance(was, *new) for was, old, new in items), 0)
    shift = fmean(chance("a", *new) - chance("a", *old) for _, old, new in items)
    answers = [
        sampling.SampledCase(outcome(was), outcome(ask(draw, *old)), outcome(ask(draw, *new)))
        for was, old, new in trials.sample(items, size, f"sample {seed}")
    ]
    low, high = sampling.changed(answers, ITEMS).interval
    # A value whose share did not move in the sample is not listed, and so has no interval.
    listed = [x.shift.interval for x in sampling.shifts(answers, Counter(), 1, 1) if x.value == "a"]
    return low <= changed <= high, [x <= shift <= y for x, y in listed], (high - low) / ITEMS


def main():
    print("| noise before | after | moved | sample | count covered | shift covered | width |")
    worst = 1
    for scenario in SCENARIOS:
        for size in 20, 100, 400:
            found = [once(f"{scenario} {size} {n}", size, *scenario) for n in range(REPEATS)]
            counts, shifts, widths = zip(*found, strict=True)
            rates = fmean(counts), fmean(each for listed in shifts for each in listed)
            worst = min(worst, *rates)
            cells = [*(f"{each:.0%}" for each in scenario), size, *(f"{x:.1%}" for x in rates)]
            print("|", " | ".join(map(str, [*cells, f"{fmean(widths):.0%}"])), "|", flush=True)
    print(f"The lowest coverage is {worst:.1%}; the target is {TARGET:.0%}")
    return worst < TARGET


if __name__ == "__main__":
    sys.exit(main())
