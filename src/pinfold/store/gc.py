"""`pinfold gc`: deciding what nothing needs, and deleting it safely beside runs in progress."""

import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta

from pinfold.errors import DamageError, ServiceError, UsageError
from pinfold.records.bundles import Claim
from pinfold.records.encoding import Record, now
from pinfold.records.erasures import Erasure
from pinfold.store import audit, channels, input_files, liveness, receipts, rewrites, runs
from pinfold.store.backend import DELETE_BATCH, ListEntry
from pinfold.store.local import LocalBackend
from pinfold.store.objects import INPUT_FILES, SWEEP_TTL, Store, bundle_keys, file_key, in_parallel

SETTLE_SECONDS = 2.0
"""For a shared folder, whose listings may lag behind a write. S3's never do."""
_CLAIM_TTL = timedelta(days=1)
_RUNS_AT_ONCE = 500
_OF_RUNS = ("listings/", "decisions/", "runs/")
"""In the order in which they are deleted."""

_Loaded = Mapping[tuple[ListEntry, ...], runs.Run]
"""Runs, by the keys that each had when it was read."""


@dataclass(frozen=True)
class Retention:
    days: float = 90
    last: int = 100
    """This many of each flow's newest runs stay, however old."""
    erase: str | None = None
    """Delete this one run, and no other."""


@dataclass(frozen=True)
class Garbage:
    runs: dict[str, list[str]]
    """The keys to delete, by run id."""
    others: list[str]
    """Manifests, objects, and what killed writers left behind."""
    sizes: dict[str, int]
    kept_runs: int
    loaded: _Loaded = field(repr=False, compare=False)
    record: str | None = None
    """Once one run has been erased on request, the key of the record that says so."""

    @property
    def keys(self) -> list[str]:
        return [*(key for keys in self.runs.values() for key in keys), *self.others]

    @property
    def size(self) -> int:
        return sum(self.sizes[key] for key in self.keys)

    @property
    def files(self) -> list[str]:
        """The hashes of the input files."""
        keys = (key for key in self.others if key.startswith(INPUT_FILES))
        return [key.removeprefix(INPUT_FILES).replace("/", "") for key in keys]

    @property
    def bundles(self) -> list[str]:
        manifests = (key for key in self.others if key.startswith("bundles/"))
        return [key.removeprefix("bundles/").removesuffix(".json") for key in manifests]


def survey(store: Store, retention: Retention, earlier: Garbage | None = None) -> Garbage:
    """What nothing needs. Ended runs that are unchanged since `earlier` are not read again."""
    # Runs are listed again below, after the objects, so a new one is never taken for an orphan.
    listed = store.list_each(("files/", "bundles/", "claims/", "sweeps/", *_OF_RUNS))
    by_run = {run_id: [e.key for e in each] for run_id, each in audit.by_run(listed).items()}
    try:
        # Claims before runs: a claim is withdrawn only once its run can be seen.
        claimed = claimed_keys(store)
        begun = audit.begun_runs(store)
        begun.pop(retention.erase or "", None)
        loaded = _load_runs(store, begun, earlier.loaded if earlier else {})
        known = list(loaded.values())
        releases = channels.all_releases(store)
        evidence = [release.evidence for release in releases]
        cited = {each for e in evidence for each in (e.eval_id, e.run_id, e.diagnosis_id) if each}
        kept = _runs_to_keep(known, retention, cited, claimed)
        needed = _keys_to_keep(store, kept, {release.bundle_id for release in releases}, claimed)
    except DamageError as error:
        raise DamageError(
            f"{error}, so it is unknown what must be kept, and nothing was deleted; see: "
            "pinfold verify"
        ) from None
    if retention.erase:
        check_erasable(runs.RunFolder(store, retention.erase), claimed)
    kept_ids = {run.id for run in kept}
    return Garbage(
        runs={
            run_id: keys
            for run_id, keys in sorted(by_run.items())
            if run_id not in kept_ids and not any(key in claimed for key in keys)
        },
        others=[
            key
            for key, each in listed.items()
            if (key.startswith(("files/", "bundles/")) and key not in needed)
            or (
                key.startswith(("claims/", "sweeps/"))
                and store.steady_time() - each.modified > _CLAIM_TTL
            )
        ],
        sizes={key: each.size for key, each in listed.items()},
        kept_runs=len(kept),
        loaded=loaded,
    )


def _load_runs(store: Store, begun: Mapping[str, list[ListEntry]], earlier: _Loaded) -> _Loaded:
    def load(run_id: str) -> runs.Run:
        if (run := earlier.get(tuple(begun[run_id]))) and run.end:
            return run
        starts = (e.key for e in begun[run_id] if e.key.startswith(f"runs/{run_id}/start-"))
        run = runs.load(store, run_id, runs.last_attempt(starts))
        _ = run.status  # Cached, so that its requests are made in parallel too.
        return run

    return {tuple(begun[run.id]): run for run in in_parallel(load, begun)}


def claimed_keys(store: Store) -> set[str]:
    return store.claimed_keys("claims/", _CLAIM_TTL)


def check_erasable(folder: runs.RunFolder, claimed: Collection[str]) -> None:
    with suppress(DamageError):
        runs.load(folder.store, folder.run_id).check_over()
    if folder.input_key in claimed:
        raise UsageError(
            f"run {folder.run_id} is being started, or a process was killed while starting it; "
            "try again later, since such a claim lapses within a day"
        )


def _runs_to_keep(
    known: list[runs.Run], retention: Retention, cited: set[str], claimed: Collection[str]
) -> list[runs.Run]:
    newer: dict[str, int] = defaultdict(int)
    kept = []
    for run in sorted(known, key=lambda run: run.start.started_at, reverse=True):
        listed = run.plan.purpose != "trial"
        newer[run.plan.flow] += listed
        if (
            retention.erase
            or (now() - run.start.started_at) / timedelta(days=1) < retention.days
            or (listed and newer[run.plan.flow] <= retention.last)
            or (run.id if listed else run.plan.parent) in cited
            or run.folder.input_key in claimed
            or run.status in ("running", "waiting")
        ):
            kept.append(run)
    return kept


def _keys_to_keep(
    store: Store, kept: list[runs.Run], released: set[str], claimed: Collection[str]
) -> set[str]:
    starts = [run.start for run in kept]
    earlier = [(run.folder, attempt) for run in kept for attempt in range(1, run.start.attempt)]
    starts += in_parallel(lambda each: runs.RunFolder.start(*each), earlier)
    wheels = (start.environment.pinfold for start in starts)
    needed = {*claimed, *(wheel.key for wheel in wheels if wheel)}
    for manifest in in_parallel(store.manifest, released | {run.plan.bundle_id for run in kept}):
        needed |= set(bundle_keys(manifest))
    with_files = {run.plan.input.sha256: run for run in kept if run.plan.input.files}

    def add_files(run: runs.Run) -> None:
        for _, file in input_files.of_run(run.folder, run.plan.input):
            needed.add(file_key(file.sha256))

    in_parallel(add_files, with_files.values())
    return needed


def sweep(store: Store, retention: Retention, planned: Garbage, *, locked: bool = False) -> Garbage:
    """Delete what was planned and is still garbage: mark it, wait, and look again.

    `locked` is for an erasure's own sweep. Any other gives way to an erasure.
    """
    marker = f"sweeps/{secrets.token_hex(8)}.json"
    deadline = time.monotonic() + SWEEP_TTL.total_seconds() / 2
    store.create(marker, Claim(keys=planned.keys))

    def delete_batch(keys: list[str]) -> None:
        if time.monotonic() > deadline:
            raise ServiceError("gc stopped before writers would cease to wait for it; run it again")
        store.backend.delete_many(keys)

    def delete(keys: Iterable[str], *places: str) -> None:
        in_parallel(delete_batch, _batches([k for k in keys if k.startswith(places)], DELETE_BATCH))

    try:
        if isinstance(store.backend, LocalBackend):
            time.sleep(SETTLE_SECONDS)
        if not locked:
            rewrites.check_none(store)
        again = survey(store, retention, planned)
        marked = set(planned.keys)
        spared = {run_id for run_id, keys in again.runs.items() if not marked.issuperset(keys)}
        if retention.erase in spared:
            raise UsageError(f"run {retention.erase} has changed since the plan; run gc again")
        to_erase = {run_id: keys for run_id, keys in again.runs.items() if run_id not in spared}
        # A run that changed meanwhile stays for now, and so must all that it may need.
        others = [] if spared else [key for key in again.others if key in marked]
        # First, so that no run is ever gone without a record.
        asked = retention.erase
        record = _record(store, asked) if asked and asked in to_erase else None
        receipts.erase(store, [key for keys in to_erase.values() for key in keys])
        # A reference goes before what it refers to.
        for run_ids in _batches(list(to_erase), _RUNS_AT_ONCE):
            notices = [f"erasing/{run_id}" for run_id in run_ids]
            in_parallel(lambda key: store.create(key, Record()), notices)
            keys = [*(key for run_id in run_ids for key in to_erase[run_id]), *notices]
            for place in *_OF_RUNS, "erasing/":
                delete(keys, place)
        delete(others, "bundles/")
        delete(others, "files/", "claims/", "sweeps/")
        return replace(again, runs=to_erase, others=others, record=record)
    finally:
        store.backend.delete(marker)


def _record(store: Store, run_id: str) -> str:
    items = None
    with suppress(DamageError):
        items = runs.RunFolder(store, run_id).start(1).plan.input.items
    by = liveness.identity()
    erasure = Erasure(id=runs.new_id(), at=now(), by=by, field=None, items=items, runs=[run_id])
    store.create(key := runs.erasure_key(erasure), erasure)
    return key


def _batches(values: list[str], size: int) -> list[list[str]]:
    return [values[first : first + size] for first in range(0, len(values), size)]
