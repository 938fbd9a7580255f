from pinfold.stats.paired import PairedSignTest


def after(lost, won=0, tied=0):
    sign_test = PairedSignTest()
    for pair in [(True, False)] * won + [(False, False)] * tied + [(False, True)] * lost:
        sign_test.add(*pair)
    return sign_test


def test_a_bundle_that_always_fails_is_blamed_after_eight_pairs():
    assert not after(lost=7).worse
    assert after(lost=8).worse


def test_equal_bundles_are_blamed_at_most_one_time_in_a_hundred():
    # Between equal bundles, each pair that differs is a toss of a fair coin.
    blamed, chances = 0.0, {0: 1.0}
    for pairs in range(1, 61):
        chances = {
            lost: (chances.get(lost, 0) + chances.get(lost - 1, 0)) / 2 for lost in range(pairs + 1)
        }
        blamed += sum(chances.pop(n) for n in list(chances) if after(n, won=pairs - n).worse)
    assert 0.005 < blamed <= 0.01


def test_pairs_that_agree_are_counted_but_are_no_evidence():
    sign_test = after(lost=7, tied=50)
    assert (sign_test.pairs, sign_test.worse) == (57, False)


def test_blame_stays():
    sign_test = after(lost=8)
    sign_test.add(new_passed=True, old_passed=False)
    assert sign_test.worse
    assert not sign_test.is_futile(0)


def test_it_is_hopeless_exactly_when_losing_every_remaining_pair_would_not_do():
    for won in range(4):
        for remaining in range(25):
            assert after(0, won).is_futile(remaining) != after(remaining, won).worse
