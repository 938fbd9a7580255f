"""Simulate the monitor at a healthy pass rate of 0.95. Exits 1 if a target is missed."""

import random
import statistics
import sys

from pinfold.stats.monitor import Monitor, healthy_rate

HEALTHY = 0.95
HEALTHY_ITEMS, DROPS = 3_000_000, 4_000
# Items seen before a drop: none, and enough for the evidence to settle.
LEAD_INS = (0, 200)
MOST_DELAY = {0.7: 24, 0.2: 6}


def false_alarms(rate: float) -> float:
    monitor, chance = Monitor(HEALTHY), random.Random(f"healthy {rate}")
    alarms = sum(monitor.add(chance.random() < rate) for _ in range(HEALTHY_ITEMS))
    return alarms / HEALTHY_ITEMS * 10_000


def delay(rate: float, lead_in: int, chance: random.Random, assumed: float) -> int:
    monitor = Monitor(assumed)
    for _ in range(lead_in):
        monitor.add(chance.random() < HEALTHY)
    items = 1
    while not monitor.add(chance.random() < rate):
        items += 1
    return items


def mean_delay(rate: float, lead_in: int, assumed: float = HEALTHY) -> float:
    chance = random.Random(f"drop {rate} {lead_in}")
    return statistics.fmean(delay(rate, lead_in, chance, assumed) for _ in range(DROPS))


def main() -> int:
    cold, warm = LEAD_INS
    rows = [("false alarms in 10,000 items at 0.95", false_alarms(HEALTHY), 1)]
    rows.append(("the same if the rate is really 0.93", false_alarms(0.93), None))
    for rate, most in MOST_DELAY.items():
        label = f"mean items to see a drop to {rate}"
        rows.append((f"{label} after {warm} healthy ones", mean_delay(rate, warm), most))
        rows.append((f"{label} from the first item", mean_delay(rate, cold), most))
    for items in (1000, 100, 20):
        label = f"mean items to see a drop to 0.7, where 0.95 was seen in only {items:,} items"
        rows.append((label, mean_delay(0.7, cold, healthy_rate(items * 19 // 20, items)), None))
    print("| figure | measured | at most |\n|---|--:|--:|")
    for label, measured, most in rows:
        print(f"| {label} | {measured:.2f} | {most or ''} |")
    return 0 if all(most is None or measured <= most for _, measured, most in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
