"""One run without the erased items: its files filtered, and its chain of hashes made anew."""

import gzip
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from pinfold import hashes
from pinfold.history.erasure import reasons, run_files
from pinfold.history.erasure.derivation import Derivation
from pinfold.history.erasure.terms import Terms
from pinfold.log import logger
from pinfold.recording.reader import segment_names
from pinfold.records.batches import Answer
from pinfold.records.encoding import encode, seal
from pinfold.records.erasures import RunErasure
from pinfold.records.ledger import ActionRequest, requests_prefix
from pinfold.records.recording import COST_FIELDS, FLOW, Call, Reply
from pinfold.records.runs import Counts, End, Input, ResultsFile, StepSummary
from pinfold.secrets import map_strings
from pinfold.store import batches, runs
from pinfold.store.objects import in_parallel
from pinfold.store.rewrites import Rewrite

_CONTENT = {"request", "response", "failure", "refusals", "output", "violations", "corrections"}
_DISPENSABLE = ("results-", "work/", "item-digests")
"""What no end record vouches for: left by a crash, or derived from the input."""
_PLACES = ("input", "output")
"""The run settings that may name a person's own file or folder."""


class RunRewriter:
    """Adds the changes to a `Rewrite`. It writes nothing to the store."""

    def __init__(self, derived: Derivation, terms: Terms, rewrite: Rewrite) -> None:
        self._derived, self._terms, self._rewrite = derived, terms, rewrite
        self._run, self._folder = derived.run, derived.run.folder
        self.mentions: set[str] = set()
        """The items that stay, although their calls or results have one of the terms."""
        self.harmless: set[str] = set()
        """The errors of the items that stay."""
        self._actions: dict[bool, set[tuple[str, str]]] = {True: set(), False: set()}
        """Each action and item among the calls, by whether the call is erased."""

    def rewrite(self, record: str, at: datetime) -> RunErasure:
        if self._run.start.attempt > 1 and not all(
            b.is_cleaned for b in batches.load(self._folder)
        ):
            logger.warning(
                f"a provider may still have a batch of run {self._run.id}, with these items; to "
                f"delete it there: pinfold cancel {self._run.id}"
            )
        segments = {name: self._segment(name) for name in segment_names(self._folder)}
        note = RunErasure(
            record=record,
            at=at,
            items=len(self._derived.rows),
            groups=self._derived.groups,
            actions=self._requests(),
        )
        sha256s = self._starts(self._input(), note)
        for end in run_files.ends(self._run):
            self._end(end, segments, sha256s)
        found = self._folder.store.list_each(self._folder.prefix + each for each in _DISPENSABLE)
        self._rewrite.deletes += [key for key in found if key not in self._rewrite.writes]
        return note

    def _segment(self, name: str) -> str:
        """Returns its new name."""
        lines = run_files.segment_lines(self._run, name)
        kept = [_cost_of(value) if self._erases(value) else data for data, value in lines]
        if kept == [line.data for line in lines]:
            return name
        data = gzip.compress(b"".join(kept), compresslevel=5, mtime=0)
        renamed = f"{name.rpartition('-')[0]}-{hashes.sha256(data)}.jsonl.gz"
        self._rewrite.put(f"{self._folder.prefix}recording/{renamed}", data)
        self._rewrite.deletes.append(f"{self._folder.prefix}recording/{name}")
        return renamed

    def _erases(self, entry: dict[str, Any]) -> bool:
        if "item" not in entry or (entry["entry"] == "call" and not entry["key"]):
            return False  # The header, or the cost that an earlier erasure left.
        if entry["entry"] == "answer" and not entry["item"]:
            return False
        said = [each for name, each in entry.items() if name in _CONTENT]
        if entry["step"] == FLOW:
            is_call = entry["entry"] == "call" and entry["kind"] not in ("now", "random")
            return is_call and (self._terms.found_in(said) or self._derived.covers_flow_call(entry))
        erased = self._derived.covers(entry["step"], entry["item"])
        if entry.get("kind") == "action":
            self._actions[erased].add((entry["name"], entry["item"]))
        if erased:
            return True
        item = self._derived.whole_of(entry["item"])
        if item not in self.mentions and self._terms.found_in(said):
            self.mentions.add(item)
        if (failure := entry.get("failure")) and not self._terms.found_in(failure["message"]):
            self.harmless.add(failure["message"])
        return False

    def _requests(self) -> int:
        def erases(key: str) -> bool:
            request = self._folder.store.read(key, ActionRequest)
            asked = request.action, request.item
            if self._derived.is_also_another(request.item) and asked in self._actions[False]:
                return asked in self._actions[True]
            return self._derived.covers_id(request.item)

        keys = list(self._folder.store.keys(requests_prefix(self._run.id)))
        doomed = [key for key, gone in zip(keys, in_parallel(erases, keys), strict=True) if gone]
        self._rewrite.deletes += doomed
        return len(doomed)

    def _input(self) -> Input:
        items = files = 0

        def kept() -> Iterator[bytes]:
            nonlocal items, files
            for data, row in run_files.input_lines(self._run):
                if row["id"] not in self._derived.rows:
                    items, files = items + 1, files + ("files" in row)
                    yield data

        sha256, taken = self._put(self._folder.input_key, kept()).sha256, self._run.plan.input
        changes = {"sha256": sha256, "items": items, "files": files}
        return taken.model_copy(update=changes | {"source": self._terms.replace_in(taken.source)})

    def _starts(self, taken: Input, note: RunErasure) -> dict[str, str]:
        """Returns the new hash of each, by name."""
        sha256s = {}
        for attempt in range(1, self._run.start.attempt + 1):
            start, name = self._folder.start(attempt), f"start-{attempt}.json"
            places = {key: start.settings[key] for key in _PLACES if key in start.settings}
            changes = {
                "format": 2,  # An older Pinfold would take what is left for the whole run.
                "plan": start.plan.model_copy(update={"input": taken}),
                "settings": start.settings | map_strings(places, self._terms.replace_in),
                "erasures": [*start.erasures, note],
            }
            start = start.model_copy(update=changes)
            sha256s[name] = self._rewrite.put(self._folder.prefix + name, seal(start))
            for key in runs.start_markers(start) if attempt == 1 else ():
                self._rewrite.put(key, seal(self._folder.marker(name, start)))
        return sha256s

    def _end(self, end: End, segments: dict[str, str], sha256s: dict[str, str]) -> None:
        changes = {
            "format": 2,
            "reason": end.reason and reasons.without_quotes(end.reason, self.harmless),
            "steps": list(map(_without_values, end.steps)),
            "earlier": {name: sha256s[name] for name in end.earlier},
            "segments": [segments[name] for name in end.segments],
        }
        end = end.model_copy(update=changes | (self._results(end) if end.results else {}))
        name, plan = f"end-{end.attempt}.json", self._run.plan
        sha256s[name] = self._rewrite.put(self._folder.prefix + name, seal(end))
        marker = seal(self._folder.marker(name, end))
        self._rewrite.put(runs.end_marker(plan, end.attempt, erased=True), marker)
        if not self._run.erasures:
            self._rewrite.deletes.append(runs.end_marker(plan, end.attempt))

    def _results(self, end: End) -> dict[str, Any]:
        counts = Counts()

        def kept() -> Iterator[bytes]:
            nonlocal counts
            for data, line in run_files.result_lines(self._run, end):
                if not self._derived.covers_result(line):
                    counts = counts.plus(line["status"])
                    yield data

        md5, sha256, _ = self._put(self._folder.results_key(end.attempt), kept())
        return {"counts": counts, "results": ResultsFile(md5=md5, sha256=sha256)}

    def _put(self, key: str, lines: Iterable[bytes]) -> hashes.Hashes:
        hashes.save(lines, draft := self._rewrite.folder / f"draft-{self._run.id}")
        found = hashes.hash_file(draft)
        self._rewrite.put(key, draft)
        return found


def _without_values(step: StepSummary) -> StepSummary:
    """A value may be a person's own, and counts would tell theirs. Readers count what is left."""
    values = step.values and {field: {} for field in step.values}
    return step.model_copy(update={"values": values})


def _cost_of(entry: dict[str, Any]) -> bytes:
    """What stays of an erased line: a reply's tokens and cost, as a call of no item."""
    if entry["entry"] == "answer" and entry["paid"]:
        return encode(Answer.model_validate(entry | {"item": "", "response": ""})) + b"\n"
    if entry.get("kind") != "model" or entry.get("failure"):
        return b""
    paid = Reply.model_validate(entry["response"]).model_dump(mode="json", include=set(COST_FIELDS))
    call = Call(
        id=entry["id"],  # A fork is not charged for the calls whose ids its parent has.
        step=entry["step"],
        item="",
        kind="model",
        name=entry["name"],
        key="",
        occurrence=0,
        request=None,
        response=paid,
        seconds=entry["seconds"],
        borrowed=entry.get("borrowed", False),
    )
    return encode(call) + b"\n"
