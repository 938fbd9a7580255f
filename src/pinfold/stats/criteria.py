"""Several tests on slices of one shuffled suite, which must all pass.

Each test takes its own cases in the suite's shuffled order, and never skips one. So it sees a
random sample of its slice, whatever was tried for the others, and a rare slice is not starved.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

from pinfold.stats.sequential import EveryCaseTest, SequentialTest, Verdict


@dataclass(frozen=True, eq=False)
class Slice:
    test: SequentialTest | EveryCaseTest
    members: Sequence[int]
    """Its cases, as rising positions in the shuffled suite."""

    @property
    def counted(self) -> Sequence[int]:
        return self.members[: self.test.cases]

    @property
    def left(self) -> Sequence[int]:
        return self.members[self.test.cases :]


class CriteriaTest:
    """Chooses the cases to try next, and combines the slices' verdicts.

    An `exhaustive` one takes every case and decides only then, so the order plays no part.
    """

    def __init__(self, slices: Sequence[Slice], *, exhaustive: bool = False) -> None:
        self.slices, self._exhaustive = slices, exhaustive
        self._tried: set[int] = set()

    @property
    def verdict(self) -> Verdict:
        verdicts = {each.test.verdict for each in self.slices}
        return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else None

    def next_wave(self, least: int) -> list[int]:
        """The fewest cases that could decide each open slice, and more to make up `least`.

        It is empty once the eval is over.
        """
        if self.verdict and not self._exhaustive:
            return []
        lefts = [(each.left, each.test) for each in self.slices if each.test.verdict is None]
        wanted = [(left, 0 if self._exhaustive else test.fewest_more()) for left, test in lefts]
        wave = {case for left, size in wanted for case in left[:size]} - self._tried
        for extra in count():
            more = {left[size + extra] for left, size in wanted if size + extra < len(left)}
            if len(wave) >= least or not more:
                break
            wave |= more - self._tried
        return sorted(wave)

    def add(self, wave: Sequence[int], score: Callable[[Slice, int], float]) -> None:
        """Count the cases tried so far, asking for a score only where a slice still needs it."""
        self._tried.update(wave)
        for each in self.slices:
            takes_all = self._exhaustive or isinstance(each.test, EveryCaseTest)
            for case in each.left:
                if case not in self._tried or (each.test.verdict and not takes_all):
                    break
                decide = not self._exhaustive or case == each.members[-1]
                each.test.add(score(each, case), decide=decide)
