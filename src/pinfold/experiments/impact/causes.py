"""Which change affects which items: each is applied alone, and the affected items are replayed."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pinfold.bundles import diff
from pinfold.bundles.bundle import Bundle
from pinfold.errors import PinfoldError
from pinfold.experiments import changes
from pinfold.experiments.factor_groups import SEPARATOR, group_dependent, merge_factors
from pinfold.experiments.factors import Factor
from pinfold.experiments.impact.preview import AffectedItem, Preview, preview
from pinfold.experiments.trials import TrialRunner
from pinfold.experiments.variant_trials import VariantRunner
from pinfold.history.current_items import Source
from pinfold.log import logger
from pinfold.records.impacts import ChangeImpact
from pinfold.specs import RunSettings

MOST_CHANGES = 12
"""Each takes a replay. More are tried file by file, and more files than that not at all."""
_MOST_DOCUMENTS = 20
_MOST_DIFF_LINES = 60

_Affected = Mapping[tuple[Source, str], AffectedItem]


@dataclass
class CauseFinder:
    """Adds up over the bundles that the affected items were last run on."""

    runner: TrialRunner
    candidate: Bundle
    together: int = 0
    _items: dict[str, int | None] = field(default_factory=dict)
    _diffs: dict[str, str] = field(default_factory=dict)
    _documents: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, before: Bundle, previews: Mapping[Source, Preview]) -> None:
        found = changes.find_changes(before, self.candidate, self.runner.flow)
        affected = _by_item(previews)
        if len(found) > 1 and affected:
            alone = self._try_each(before, found, previews)
        else:
            alone = {each.factor.name: affected for each in found}
        diffs, edited = {each.factor.name: each.diff for each in found}, self._edited(before)
        for name, items in alone.items():
            parts = name.split(SEPARATOR)
            self._diffs.setdefault(name, "\n".join(diffs[each] for each in parts))
            so_far = self._items.get(name, 0)
            self._items[name] = None if items is None or so_far is None else so_far + len(items)
            touched = (document for each in (items or {}).values() for document in each.documents)
            self._documents[name].update(x for x in touched if edited.get(x) in parts)
        if None not in alone.values():
            self.together += len(set(affected).difference(*filter(None, alone.values())))

    def _edited(self, before: Bundle) -> dict[str, str]:
        """For each document that has changed, the change that it is a part of."""
        return {
            f"{change.name}#{document}": f"index:{change.name}"
            for change in diff.compare(before, self.candidate)
            for _, documents in change.documents or ()
            for document in documents
        }

    def _try_each(
        self, before: Bundle, found: Sequence[changes.Change], previews: Mapping[Source, Preview]
    ) -> dict[str, _Affected | None]:
        factors = [each.factor for each in found] if len(found) <= MOST_CHANGES else _by_file(found)
        if len(factors) > MOST_CHANGES:
            return dict.fromkeys(each.name for each in factors)
        folder = self.runner.scratch / f"base-{before.id}"
        base = changes.base_variant(before, self.candidate).write(folder)
        variants = VariantRunner(self.runner, base, RunSettings(), mixes_code=True)
        try:
            return {
                each.name: self._try(variants, each, previews)
                for each in group_dependent(variants, factors)
            }
        except PinfoldError as error:
            logger.warning(f"the changes could not be tried one by one: {error}")
            return dict.fromkeys(each.name for each in factors)

    def _try(
        self, variants: VariantRunner, factor: Factor, previews: Mapping[Source, Preview]
    ) -> _Affected | None:
        if not (factor.perturb and isinstance(bundle := variants.build([factor]), Bundle)):
            return None
        touched = {source: each.affected for source, each in previews.items() if each.affected}
        return _by_item({s: preview(self.runner, bundle, s, only) for s, only in touched.items()})

    @property
    def impacts(self) -> list[ChangeImpact]:
        """The change with the most items first."""
        return [
            ChangeImpact(
                change=name,
                items=items,
                diff=_shortened(self._diffs[name]),
                documents=dict(self._documents[name].most_common(_MOST_DOCUMENTS)),
            )
            for name, items in sorted(self._items.items(), key=lambda each: -(each[1] or 0))
        ]


def _by_item(previews: Mapping[Source, Preview]) -> _Affected:
    return {
        (source, item): each
        for source, found in previews.items()
        for item, each in found.affected.items()
    }


def _by_file(found: Sequence[changes.Change]) -> list[Factor]:
    files = defaultdict[str, list[Factor]](list)
    for change in found:
        files[change.paths[0]].append(change.factor)
    return [merge_factors(each) if each[0].perturb else each[0] for each in files.values()]


def _shortened(text: str) -> str:
    """With no line numbers, which count from the start of a section or a rule."""
    lines = [line for line in text.splitlines() if not line.startswith("@@")]
    more = len(lines) - _MOST_DIFF_LINES
    return "\n".join([*lines[:_MOST_DIFF_LINES], *[f"… and {more:,} more lines"] * (more > 0)])
