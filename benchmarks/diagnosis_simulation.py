"""Simulate how often paired trials blame a new bundle. Exits 1 if a target is missed."""

import random
import statistics
import sys

from pinfold.stats.paired import PairedSignTest

RUNS = 10_000
# The pass rates of the new and the old bundle, and the most pairs to try.
SCENARIOS = (
    (0.5, 0.5, 40),
    (0.5, 0.5, 400),
    (0.9, 0.9, 400),
    (0.0, 1.0, 40),
    (0.1, 0.9, 40),
    (0.5, 0.95, 40),
    (0.6, 0.9, 100),
)


def diagnose(new: float, old: float, pairs: int, chance: random.Random) -> PairedSignTest:
    sign_test = PairedSignTest()
    while not sign_test.worse and sign_test.pairs < pairs:
        sign_test.add(chance.random() < new, chance.random() < old)
    return sign_test


def main() -> int:
    print("| new | old | most pairs | blamed | mean pairs to blame | target |")
    print("|--:|--:|--:|--:|--:|---|")
    met = True
    for new, old, pairs in SCENARIOS:
        chance = random.Random(f"{new} {old} {pairs}")
        runs = (diagnose(new, old, pairs, chance) for _ in range(RUNS))
        blamed = [sign_test.pairs for sign_test in runs if sign_test.worse]
        share, needed = len(blamed) / RUNS, statistics.fmean(blamed)
        target = ""
        if new == old:
            target, met = "at most 1% blamed", met and share <= 0.01
        elif old - new == 1:
            target, met = "at most 8 pairs", met and needed <= 8
        print(f"| {new} | {old} | {pairs} | {share:.2%} | {needed:.1f} | {target} |", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
