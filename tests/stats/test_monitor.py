import math
import random

import pytest

from pinfold.stats.monitor import Monitor, healthy_rate


def test_the_evidence_sums_the_likelihood_ratio_of_every_starting_point():
    stream = [True, False, True, True, False, False]
    monitor = Monitor(0.9)
    assert not any(monitor.add(passed) for passed in stream)
    head_start = [0] * 10
    sums = [
        math.prod(rate / 0.9 if passed else (1 - rate) / 0.1 for passed in stream[start:])
        for rate in (0.855, 0.765, 0.675, 0.45, 0.18)
        for start in [*head_start, *range(len(stream))]
    ]
    assert monitor.evidence == pytest.approx(sum(sums) / 5 / 10_000)


def test_a_healthy_stream_seldom_raises_the_alarm():
    monitor, chance = Monitor(0.95), random.Random(0)
    assert sum(monitor.add(chance.random() < 0.95) for _ in range(100_000)) <= 10


def test_a_collapse_raises_the_alarm_and_the_next_item_starts_afresh():
    monitor = Monitor(0.95)
    assert [monitor.add(False) for _ in range(4)] == [False, False, True, False]


def test_the_healthy_rate_is_the_exact_lower_bound():
    rate = healthy_rate(95, 100)
    tail = sum(math.comb(100, k) * rate**k * (1 - rate) ** (100 - k) for k in range(95, 101))
    assert tail == pytest.approx(0.05)


@pytest.mark.parametrize(("passes", "items"), [(0, 0), (0, 10), (10**6, 10**6)])
def test_any_history_gives_a_rate_that_the_monitor_takes(passes, items):
    assert not Monitor(healthy_rate(passes, items)).add(True)
