"""The hypotheses of the search: explanations, their prior, and MCMC proposals for them.

An explanation is a list of terms, and a term is a set of factors. A term fires in a trial that
perturbs all of its factors. The first term to fire sets the pass rate, and where none does the
base rate holds. So [{a}, {b}] is an `any` pair, [{a, b}] an `all` pair, and [] no cause.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pinfold.stats.attribution import bits
from pinfold.stats.attribution.bits import Bits, Flags

Term = frozenset[int]
Indices = NDArray[np.intp]
Floats = NDArray[np.float64]

# The prior on the number of terms, from none. None is set low because that verdict ends the
# search, and a weak cause is easily mistaken for it. The long tail says that a pipeline with
# several causes may well have more.
_LENGTHS = np.array([0.03, 0.5, 0.25, *(0.08 * 0.6 ** np.arange(18))])
_LENGTHS /= _LENGTHS.sum()
# The prior on the number of factors in a term, from none.
_SIZES = np.array([0, 0.58, 0.35, 0.055, 0.015])
_MOST_TERMS, _WIDEST = len(_LENGTHS) - 1, len(_SIZES) - 1


@dataclass(frozen=True)
class Explanations:
    """Many explanations in one array, so that all are scored and edited at once.

    `members[i, t, e]` is factor i of term t of explanation e. Terms and lists are padded at
    their ends with a blank, whose number is `factors`.
    """

    factors: int
    members: Indices

    @classmethod
    def from_prior(cls, factors: int, number: int, rng: np.random.Generator) -> Self:
        """Draws from the prior, of which the caller must drop those that are not `valid`."""
        lengths = rng.choice(len(_LENGTHS), number, p=_LENGTHS)
        terms = _random_terms(factors, (_MOST_TERMS, number), rng)
        return cls(factors, np.where(np.arange(_MOST_TERMS)[:, None] < lengths, terms, factors))

    def __len__(self) -> int:
        return int(self.members.shape[-1])

    @cached_property
    def used(self) -> Flags:
        """Which terms are no padding, by term and explanation."""
        return np.asarray(self.members[0] != self.factors)

    @cached_property
    def lengths(self) -> Indices:
        return np.asarray(self.used.sum(axis=0))

    def terms(self, explanation: int) -> list[Term]:
        rows = self.members[:, : self.lengths[explanation], explanation].T.tolist()
        return [frozenset(row) - {self.factors} for row in rows]

    def involves(self) -> Flags:
        """Whether a factor is in any term, by factor and explanation."""
        involved = np.zeros((self.factors + 1, len(self)), dtype=bool)
        involved[self.members, np.arange(len(self))] = True
        return involved[:-1]

    def select(self, chosen: Indices) -> Self:
        depth = max(self.lengths[chosen].max(), 1)
        return type(self)(self.factors, self.members[:, :depth].take(chosen, axis=-1))

    def distinct(self) -> tuple[Indices, Indices]:
        """One example of each different explanation, and which of those each one equals."""
        return distinct_columns(self.codes)

    @cached_property
    def codes(self) -> Indices:
        """A number that identifies each term, by term and explanation."""
        return np.asarray(np.ravel_multi_index(tuple(self.members), (self.factors + 1,) * _WIDEST))

    def valid(self) -> Flags:
        """No factor is in a term twice, and no term lies within another."""
        sets = np.bitwise_or.reduce(_singletons(self.factors).take(self.members, axis=1), axis=1)
        repeats = bits.count(sets) != (self.members != self.factors).sum(axis=0)
        within = ~(sets[:, :, None] & ~sets[:, None, :]).any(axis=0) & self.used[:, None]
        return np.asarray(~repeats.any(axis=0) & (within.sum(axis=(0, 1)) == self.lengths))

    def first_to_fire(self, trials: Bits) -> Bits:
        """The trials whose rate each term sets, by word, term and explanation.

        `trials` holds the trials that perturb each factor, as `by_factor` gives them.
        """
        fired = np.bitwise_and.reduce(trials.take(self.members, axis=1), axis=1) * self.used
        taken = fired[:, 0].copy()
        for term in range(1, fired.shape[1]):
            fired[:, term] &= ~taken
            taken |= fired[:, term]
        return np.asarray(fired)

    def where(self, condition: Flags, other: Self) -> Self:
        """These explanations where the condition holds, and the others elsewhere."""
        depth = max(len(self.used), len(other.used))
        members = np.where(condition, self._padded(depth), other._padded(depth))
        depth = max(int((members[0] != self.factors).any(axis=1).sum()), 1)
        return type(self)(self.factors, members[:, :depth])

    # Each edit is a Metropolis-Hastings proposal. It returns the edited explanations, and the
    # odds of accepting each before the fit to the trials is taken into account.

    def add_or_drop_term(self, rng: np.random.Generator) -> tuple[Self, Floats]:
        adding = rng.random(len(self)) < 0.5
        place = _randint(self.lengths + adding, rng)
        terms = _random_terms(self.factors, (1, len(self)), rng)
        return self._insert_or_delete(adding, place, terms), self._odds_of_length(adding)

    def split_or_merge(self, rng: np.random.Generator) -> tuple[Self, Floats]:
        """Make one factor of a term a term of its own, or the reverse.

        Two weak causes are easily taken for one `all` pair, and each smaller step from there fits
        worse than both.
        """
        each, splitting = np.arange(len(self)), rng.random(len(self)) < 0.5
        place, size = self._pick_term(rng)
        member = np.where(splitting, _randint(size, rng), np.minimum(size, _WIDEST - 1))
        # Where the lone factor goes to, or which other term it comes from.
        lone = _randint(self.lengths + np.where(splitting, 1, -1), rng)
        lone += ~splitting & (lone >= place)
        source = self._padded(len(self.used) + 1)[:, lone, each]
        mergeable = (source != self.factors).sum(axis=0) == 1
        moved = np.full((_WIDEST, 1, len(self)), self.factors)
        moved[0, 0] = self.members[member, place, each]
        edited = self._with_factor(member, place, np.where(splitting, self.factors, source[0]))
        odds = self._odds_of_length(splitting) * _odds_of_size(size, growing=~splitting)
        odds *= np.where(splitting, _SIZES[1], mergeable / _SIZES[1])
        return edited._insert_or_delete(splitting, lone, moved), odds

    def add_or_drop_factor(self, rng: np.random.Generator) -> tuple[Self, Floats]:
        place, size = self._pick_term(rng)
        adding = (rng.random(len(self)) < 0.5) & (size > 0)
        member = np.where(adding, np.minimum(size, _WIDEST - 1), _randint(size, rng))
        factor = np.where(adding, rng.integers(self.factors, size=len(self)), self.factors)
        return self._with_factor(member, place, factor), _odds_of_size(size, growing=adding)

    def replace_factor(self, rng: np.random.Generator) -> tuple[Self, Floats]:
        place, size = self._pick_term(rng)
        factor = rng.integers(self.factors, size=len(self))
        return self._with_factor(_randint(size, rng), place, factor), (size > 0).astype(float)

    def swap_terms(self, rng: np.random.Generator) -> tuple[Self, Floats]:
        one, other = _randint(self.lengths, rng), _randint(self.lengths, rng)
        members, each = self.members.copy(), np.arange(len(self))
        members[:, one, each] = self.members[:, other, each]
        members[:, other, each] = self.members[:, one, each]
        return type(self)(self.factors, members), (one != other).astype(float)

    def _pick_term(self, rng: np.random.Generator) -> tuple[Indices, Indices]:
        place = _randint(self.lengths, rng)
        return place, (self.members[:, place, np.arange(len(self))] != self.factors).sum(axis=0)

    def _with_factor(self, member: Indices, place: Indices, factor: Indices) -> Self:
        members, each = self.members.copy(), np.arange(len(self))
        members[member, place, each] = factor
        members[:, place, each] = np.sort(members[:, place, each], axis=0)
        return type(self)(self.factors, members)

    def _insert_or_delete(self, inserting: Flags, place: Indices, terms: Indices) -> Self:
        slots = np.arange(len(self.used) + 1)[:, None]
        members = self._padded(len(slots))
        longer = np.where(slots < place, members, np.roll(members, 1, axis=1))
        longer = np.where(slots == place, terms, longer)
        shorter = np.where(slots < place, members, np.roll(members, -1, axis=1))
        shorter[:, -1] = self.factors
        return type(self)(self.factors, np.where(inserting, longer, shorter))

    def _odds_of_length(self, growing: Flags) -> Floats:
        prior = np.append(_LENGTHS, 0)
        return np.asarray(prior[self.lengths + np.where(growing, 1, -1)] / prior[self.lengths])

    def _padded(self, depth: int) -> Indices:
        members = np.full((_WIDEST, depth, len(self)), self.factors)
        members[:, : len(self.used)] = self.members
        return members


def by_factor(masks: Flags) -> Bits:
    """For each factor, the masks that perturb it. All perturb the blank, so it changes no term."""
    return bits.pack(np.column_stack([masks, np.ones(len(masks), dtype=bool)]))


def distinct_columns(table: Indices) -> tuple[Indices, Indices]:
    """One example of each different column, and which of those each column equals."""
    rows = np.ascontiguousarray(table.T)
    keys = rows.view(f"V{rows[0].nbytes}").ravel()
    _, examples, kinds = np.unique(keys, return_index=True, return_inverse=True)
    return examples, kinds


@cache
def _singletons(factors: int) -> Bits:
    return bits.pack(np.eye(factors, factors + 1, dtype=bool))


def _odds_of_size(size: Indices, growing: Flags) -> Floats:
    prior = np.append(_SIZES, 0)
    return np.asarray(prior[size + np.where(growing, 1, -1)] / prior[np.maximum(size, 1)])


def _random_terms(factors: int, shape: tuple[int, int], rng: np.random.Generator) -> Indices:
    sizes = np.searchsorted(_SIZES.cumsum(), rng.random(shape), side="right")
    members = rng.integers(factors, size=(_WIDEST, *shape))
    return np.sort(np.where(np.arange(_WIDEST)[:, None, None] < sizes, members, factors), axis=0)


def _randint(limits: Indices, rng: np.random.Generator) -> Indices:
    return (rng.random(len(limits)) * limits).astype(np.intp)
