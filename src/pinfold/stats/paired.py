"""A sequential sign test: is a new bundle worse than the old one on the same items?"""

from pinfold.stats.betting import Wealth

# Bold stakes, because a release worth rolling back loses most of the pairs that differ.
_STAKES = (0.4, 0.8, 0.95)
_NEW_LOST = tuple(1 + stake for stake in _STAKES)
_NEW_WON = tuple(1 - stake for stake in _STAKES)


class PairedSignTest:
    """A sign test that may be read after every pair.

    A bundle that is no worse is called `worse` with chance at most alpha. Both trials of a pair
    must be fresh: the failure that singled an item out is no evidence.
    """

    def __init__(self, alpha: float = 0.01) -> None:
        self.pairs = 0
        self._wealth = Wealth(len(_STAKES), alpha)

    def add(self, new_passed: bool, old_passed: bool) -> None:
        self.pairs += 1
        if new_passed != old_passed and not self.worse:
            self._wealth.multiply(_NEW_LOST if old_passed else _NEW_WON)

    @property
    def worse(self) -> bool:
        """Whether the new bundle has been shown to be worse. Once true, it stays so."""
        return self._wealth.won

    def is_futile(self, remaining: int) -> bool:
        """Whether `worse` is out of reach even if the new bundle loses every remaining pair."""
        return self._wealth.rounds_to_win(_NEW_LOST) > remaining
