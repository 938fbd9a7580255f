"""Which actions in effect a channel's bundle would no longer take, and which it misses."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import NamedTuple

from pinfold import hashes
from pinfold.actions import undo
from pinfold.actions.ledger import KeyHistory
from pinfold.actions.undo import ActionInEffect
from pinfold.engine.borrowing import recording_of
from pinfold.experiments.impact.preview import ActionRequests, action_requests
from pinfold.history.current_items import CurrentItems, Source
from pinfold.recording.item_tree import ItemTree
from pinfold.records.ledger import ActionRequest
from pinfold.records.recording import FLOW, Failure
from pinfold.records.releases import Release
from pinfold.releases.restate.report import ListedAction
from pinfold.secrets import Secrets
from pinfold.store import Store, decisions, runs
from pinfold.store.backend import Missing
from pinfold.store.objects import in_parallel
from pinfold.store.runs import Run

ActionKey = tuple[str, str]
"""An action's name, and a business key."""
Wanted = Callable[[Source, str], ActionRequests | None]
"""What an item asks for under the channel's bundle. None while that is not known."""


class RequestedActions(NamedTuple):
    """What a run's input items asked for. That of a group is its first member's."""

    by_item: dict[str, ActionRequests]
    failures: dict[str, Failure]
    """Why an item did not get to say. Bad input is no such reason, nor is an error that the flow
    expects, and hands on to another step."""

    @classmethod
    def of(cls, run: Run) -> "RequestedActions":
        recording, asked = recording_of(run), cls(defaultdict(dict), {})
        tree = ItemTree(recording)
        handled = {step.name for step in (run.end.steps if run.end else ()) if step.escalation}
        for outcome in (each for each in recording.outcomes() if each.step != FLOW):
            owners = tree.at(outcome.step, outcome.item).input_ids()
            if outcome.calls and (requests := action_requests(recording.calls_of(outcome))):
                asked.by_item[owners[0]] |= requests
            if (failure := outcome.failure) and not failure.is_bad_input:
                expected = failure.kind == "exception" and outcome.step in handled
                asked.failures.update({} if expected else dict.fromkeys(owners, failure))
        return asked


@dataclass(frozen=True)
class ItemAction:
    """An action that another bundle took for one of the channel's current items."""

    taken: ActionInEffect
    run: Run
    arguments: str
    """A digest, as in `ActionRequests`."""
    source: Source
    item: str
    same_version: bool
    """Whether the item had the fields then that it has now."""

    @property
    def key(self) -> ActionKey:
        return self.taken.request.action, self.taken.request.key

    def listed(self, detail: str = "") -> ListedAction:
        action, key = self.key
        return ListedAction(
            action=action, key=key, item=self.item, run_id=self.run.id, detail=detail
        )


class Effects:
    """The ledger as it stands, for the keys that the channel's recent runs have used."""

    def __init__(self, store: Store, live: Release, items: CurrentItems) -> None:
        self._store, self._live, self._items = store, live, items
        self._before = {
            s: RequestedActions.of(s.run).by_item for s in items.sources if s.run.plan.actions
        }
        self.in_effect: list[ItemAction] = []
        self.outdated: set[ActionKey] = set()
        """Those of the `overtaken` whose own run the channel's bundle would do otherwise."""
        self._settled: set[ActionKey] = set()
        self._unclaimed: list[tuple[ActionInEffect, Run, str]] = []
        """Taken for an item that is now with a run which cannot be restated, or takes no action."""
        self._out_of_reach: dict[ActionKey, str] = {}
        by_run = defaultdict[str, list[ActionInEffect]](list)
        for taken in self._read_ledger():
            by_run[taken.name.split("/")[1]].append(taken)
        for run_id, actions in by_run.items():
            self._add(runs.load(store, run_id), actions)

    def _read_ledger(self) -> Iterator[ActionInEffect]:
        store, keys = self._store, dict.fromkeys(key for _, _, key in self._asked_before())
        for run in self._items.runs:
            if run.plan.actions and run.plan.bundle_id != self._live.bundle_id:
                for taken in undo.in_effect(store, run.id):
                    keys.pop(key := (taken.request.action, taken.request.key), None)
                    self._settled.update([key] * (not taken.history.unsettled))
                    yield taken

        def look_up(key: ActionKey) -> ActionInEffect | None:
            last = (history := KeyHistory.of(store, *key)).last
            if not (last and history.holds(last.request)):
                return None
            self._settled.update([key] * (not history.unsettled))
            with suppress(Missing):
                return ActionInEffect(
                    store.read(last.request, ActionRequest), last.request, history
                )
            self._out_of_reach[key] = "the run that took it has been deleted"
            return None

        yield from filter(None, in_parallel(look_up, keys))

    def _asked_before(self) -> Iterator[tuple[Source, str, ActionKey]]:
        for source, by_item in self._before.items():
            for item in source.items.intersection(by_item):
                yield from ((source, item, key) for key in by_item[item])

    def _add(self, run: Run, actions: Iterable[ActionInEffect]) -> None:
        if (run.plan.flow, run.plan.channel) != (self._live.flow, self._live.channel):
            why = f"run {run.id} took it, which is not of this flow and channel"
            self._out_of_reach |= {(x.request.action, x.request.key): why for x in actions}
            return
        if run.plan.bundle_id == self._live.bundle_id:
            return
        current, clean = self._items.of_run(run), Secrets.from_env().clean
        tree = cache(lambda: ItemTree(recording_of(run)))
        reshaped = not run.end or any(step.kind in ("split", "group") for step in run.end.steps)
        corrected = decisions.corrected(self._store, run.id)
        for taken in actions:
            item = taken.request.item
            if (taken.request.action, item) in corrected:  # No answer of a model would match it.
                self._out_of_reach[taken.request.action, taken.request.key] = (
                    "a person corrected it"
                )
                continue
            item = tree().find(item).input_ids()[0] if reshaped else item
            source, same = current.get(item, (None, False))
            # A try-out may have acted on a later version than any that the output has.
            if source and source in self._before and (same or run.as_of <= source.run.as_of):
                arguments = hashes.digest(clean(taken.request.arguments))
                self.in_effect.append(ItemAction(taken, run, arguments, source, item, same))
            elif source:
                self._unclaimed.append((taken, run, item))

    def forget(self, undone: Iterable[ItemAction]) -> None:
        keys = {each.key for each in undone}
        self.in_effect = [each for each in self.in_effect if each.key not in keys]
        self._settled -= keys

    def free(self, keys: Iterable[ActionKey]) -> set[ActionKey]:
        """Those for which no action is in effect."""

        def is_done(key: ActionKey) -> bool:
            last = KeyHistory.of(self._store, *key).last
            return last is not None and last.state == "done"

        unknown = [key for key in keys if key not in self._settled]
        self._settled.update(compress(unknown, in_parallel(is_done, unknown)))
        return set(unknown) - self._settled

    def overtaken(self) -> Iterator[ItemAction]:
        """Those that a later run, of another bundle, found taken and would not have asked for."""
        for each in self.in_effect:
            before = self.before(each.source, each.item).get(each.key)
            other = each.run.plan.bundle_id != each.source.run.plan.bundle_id
            if each.same_version and other and before != each.arguments:
                yield each

    def before(self, source: Source, item: str) -> ActionRequests:
        return self._before.get(source, {}).get(item, {})

    def stale(self, wanted: Wanted) -> list[ItemAction]:
        """Newest first. Arguments that differ through an edit of the item, or a model's noise,
        are no release's doing: an ordinary run would leave those actions too.
        """
        found = []
        for each in (x for x in self.in_effect if x.item in x.source.items):
            if (requests := wanted(each.source, each.item)) is None:
                continue
            now, before = requests.get(each.key), self.before(each.source, each.item).get(each.key)
            own = each.run.id == each.source.run.id
            if now != each.arguments and (now != before or own or each.key in self.outdated):
                found.append(each)
        return sorted(found, key=lambda each: each.taken.began, reverse=True)

    def missing(self, undone: Container[ActionKey]) -> Iterator[tuple[Source, str]]:
        """The items that asked for an action which is not in effect, or is to be `undone`."""
        for source, item, key in self._asked_before():
            if key in undone or key not in self._settled:
                yield source, item

    def out_of_reach(
        self, wanted: Wanted, rolled_back: Mapping[str, Release]
    ) -> Iterator[tuple[ActionKey, str, str]]:
        """Each action that may be wrong and is not ours to undo, with its item and the reason."""
        for source, item, key in self._asked_before():
            if (why := self._out_of_reach.get(key)) and (now := wanted(source, item)) is not None:
                yield from [(key, item, why)] * (now.get(key) != self.before(source, item)[key])
        lost = [(x.taken, x.run, x.item) for x in self.in_effect if x.item not in x.source.items]
        for taken, run, item in [*self._unclaimed, *lost]:
            if run.plan.bundle_id in rolled_back or item in self._items.overtaken:
                why = f"run {run.id} took it, and the item is now with a run that is left out"
                yield (taken.request.action, taken.request.key), item, why
        stale = {each.key for each in self.stale(wanted)} | {
            (x.request.action, x.request.key) for x, _, _ in lost
        }
        for each in (x for x in self.in_effect if not x.same_version and x.key not in stale):
            now = wanted(each.source, each.item)
            if each.run.plan.bundle_id in rolled_back and now is not None:
                why = f"run {each.run.id} took it for an earlier version of the item"
                yield each.key, each.item, why
