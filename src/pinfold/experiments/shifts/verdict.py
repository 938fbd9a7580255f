"""Judging a suspected shift from fresh pairs: is it the release, the model or the input?"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, NamedTuple, Protocol

from pinfold.experiments.shifts.suspicion import ALARM_SHIFT, Suspicion, ValueSet
from pinfold.history.shares import CaseShares, StepField
from pinfold.records.diagnoses import DiagnosisVerdict, MeasuredShift, ShiftEvidence, ValueShift
from pinfold.stats.shifts import PairedShift

WAVE_SIZE = 20
MAX_PAIRS = 400
MAX_CONTROLS = 100
_BLAME_ALPHA = 0.01
"""For all the values of a diagnosis together."""
_CLEAR_ALPHA = 0.4
"""Two-sided. It is loose, since only a shift that is barely over its limit can be cleared by it."""
_CAUSE_ALPHA = 0.1


class TrialsInterrupted(Exception):
    """Most trials of a wave got no answer."""


class FreshPair(NamedTuple):
    live: CaseShares
    good: CaseShares
    recorded: CaseShares
    """What the live bundle gave in production."""


class ShiftTrials(Protocol):
    """Waves of trials on distinct cases, in random order. A wave runs when it is asked for."""

    def pairs(self) -> Iterator[Sequence[FreshPair]]:
        """Cases of the suspect runs."""

    def controls(self) -> Iterator[Sequence[tuple[CaseShares, CaseShares]]]:
        """Cases of the baseline's runs: afresh on the known-good bundle, and as recorded."""


@dataclass(frozen=True)
class ShiftVerdict:
    verdict: DiagnosisVerdict
    finding: str
    values: list[ValueShift]
    state: Literal["settled", "open", "interrupted"] = "settled"

    def evidence(self, channel: str, release: int, suspicion: Suspicion) -> ShiftEvidence:
        return ShiftEvidence(
            channel=channel,
            release=release,
            runs=[run.run_id for run in suspicion.window.runs],
            items=suspicion.window.items,
            values=self.values,
            state=self.state,
        )


def judge(suspicion: Suspicion, trials: ShiftTrials) -> ShiftVerdict:
    test = _ReleaseTest(suspicion)
    try:
        for wave in trials.pairs():
            test.add(wave)
            if test.breaks_limit() or all(map(test.is_decided, suspicion.keys)):
                break
    except TrialsInterrupted as error:
        return ShiftVerdict(
            "undecided", f"the trials failed: {error}", test.shifts(), "interrupted"
        )
    values, decided = test.shifts(), all(map(test.is_decided, suspicion.keys))
    state: Literal["settled", "open"] = "settled" if decided or test.breaks_limit() else "open"
    if test.is_blamed(ValueSet.of(first := values[0])):
        return ShiftVerdict("release", _blame(first, state), values, state)
    pairs = first.by_release.pairs
    if not pairs:
        finding = "no item could be compared, since a bundle lacks the field or cases are too large"
        return ShiftVerdict("undecided", finding, values, state)
    if not (decided or test.looks_innocent()):
        finding = f"{pairs} pairs on distinct items neither blame the release nor clear it"
        return ShiftVerdict("undecided", finding, values, state)
    found = (
        _other_cause(suspicion, trials, test)
        if suspicion.moved
        else ShiftVerdict("unchanged", "both bundles give like shares on these items", values)
    )
    if decided or found.state == "interrupted":
        return found
    caveat = f"{pairs} pairs are too few to rule out a small shift by the release"
    return replace(found, finding=f"{found.finding}; {caveat}", state="open")


def _blame(shift: ValueShift, state: str) -> str:
    moved = f"this bundle moves the shares of {shift.step}.{shift.field}"
    if shift.max_shift is None:
        return f"{moved} on the same items"
    how = "more" if shift.breaks_limit else "less" if state == "settled" else "perhaps more"
    return f"{moved} by {how} than its max_shift of {shift.max_shift:g}"


def _add(
    shifts: dict[ValueSet, PairedShift], pairs: Iterable[tuple[CaseShares, CaseShares]]
) -> None:
    """A case that lacks a field on either side says nothing of it. Its parts weigh one in all."""

    for new, old in pairs:
        gaps = {key: _gaps(new[key], old[key]) for key in new.keys() & old.keys()}
        for (key, values), shift in shifts.items():
            if key in gaps:
                gap = sum(each for value, each in gaps[key].items() if value in values)
                shift.add(max(-1.0, min(gap, 1.0)))  # Several entries of a list could exceed that.


def _gaps(new: list[list[str]], old: list[list[str]]) -> dict[str, float]:
    """By value, the difference in its share of one case's outputs."""
    after, before = (Counter(chain.from_iterable(each)) for each in (new, old))
    return {v: after[v] / len(new) - before[v] / len(old) for v in after | before}


def _measured(shift: PairedShift, alpha: float) -> MeasuredShift:
    return MeasuredShift(pairs=shift.pairs, estimate=shift.mean, interval=shift.interval(alpha))


class _ReleaseTest:
    """The live bundle against the known-good one, for every value of the suspect fields."""

    def __init__(self, suspicion: Suspicion) -> None:
        self._suspicion, self._baseline = suspicion, suspicion.baseline
        counted = (*self._baseline.fields.values(), *suspicion.window.fields.values())
        suspect = (each for each in counted if each.key in suspicion.keys)
        singles = (ValueSet(each.key, (value,)) for each in suspect for value in each.counts)
        self._shifts = {value: PairedShift() for value in (*suspicion.moved, *singles)}
        self._alpha = _BLAME_ALPHA / len(self._shifts)
        self._waves = 0
        self.repeated = {value: PairedShift() for value in suspicion.moved}
        """The live bundle afresh, against what it gave in production."""

    def add(self, wave: Sequence[FreshPair]) -> None:
        self._waves += 1
        _add(self._shifts, ((pair.live, pair.good) for pair in wave))
        _add(self.repeated, ((pair.live, pair.recorded) for pair in wave))

    def _examined(self, key: StepField) -> list[ValueSet]:
        """The values that moved in production, and the one that moves furthest in the pairs."""
        own = [each for each in self._shifts if each.key == key and len(each.values) == 1]
        furthest = max(own, key=lambda each: abs(self._shifts[each].mean))
        return list(dict.fromkeys([*(x for x in self._suspicion.moved if x.key == key), furthest]))

    def _limit(self, value: ValueSet) -> float | None:
        """A `max_shift` is for one value, so it does not hold for several together."""
        return self._baseline.limits.get(value.key) if len(value.values) == 1 else None

    def _is_within(self, value: ValueSet, limit: float) -> bool:
        return self._shifts[value].is_within(limit, _CLEAR_ALPHA)

    def _breaks_limit(self, value: ValueSet) -> bool:
        limit = self._limit(value)
        return limit is not None and self._shifts[value].exceeds(limit, self._alpha)

    def breaks_limit(self) -> bool:
        return any(map(self._breaks_limit, self._shifts))

    def _threshold(self, value: ValueSet) -> float:
        return self._baseline.threshold(value.key) if len(value.values) == 1 else ALARM_SHIFT

    def is_blamed(self, value: ValueSet) -> bool:
        """Whether the release surely moves it, and by enough to tell someone."""
        shift = self._shifts[value]
        return abs(shift.mean) > self._threshold(value) and shift.exceeds(0, self._alpha)

    def looks_innocent(self) -> bool:
        """Whether no share seems to move too far, and none as far as it did in production."""
        if any(abs(each.mean) > self._threshold(x) for x, each in self._shifts.items()):
            return False
        gaps = {each: abs(self._suspicion.gap(each)) for each in self._suspicion.moved}
        furthest = max(gaps, key=gaps.__getitem__, default=None)
        return furthest is None or self._shifts[furthest].is_within(gaps[furthest], _CAUSE_ALPHA)

    def is_decided(self, key: StepField) -> bool:
        values = self._examined(key)
        if not self._shifts[values[0]].pairs:
            return self._waves > 0  # The known-good bundle lacks it, and more trials will not help.
        if any(map(self.is_blamed, values)):
            limits = ((each, self._limit(each)) for each in values)
            return all(limit is None or self._is_within(each, limit) for each, limit in limits)
        return all(self._is_within(each, self._threshold(each)) for each in values)

    def shifts(self) -> list[ValueShift]:
        """Those over their limit come first, then those blamed, then the largest in production."""
        before, now = self._baseline.fields, self._suspicion.window.fields

        def weight(value: ValueSet) -> tuple[bool, float, bool, float]:
            blamed = abs(self._shifts[value].mean) if self.is_blamed(value) else 0.0
            gap = abs(self._suspicion.gap(value))
            return self._breaks_limit(value), blamed, value in self.repeated, gap

        examined = (each for key in self._suspicion.keys for each in self._examined(key))
        # Those that nearly moved are on record too, or each would get a diagnosis as it crossed.
        near = (x for x in self._shifts if abs(self._suspicion.gap(x)) > self._threshold(x) / 2)
        values = dict.fromkeys([*examined, *near, *filter(self._breaks_limit, self._shifts)])
        return [
            ValueShift(
                **value.key._asdict(),
                values=list(value.values),
                before=value.share_in(before),
                now=value.share_in(now),
                max_shift=self._limit(value),
                by_release=_measured(self._shifts[value], self._alpha),
            )
            for value in sorted(values, key=weight, reverse=True)
        ]


def _other_cause(suspicion: Suspicion, trials: ShiftTrials, test: _ReleaseTest) -> ShiftVerdict:
    """The release is cleared. This goes by the value that moved furthest in production."""
    first, *others = test.shifts()
    value = ValueSet.of(first)
    gap = suspicion.gap(value)

    def bounds(shift: PairedShift) -> list[float]:
        """As shares of the shift in production."""
        return sorted(each / gap for each in shift.interval(_CAUSE_ALPHA))

    if bounds(repeated := test.repeated[value])[1] < 0 and repeated.mean / gap < -0.5:
        finding = "neither bundle gives these items now what they got in production"
        return ShiftVerdict("transient", finding, [first, *others])
    drift = PairedShift()
    verdict: DiagnosisVerdict = "undecided"
    finding = "it is not the release, and too few earlier items tell the input from the model"
    try:
        for wave in trials.controls():
            _add({value: drift}, wave)
            least, most = bounds(drift)
            if least > 0:
                verdict = "environment"
                finding = (
                    "the known-good bundle disagrees with its recordings: a model or tool moved"
                )
            elif most < 1 and drift.mean / gap < 0.25:
                verdict = "input"
                finding = "both bundles agree on these items, and earlier items get what they got"
            if verdict != "undecided":
                break
    except TrialsInterrupted as error:
        finding = f"the trials failed: {error}"
        return ShiftVerdict("undecided", finding, [first, *others], "interrupted")
    by_model = _measured(drift, _CAUSE_ALPHA) if drift.pairs else None
    return ShiftVerdict(
        verdict, finding, [first.model_copy(update={"by_model": by_model}), *others]
    )
