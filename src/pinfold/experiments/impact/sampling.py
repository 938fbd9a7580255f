"""Asking the model on a sample of the affected items, under both the old bundle and the new."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pinfold import cache
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.workspace import Origin
from pinfold.engine.job import BorrowedRecording
from pinfold.errors import ServiceError, UsageError, suggest
from pinfold.experiments import trials
from pinfold.experiments.impact.preview import Preview
from pinfold.experiments.trials import Trial, TrialRunner
from pinfold.history import cases, outcomes
from pinfold.history.cases import CaseResult
from pinfold.history.current_items import Source
from pinfold.history.outcomes import Value
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.impacts import Estimate, ExpectedShift, ImpactSample, TrialPair
from pinfold.specs import RunSettings
from pinfold.stats import change

_MOST_SHIFTS = 100
_NOISY = 0.5

_Outcome = Mapping[str, frozenset[Value]]


@dataclass(frozen=True)
class SampleSpec:
    size: int
    seed: int
    fields: Sequence[str]
    """Those to compare, beside the enumerated ones: `FIELD` or `AGENT.FIELD`."""
    settings: RunSettings


class SampledCase(NamedTuple):
    """One case's outcome on record, and afresh under each bundle."""

    recorded: _Outcome
    current: _Outcome
    candidate: _Outcome


class Sampler:
    def __init__(
        self,
        runner: TrialRunner,
        candidate: Bundle,
        bundle_of: Callable[[Source], Bundle],
        spec: SampleSpec,
    ) -> None:
        self._runner, self._candidate, self._bundle_of = runner, candidate, bundle_of
        self._spec = spec
        self.notes: list[str] = []

    def ask(self, previews: Mapping[Source, Preview]) -> ImpactSample | None:
        """None where no item is affected that the candidate can run."""
        usable = {source: each for source, each in previews.items() if not each.error}
        if not any(each.affected for each in usable.values()):
            return None
        fields, recorded, counts = self._fields(usable), Counter[Value](), Counter[bool]()

        def affected() -> Iterator[tuple[Source, CaseResult]]:
            for source, result in _cases(usable):
                recorded.update(outcomes.values(outcomes.by_line(result, fields)))
                touched = any(row.id in usable[source].affected for row in result.case.rows)
                counts[touched] += 1
                yield from [(source, result)] * touched

        drawn = defaultdict[Source, list[CaseResult]](list)
        for source, result in trials.sample(affected(), self._spec.size, str(self._spec.seed)):
            drawn[source].append(result)
        size = sum(map(len, drawn.values()))
        logger.info(f"Asking both bundles about {size:,} of the {counts[True]:,} affected")
        tried = {source: self._try_both(source, results) for source, results in drawn.items()}
        answers = self._answers(drawn, tried, fields)
        costs = [
            _cost([each[arm] for each in tried.values()], counts[True] / size) for arm in (0, 1)
        ]
        sample = ImpactSample(
            size=len(answers),
            of=counts[True],
            fields=fields,
            candidate_differs=sum(each.candidate != each.recorded for each in answers),
            current_differs=sum(each.current != each.recorded for each in answers),
            changed=changed(answers, counts[True]),
            shifts=shifts(answers, recorded, counts[True], counts.total()),
            cost_before=costs[0],
            cost_after=costs[1],
            trials=[
                TrialPair(run_id=source.run.id, current=current.run_id, candidate=new.run_id)
                for source, (current, new) in tried.items()
            ],
        )
        if sample.current_differs > _NOISY * sample.size:
            self.notes.append(
                f"the current bundle differs from its own record on {sample.current_differs:,} of "
                f"{sample.size:,}, which hides what the new one changes; go by the shifts"
            )
        return sample

    def _fields(self, previews: Mapping[Source, Preview]) -> list[str]:
        bundles = [self._candidate, *map(self._bundle_of, previews)]
        fields = outcomes.enumerated(bundles, self._runner.flow)
        lines = (line for _, each in _cases(previews) for line in each.lines if self._spec.fields)
        known = {
            f"{agent}.{name}"
            for line in lines
            for agent, output in cases.outputs_of(line).items()
            for name in (output if isinstance(output, dict) else ())
        }
        for name in self._spec.fields:
            found = [each for each in sorted(known) if name in (each, each.partition(".")[2])]
            if not found:
                raise UsageError(f'--field: no output has "{name}"; {suggest(name, known)}')
            fields += found
        if not fields:
            self.notes.append(
                "no output field is enumerated, so only statuses were compared; name the fields "
                "that should repeat with --field"
            )
        return list(dict.fromkeys(fields))

    def _try_both(self, source: Source, results: Sequence[CaseResult]) -> list[Trial]:
        """Both get the world as the run saw it, so that only the bundle differs."""
        rows = cases.rows_in(each.case for each in results)
        borrows = BorrowedRecording(source.run.id, models=False)

        def ask(bundle: Bundle) -> Trial:
            origin, settings = Origin(None, dirty=True), self._spec.settings
            trial = self._runner.trial(
                source.run.id,
                bundle,
                origin,
                rows,
                settings,
                borrows=borrows,
                from_run=source.run.plan.input.from_run,
            )
            if trial.fatal:
                raise trial.fatal
            return trial

        return trials.concurrently(ask, [self._bundle_of(source), self._candidate], 2)

    def _answers(
        self,
        drawn: Mapping[Source, Sequence[CaseResult]],
        tried: Mapping[Source, Sequence[Trial]],
        fields: Sequence[str],
    ) -> list[SampledCase]:
        """An outage says nothing about a bundle, so the cases that met one are left out."""
        answers, outages = [], []
        for source, results in drawn.items():
            for result in results:
                failures = filter(None, (trial.failure(result.case) for trial in tried[source]))
                if outage := next((each for each in failures if each.kind != "exception"), None):
                    outages.append(outage.message)
                    continue
                fresh = (trial.results.of(result.case) for trial in tried[source])
                answers.append(
                    SampledCase(*(outcomes.by_line(x, fields) for x in (result, *fresh)))
                )
        if not answers:
            raise ServiceError(f"no sampled item got an answer from both bundles: {outages[0]}")
        if outages:
            self.notes.append(
                f"the sample leaves out {counted(len(outages), 'item')} with no answer from one "
                f"of the bundles: {outages[0]}"
            )
        return answers


def _cases(previews: Mapping[Source, Preview]) -> Iterator[tuple[Source, CaseResult]]:
    for source in previews:
        with cache.scratch() as scratch:
            for result in cases.of_run(source.run, scratch):
                if any(row.id in source.items for row in result.case.rows):
                    yield source, result


def _cost(tried: Sequence[Trial], scale: float) -> float | None:
    costs = [trial.usage.cost for trial in tried]
    return None if None in costs else round(sum(filter(None, costs)) * scale, 10)


def changed(answers: Sequence[SampledCase], affected: int) -> Estimate:
    differs = ((x.candidate != x.recorded, x.current != x.recorded) for x in answers)
    return _estimate(change.excess(differs, affected))


def shifts(
    answers: Sequence[SampledCase], recorded: Counter[Value], affected: int, total: int
) -> list[ExpectedShift]:
    """The values whose share moves, the largest move first. Unaffected cases stay as they are."""
    given = [(outcomes.values(x.candidate), outcomes.values(x.current)) for x in answers]
    moves = Counter(value for candidate, _ in given for value in candidate)
    moves.subtract(value for _, current in given for value in current)
    largest = sorted((each for each in moves if moves[each]), key=lambda x: (-abs(moves[x]), x))
    return [
        ExpectedShift(
            field=value[0],
            value=value[1],
            recorded=recorded[value] / total,
            shift=_estimate(
                change.difference(((value in a, value in b) for a, b in given), affected / total)
            ),
        )
        for value in largest[:_MOST_SHIFTS]
    ]


def _estimate(found: change.Bounded) -> Estimate:
    return Estimate(estimate=found[0], interval=found[1])
