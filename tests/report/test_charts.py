from datetime import UTC, datetime, timedelta

import pytest

from pinfold.report import charts, formatting


@pytest.mark.parametrize("seconds", [0, *(3**power for power in range(20))])
def test_any_stretch_of_time_gets_a_few_labels(seconds):
    first = datetime(2025, 3, 1, 9, 41, 7, tzinfo=UTC)
    axis = charts.time_axis([first, first + timedelta(seconds=seconds)])
    assert 2 <= len(axis.ticks) <= 6
    assert all(0 <= axis.x_percent(value) <= 100 for value in [*axis.ticks, first.timestamp()])


@pytest.mark.parametrize("most", [0, 0.0003, 0.7, 1, 41, 12_345])
def test_an_axis_from_zero_reaches_the_largest_value_in_round_steps(most):
    axis = charts.value_axis(most, formatting.number)
    assert axis.high >= most
    assert all(len(label.replace(",", "").strip("0.")) <= 3 for label in axis.ticks.values())


def test_one_miss_among_many_is_never_rounded_away():
    assert [formatting.percent(each) for each in (0.9999, 1, 0.0001)] == [">99.9%", "100%", "<0.1%"]
