"""Which runs and values of a release deserve fresh trials, going by production's counts.

Counts prove nothing, since the input's mix moves too. So an error here costs trials and no more.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pinfold.history.shares import FieldShares, RunShares, StepField, pooled
from pinfold.records.diagnoses import ShiftEvidence, ValueShift
from pinfold.stats import shifts
from pinfold.stats.shifts import Share

ALARM_SHIFT = 0.1
"""The shift that raises the alarm, unless a `monitor` allows less."""
LEAST_ITEMS = 20
"""Fewer could not prove even that every answer has changed."""
_ALPHA = 0.0001
"""For one look at one field. Each round looks at many windows."""


class ValueSet(NamedTuple):
    """One value of a field, or several that are counted as one."""

    key: StepField
    values: tuple[str, ...]

    @classmethod
    def of(cls, shift: ValueShift) -> "ValueSet":
        return cls(StepField(shift.step, shift.field), tuple(shift.values))

    def share_in(self, fields: Mapping[StepField, FieldShares]) -> Share:
        if (found := fields.get(self.key)) is None:
            return Share(0, 0)
        hits = sum(found.counts.get(value, 0) for value in self.values)
        return Share(min(hits, found.outputs), found.outputs)


@dataclass(frozen=True)
class Baseline:
    """What a release is compared with."""

    fields: Mapping[StepField, FieldShares]
    limits: Mapping[StepField, float]
    """The `max_shift` of each field that has one."""

    def threshold(self, key: StepField) -> float:
        return min(self.limits.get(key, ALARM_SHIFT), ALARM_SHIFT)

    def is_too_short(self, key: StepField) -> bool:
        """Whether a shift as large as the field's limit could hide in the noise of its counts."""
        outputs = self.fields[key].outputs if key in self.fields else 0
        return key in self.limits and outputs < 3 / self.threshold(key) ** 2


@dataclass(frozen=True)
class RunWindow:
    """Some runs of the release, oldest first, and their counts together."""

    runs: Sequence[RunShares]
    fields: Mapping[StepField, FieldShares]

    @property
    def items(self) -> int:
        return sum(run.items for run in self.runs)


@dataclass(frozen=True)
class Suspicion:
    baseline: Baseline
    window: RunWindow
    moved: Sequence[ValueSet]
    unchecked: Sequence[StepField]
    """Monitored fields whose history is too short for counts to clear them."""

    @property
    def keys(self) -> list[StepField]:
        return list(dict.fromkeys([*(each.key for each in self.moved), *self.unchecked]))

    def gap(self, value: ValueSet) -> float:
        """How far its share has risen in production."""
        before, now = _shares(value, self.baseline, self.window)
        return now.rate - before.rate if before.total else 0.0


def find(
    baseline: Baseline, runs: Sequence[RunShares], earlier: Sequence[ShiftEvidence]
) -> Suspicion | None:
    """The clearest shift in `runs`, oldest first, that no `earlier` diagnosis accounts for."""
    done = {run_id for each in earlier if each.state == "settled" for run_id in each.runs}
    best, most, everything = None, 0.0, None
    for window in _windows([run for run in runs if run.run_id not in done]):
        everything = window
        if window.items < LEAST_ITEMS:
            continue
        known = [shift for each in earlier if _stands(each, window) for shift in each.values]
        moved = [x for x in _moved(baseline, window) if not _is_known(x, known, baseline, window)]
        scores = (shifts.g_statistic(*_shares(each, baseline, window)) for each in moved)
        # The statistic peaks for the window that starts where the shift did.
        if (score := max(scores, default=0.0)) > most:
            best, most = (window, moved), score
    if everything is None:
        return None
    window, moved = best or (everything, [])
    unchecked = list(_unchecked(baseline, window, earlier))
    return Suspicion(baseline, window, moved, unchecked) if moved or unchecked else None


def _windows(runs: Sequence[RunShares]) -> Iterator[RunWindow]:
    """Each run alone, and then the last two, the last three and so on: small runs add up."""
    yield from (RunWindow([run], pooled(run.fields)) for run in runs[:-1])
    totals: Mapping[StepField, FieldShares] = {}
    for first in reversed(range(len(runs))):
        totals = pooled([*totals.values(), *runs[first].fields])
        yield RunWindow(runs[first:], totals)


def _shares(value: ValueSet, baseline: Baseline, window: RunWindow) -> tuple[Share, Share]:
    return value.share_in(baseline.fields), value.share_in(window.fields)


def _moved(baseline: Baseline, window: RunWindow) -> Iterator[ValueSet]:
    for key, now in window.fields.items():
        if (before := baseline.fields.get(key)) is None:
            continue
        threshold = baseline.threshold(key)
        gaps = {v: now.share(v) - before.share(v) for v in before.counts | now.counts}
        large = (ValueSet(key, (value,)) for value, gap in gaps.items() if abs(gap) > threshold)
        alpha = _ALPHA / len(gaps)
        if found := [x for x in large if shifts.differs(*_shares(x, baseline, window), alpha)]:
            yield from found
            continue
        # Among many values, a large change may move none of them far.
        risen = tuple(value for value, gap in gaps.items() if gap > 0)
        one_each = all(sum(each.counts.values()) == each.outputs for each in (before, now))
        adds_up = one_each and len(risen) > 1 and sum(map(gaps.__getitem__, risen)) > ALARM_SHIFT
        if adds_up and shifts.mix_differs(before.counts, now.counts, _ALPHA):
            yield ValueSet(key, risen)


def _stands(evidence: ShiftEvidence, window: RunWindow) -> bool:
    """An open question is asked again once there are twice the items to answer it with."""
    return evidence.state != "open" or window.items < 2 * evidence.items


def _is_known(
    value: ValueSet, known: Sequence[ValueShift], baseline: Baseline, window: RunWindow
) -> bool:
    """Whether it has been diagnosed, and has not clearly gone further since."""
    for shift in known:
        tried = ValueSet.of(shift)
        # Which of many values rose is partly chance, so any diagnosis of the field will do.
        if tried != value and not (tried.key == value.key and len(value.values) > 1):
            continue
        (before, now), then = _shares(tried, baseline, window), Share(*shift.now)
        low, high = sorted((before.rate, then.rate))
        further = max(low - now.rate, now.rate - high) > baseline.threshold(value.key)
        if not (further and shifts.differs(then, now, _ALPHA)):
            return True
    return False


def _unchecked(
    baseline: Baseline, window: RunWindow, earlier: Sequence[ShiftEvidence]
) -> Iterator[StepField]:
    tried = {ValueSet.of(x).key for each in earlier if _stands(each, window) for x in each.values}
    for key, now in window.fields.items():
        # Even pairs that all agree need about this many to clear a field.
        enough = min(now.outputs, window.items) >= 5 / baseline.threshold(key)
        if enough and baseline.is_too_short(key) and key not in tried:
            yield key


def showing(evidence: ShiftEvidence, runs: Sequence[RunShares]) -> set[str]:
    """The runs that were tried, and any other whose share is nearer theirs than the old one."""
    shift = evidence.values[0]
    value, now = ValueSet.of(shift), Share(*shift.now).rate
    old = now - shift.by_release.estimate
    shares = {run.run_id: value.share_in(pooled(run.fields)) for run in runs}
    nearer = (k for k, x in shares.items() if x.total and abs(x.rate - now) <= abs(x.rate - old))
    return {*evidence.runs, *nearer}
