"""Evals, experiments and releases without the erased items. Their verdicts and figures stay."""

import re
from collections import defaultdict
from functools import partial
from typing import Any

from pinfold.history.erasure import reasons
from pinfold.history.erasure.search import ItemSearch
from pinfold.history.erasure.terms import is_identifying
from pinfold.records.diagnoses import Diagnosis
from pinfold.records.encoding import Record, seal
from pinfold.records.erasures import ERASED
from pinfold.records.evals import Case, Eval
from pinfold.records.evidence import Evidence
from pinfold.records.experiments import Attribution, Shadow
from pinfold.records.impacts import Impact
from pinfold.records.releases import Release
from pinfold.store import Store, evidence
from pinfold.store.objects import in_parallel
from pinfold.store.rewrites import Rewrite

_QUOTING_FINDING = "no trial can show this: "


class RecordRewriter:
    """A case is traced through its trials. Where `gc` has taken those, only the terms can tell."""

    def __init__(self, search: ItemSearch, harmless: set[str]) -> None:
        derivations, terms = search.derivations, search.terms(is_identifying)
        self._searched, self._item_ids = search.inputs.keys(), search.item_ids
        self._derivations, self._terms, self._harmless = derivations, terms, harmless
        self._trials = defaultdict[str | None, list[str]](list)
        for run_id, each in derivations.items():
            self._trials[each.run.plan.parent].append(run_id)
        self._replaced: dict[str, str] = {}
        """The reasons of evals, since a forced release repeats the one that it overrode."""

    def rewrite(self, store: Store, rewrite: Rewrite) -> list[str]:
        """Returns the keys of the records that change."""
        changed = []
        kinds: dict[type[Record], str] = {kind: f"{at}/" for kind, at in evidence.PREFIXES.items()}
        for kind, prefix in (kinds | {Release: "channels/"}).items():
            keys = list(store.keys(prefix))
            records = in_parallel(partial(store.read, model=kind), keys)
            for key, record in zip(keys, records, strict=True):
                if (new := record.model_copy(update=self._changes(record))) != record:
                    rewrite.put(key, seal(new))
                    changed.append(key)
        return changed

    def _changes(self, record: Record) -> dict[str, Any]:
        match record:
            case Eval():
                reason = self._reason(record, record.reason)
                if record.reason and reason and reason != record.reason:
                    self._replaced[record.reason] = reason
                cases = list(map(self._case, record.cases))
                unfilled = [ERASED if self._is_erased(each) else each for each in record.unfilled]
                return {"reason": reason, "cases": cases, "unfilled": unfilled}
            case Diagnosis():
                return self._diagnosis(record)
            case Attribution():
                probes = [
                    each.model_copy(update={"case": self._name(each.case, [each.run_id])})
                    for each in record.probes
                ]
                effects = [
                    each.model_copy(update={"detail": self._terms.replace_in(each.detail)})
                    for each in record.effects
                ]
                stopped = self._reason(record, record.stopped)
                return {"probes": probes, "effects": effects, "stopped": stopped}
            case Shadow():
                runs = [record.run_id, *self._trials[record.id]]
                pairs = (
                    p.model_copy(update={"item": self._name(p.item, runs)}) for p in record.pairs
                )
                return {"pairs": list(pairs)}
            case Impact():
                return self._impact(record)
        assert isinstance(record, Release)
        overrode = list(map(self._in_release, record.overrode))
        return {"reason": record.reason and self._in_release(record.reason), "overrode": overrode}

    def _case(self, case: Case) -> Case:
        name = self._name(case.id, case.runs)
        labels = [each.model_dump() for each in case.labels]
        if name == case.id and not self._terms.found_in([case.reasons, labels]):
            return case
        reasons = [ERASED] if case.reasons else []
        return case.model_copy(update={"id": name, "reasons": reasons, "labels": []})

    def _is_erased(self, untried: str) -> bool:
        """A case that was never tried has no trial to trace it by."""
        return untried in self._item_ids or bool(self._terms.found_in(untried))

    def _diagnosis(self, record: Diagnosis) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for name in "same", "good", "control":
            summary = getattr(record, name)
            kept = dict.fromkeys(self._reason(record, each) for each in summary.reasons)
            changes[name] = summary.model_copy(update={"reasons": list(kept)})
        if shift := record.shift:
            values = [
                each.model_copy(update={"values": list(map(self._terms.replace_in, each.values))})
                for each in shift.values
            ]
            changes["shift"] = shift.model_copy(update={"values": values})
        if record.finding.startswith(_QUOTING_FINDING):
            quoted = record.finding.removeprefix(_QUOTING_FINDING)
            changes["finding"] = f"{_QUOTING_FINDING}{self._reason(record, quoted)}"
        return changes

    def _impact(self, record: Impact) -> dict[str, Any]:
        """It names no item. A note may quote an error, and a choice may come from an item."""
        touched = not self._derivations.keys().isdisjoint(re.findall(r"\w{16}", str(record.notes)))
        quoting = touched or self._trials[record.id] or self._terms.found_in(record.notes)
        notes = [each.partition(": ")[0] for each in record.notes] if quoting else record.notes
        if not (sample := record.sample):
            return {"notes": notes}
        shifts = [
            each.model_copy(update={"value": self._terms.replace_in(each.value)})
            for each in sample.shifts
        ]
        return {"notes": notes, "sample": sample.model_copy(update={"shifts": shifts})}

    def _name(self, case: str, run_ids: list[str]) -> str:
        found = (self._derivations[each] for each in run_ids if each in self._derivations)
        guessed = not self._searched >= set(run_ids) and self._terms.found_in(case)
        return ERASED if guessed or any(each.names_case(case) for each in found) else case

    def _reason(self, record: Evidence, text: str | None) -> str | None:
        # A diagnosis also tries items of an earlier run, so its own run does not tell.
        touched = self._trials[record.id] or getattr(record, "run_id", None) in self._derivations
        if text and (touched or self._terms.found_in(text)):
            return reasons.without_quotes(text, self._harmless)
        return text

    def _in_release(self, text: str) -> str:
        for old, new in self._replaced.items():
            text = text.replace(old, new)
        return self._terms.replace_in(text)
