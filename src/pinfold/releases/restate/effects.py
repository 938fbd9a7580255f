"""Which actions in effect a channel's bundle would no longer take, and which it misses."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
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
from pinfold.records.recording import FLOW
from pinfold.records.releases import Release
from pinfold.secrets import Secrets
from pinfold.store import Store, runs
from pinfold.store.backend import Missing
from pinfold.store.objects import in_parallel
from pinfold.store.runs import Run

ActionKey = tuple[str, str]
"""An action's name, and a business key."""
Wanted = Callable[[Source, str], ActionRequests | None]
"""What an item asks for under the channel's bundle. None while that is not known."""


class Asked(NamedTuple):
    """What a run's input items asked for. That of a group is its first member's."""

    by_item: dict[str, ActionRequests]
    unanswered: set[str]
    """The items that met an outage or a limit, and so did not get to say."""

    @classmethod
    def of(cls, run: Run) -> "Asked":
        recording, asked = recording_of(run), cls(defaultdict(dict), set())
        tree = ItemTree(recording)
        for outcome in (each for each in recording.outcomes() if each.step != FLOW):
            owners = tree.at(outcome.step, outcome.item).input_ids()
            if outcome.calls and (requests := action_requests(recording.calls_of(outcome))):
                asked.by_item[owners[0]] |= requests
            if outcome.failure and outcome.failure.kind != "exception":
                asked.unanswered.update(owners)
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


class Effects:
    """The ledger as it stands, for the keys that the channel's recent runs have used."""

    def __init__(self, store: Store, live: Release, items: CurrentItems) -> None:
        self._store, self._live, self._items = store, live, items
        self._before = {s: Asked.of(s.run).by_item for s in items.sources if s.run.plan.actions}
        self.in_effect: list[ItemAction] = []
        self._settled: set[ActionKey] = set()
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
        for taken in actions:
            item = taken.request.item
            item = tree().find(item).input_ids()[0] if reshaped else item
            source, same = current.get(item, (None, False))
            # A try-out may have acted on a later version than any that the output has.
            if source and source in self._before and (same or run.as_of <= source.run.as_of):
                arguments = hashes.digest(clean(taken.request.arguments))
                self.in_effect.append(ItemAction(taken, run, arguments, source, item, same))

    def before(self, source: Source, item: str) -> ActionRequests:
        return self._before.get(source, {}).get(item, {})

    def stale(self, wanted: Wanted) -> list[ItemAction]:
        """Newest first. Arguments that differ through an edit of the item, or a model's noise
        under one bundle, are no release's doing: an ordinary run would leave those actions too.
        """
        found = []
        for each in (x for x in self.in_effect if x.item in x.source.items):
            if (requests := wanted(each.source, each.item)) is None:
                continue
            now, before = requests.get(each.key), self.before(each.source, each.item).get(each.key)
            # A later run found the key taken, and left in effect what it would not have asked for.
            latest = each.source.run
            overtaken = each.same_version and each.run.plan.bundle_id != latest.plan.bundle_id
            if now != each.arguments and (now != before or overtaken or each.run.id == latest.id):
                found.append(each)
        return sorted(found, key=lambda each: each.taken.began, reverse=True)

    def missing(self, undone: Container[ActionKey]) -> Iterator[tuple[Source, str]]:
        """The items that asked for an action which is not in effect, or is to be `undone`."""
        # To undo a run of the channel's own bundle was a person's choice.
        own = (each for each in self._before if each.run.plan.bundle_id == self._live.bundle_id)
        withdrawn = {each for each in own if each.run.folder.undo_begun()}
        for source, item, key in self._asked_before():
            if (key in undone or key not in self._settled) and source not in withdrawn:
                yield source, item

    def out_of_reach(
        self, wanted: Wanted, rolled_back: Mapping[str, Release]
    ) -> Iterator[tuple[ActionKey, str, str]]:
        """Each action that may be wrong and is not ours to undo, with its item and the reason."""
        for source, item, key in self._asked_before():
            if (why := self._out_of_reach.get(key)) and (now := wanted(source, item)) is not None:
                yield from [(key, item, why)] * (now.get(key) != self.before(source, item)[key])
        stale = {each.key for each in self.stale(wanted)}
        for each in (x for x in self.in_effect if not x.same_version and x.key not in stale):
            now = wanted(each.source, each.item)
            if each.run.plan.bundle_id in rolled_back and now is not None:
                why = f"run {each.run.id} took it for an earlier version of the item"
                yield each.key, each.item, why
