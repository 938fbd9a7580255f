"""The files of one run, and the listings that find runs without reading them all."""

import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Literal

from pinfold import hashes
from pinfold.errors import DamageError, UsageError
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.encoding import Record, seal, unseal
from pinfold.records.erasures import Erasure, RunErasure, StoredStart
from pinfold.records.runs import End, Ending, Marker, Plan, Start
from pinfold.store import liveness, rewrites
from pinfold.store.backend import ListEntry, Missing
from pinfold.store.objects import Store, in_parallel

_COPIED = timedelta(days=1)
"""A start record that is this much newer than it says was copied, and is no sign of life."""

RunStatus = Ending | Literal["running", "crashed"]


def new_id() -> str:
    return secrets.token_hex(8)


def newest_first(moment: datetime) -> str:
    """A key that sorts later moments earlier, since S3 lists in one direction only."""
    return f"{10**17 - int(moment.timestamp() * 1e6):017d}"


def start_markers(first: Start) -> list[str]:
    plan = first.plan
    name = f"{newest_first(first.started_at)}-{plan.run_id}"
    if plan.purpose == "trial":
        return [f"listings/trials/{name}"]
    return [f"listings/runs/{name}", f"listings/bundles/{plan.bundle_id}/{plan.flow}/{name}"]


def ended_prefix(flow: str, bundle_id: str, input_sha256: str) -> str:
    return f"listings/ended/{hashes.digest([flow, bundle_id, input_sha256])}/"


def end_marker(plan: Plan, attempt: int, *, erased: bool = False) -> str:
    # What an erasure left is not what a run on that input would give, so `--reuse` must miss it.
    taken = "erased" if erased else plan.input.sha256
    return f"{ended_prefix(plan.flow, plan.bundle_id, taken)}{attempt}-{plan.run_id}"


def erasure_key(erasure: Erasure) -> str:
    return f"erasures/{newest_first(erasure.at)}-{erasure.id}.json"


def ended_attempt(marker_key: str) -> int:
    return int(marker_key.rpartition("/")[2].partition("-")[0])


def listed_run(marker_key: str) -> str:
    return marker_key.rpartition("-")[2]


def segment_prefix(attempt: int, task_id: str = "") -> str:
    """The common start of the segment names of an attempt, or of one worker's task in it."""
    return f"{attempt:04d}-{task_id}"


def last_attempt(record_keys: Iterable[str]) -> int:
    return max((int(k.rpartition("-")[2].removesuffix(".json")) for k in record_keys), default=0)


class RunFolder:
    """Reads and writes `runs/ID/`."""

    def __init__(self, store: Store, run_id: str) -> None:
        self.store = store
        self.run_id = run_id
        self.prefix = f"runs/{run_id}/"
        self.input_key = f"{self.prefix}input.jsonl"
        self.undone_key = f"{self.prefix}undone.json"
        self.work = f"{self.prefix}work/"
        """The prefix of the workers' queues, which is deleted as each attempt ends."""

    def results_key(self, attempt: int) -> str:
        return f"{self.prefix}results-{attempt}.jsonl"

    def records(self) -> list[str]:
        """The names of the start and end records."""
        keys = [*self.store.keys(f"{self.prefix}start-"), *self.store.keys(f"{self.prefix}end-")]
        return [key.removeprefix(self.prefix) for key in keys]

    def attempts(self) -> int:
        return last_attempt(self.store.keys(f"{self.prefix}start-"))

    def start(self, attempt: int) -> StoredStart:
        return self.store.read(f"{self.prefix}start-{attempt}.json", StoredStart)

    def end(self, attempt: int) -> End | None:
        try:
            return self.store.read(f"{self.prefix}end-{attempt}.json", End)
        except Missing:
            return None

    def spending(self, attempt: int) -> str:
        """The prefix under which an attempt's processes tell each other what they have spent."""
        return f"{self.work}{attempt}/spent/"

    def delete_work(self) -> None:
        in_parallel(self.store.backend.delete, self.store.keys(self.work))

    def segments(self, start: str = "") -> list[ListEntry]:
        return list(self.store.backend.list(f"{self.prefix}recording/{start}"))

    def has_heartbeat(self, start: Start) -> bool:
        """Whether the attempt wrote within the heartbeat timeout, by the store's clock."""
        since = self.store.backend.now() - liveness.HEARTBEAT_TIMEOUT
        written = [f"recording/{segment_prefix(start.attempt)}"]
        if since - start.started_at < _COPIED:
            written.append(f"start-{start.attempt}.json")
        listed = (each for name in written for each in self.store.backend.list(self.prefix + name))
        return any(each.modified >= since for each in listed)

    def undo_begun(self) -> bool:
        return self.store.backend.size(self.undone_key) is not None

    def add_segment(self, stem: str, data: bytes) -> None:
        key = f"{self.prefix}recording/{stem}-{hashes.sha256(data)}.jsonl.gz"
        self.store.backend.create(key, data)

    def segment(self, name: str) -> bytes:
        key = f"{self.prefix}recording/{name}"
        data = self.store.get(key)
        if not name.endswith(f"-{hashes.sha256(data)}.jsonl.gz"):
            raise DamageError(f"{key} does not match its hash")
        return data

    def check_not_erased(self) -> None:
        """An attempt could bring an erased item back, from its own memory or a local journal."""
        rewrites.check_none(self.store, self.run_id)
        if (first := self.start(1)).erasures:
            plan = first.plan
            channel = f" --channel {plan.channel}" if plan.channel else ""
            raise UsageError(
                f"items were erased from run {self.run_id}, so it cannot be resumed; run the "
                f"others again: pinfold run {plan.flow}{channel} --input run:{self.run_id}"
            )

    def begin(self, start: Start) -> None:
        name = f"start-{start.attempt}.json"
        if start.attempt > 1:
            self.check_not_erased()
        if not self.store.create(self.prefix + name, start):
            raise UsageError(f"run {self.run_id} was just resumed by another process")
        # A later attempt writes these again, in case the first was killed before it could.
        first = start if start.attempt == 1 else self.start(1)
        marker = self.marker(name, start) if first is start else self.stored_marker("start-1.json")
        for key in start_markers(first):
            self.store.create(key, marker)

    def finish(self, plan: Plan, end: End) -> None:
        name = f"end-{end.attempt}.json"
        self.store.create(self.prefix + name, end)
        self.store.create(end_marker(plan, end.attempt), self.marker(name, end))

    def marker(self, name: str, record: Record) -> Marker:
        return Marker(run_id=self.run_id, name=name, sha256=hashes.sha256(seal(record)))

    def stored_marker(self, name: str) -> Marker:
        """Of the stored bytes: an earlier Pinfold's record, sealed anew, may gain fields."""
        unseal(Record, data := self.store.get(self.prefix + name), self.prefix + name)
        return Marker(run_id=self.run_id, name=name, sha256=hashes.sha256(data))


@dataclass(frozen=True)
class Run:
    """A run as one attempt left it: the latest, unless another is asked for."""

    folder: RunFolder
    start: StoredStart
    end: End | None

    @property
    def plan(self) -> Plan:
        return self.start.plan

    @property
    def id(self) -> str:
        return self.folder.run_id

    @property
    def as_of(self) -> datetime:
        """The time of its input. Commit 2816551 recorded none."""
        return self.plan.input.as_of or self.folder.start(1).started_at

    @property
    def is_dry(self) -> bool:
        """Commit 2816551 recorded neither `dry_run` nor `as_of`."""
        return self.plan.dry_run or not (self.plan.actions or self.plan.input.as_of)

    @property
    def began_at(self) -> datetime:
        """When its first attempt did."""
        return (self.start if self.start.attempt == 1 else self.folder.start(1)).started_at

    @cached_property
    def status(self) -> RunStatus:
        if self.end:
            return self.end.status
        # An erasure's new segments are no sign of life.
        if self.erasures or liveness.probe(self.start.started_by) == "gone":
            return "crashed"
        return "running" if self.folder.has_heartbeat(self.start) else "crashed"

    @property
    def erasures(self) -> list[RunErasure]:
        return self.start.erasures

    @property
    def erased(self) -> int:
        """How many input items have been erased. Its input and results no longer have them."""
        return sum(each.items for each in self.erasures)

    @property
    def erased_groups(self) -> int:
        """How many groups went with them. Their other members may have no line in the results."""
        return sum(each.groups for each in self.erasures)

    @property
    def erasure_note(self) -> str:
        """What has been erased and when, or nothing."""
        if not self.erasures:
            return ""
        actions = sum(each.actions for each in self.erasures)
        parts = [counted(self.erased, "item") if self.erased else "text that named a person"]
        parts += [counted(self.erased_groups, "group")] if self.erased_groups else []
        parts += [f"what would undo {counted(actions, 'action')}"] if actions else []
        days = dict.fromkeys(f"{each.at:%Y-%m-%d}" for each in self.erasures)
        return f"erased on {' and '.join(days)}: {', '.join(parts)}"

    def warn_if_erased(self) -> None:
        if self.erasures:
            logger.warning(f"run {self.id} is no longer whole; {self.erasure_note}")

    def check_flow(self, name: str | None) -> None:
        if name not in (None, self.plan.flow):
            raise UsageError(f'run {self.id} is of {self.plan.flow}; leave out the flow "{name}"')

    def check_stopped(self) -> None:
        if self.status == "running":
            raise UsageError(
                f"run {self.id} is still running on {self.start.started_by.host}; it counts as "
                f"crashed after {liveness.HEARTBEAT_TIMEOUT.seconds} seconds without a heartbeat"
            )

    def check_over(self) -> None:
        """Refuse a run that is going on, or that will."""
        if self.status == "running":
            raise UsageError(f"run {self.id} is still running; stop it, or wait for it to end")
        if self.status == "waiting":
            raise UsageError(
                f"run {self.id} is waiting; let it end, or stop it: pinfold cancel {self.id}"
            )

    def check_has_input(self) -> None:
        if not self.plan.input.read:
            raise UsageError(
                f"run {self.id} failed before it had read its input, so there is nothing to take "
                "up again; retry its Prefect flow run, or use: pinfold backfill"
            )

    def download_input(self, target: Path) -> None:
        self.check_has_input()
        self._download(self.folder.input_key, self.plan.input.sha256, target)

    def download_results(self, target: Path) -> None:
        if not self.end or not self.end.results:
            raise UsageError(f"run {self.id} has no results, since it is {self.status}")
        self._download(self.folder.results_key(self.end.attempt), self.end.results.sha256, target)

    def _download(self, key: str, sha256: str, target: Path) -> None:
        try:
            self.folder.store.download(key, sha256, target)
        except DamageError as error:
            if (commit := rewrites.unfinished(self.folder.store)) and key in commit.writes:
                unfinished = f"an erasure from run {self.id} is unfinished; {rewrites.FINISH}"
                raise DamageError(unfinished) from error
            raise


def load(store: Store, run_id: str, attempt: int = 0) -> Run:
    folder = RunFolder(store, run_id)
    attempt = attempt or folder.attempts() or 1
    return Run(folder, folder.start(attempt), folder.end(attempt))


def load_unless_damaged(store: Store, run_id: str) -> Run | None:
    # In a listing, one damaged run must not hide the others.
    try:
        return load(store, run_id)
    except DamageError as error:
        logger.warning(f"{error}; see: pinfold verify {run_id}")
        return None


def newest(store: Store, listing: str = "runs", *, page: int = 1000) -> Iterator[str]:
    return map(listed_run, store.keys(f"listings/{listing}/", page=page))


def being_erased(store: Store) -> set[str]:
    """Runs that a `gc` has begun to delete. What is left of them is not damage."""
    return {key.removeprefix("erasing/") for key in store.keys("erasing/")}


def resolve(store: Store, name: str) -> str:
    """The id of the run that `name` means: `latest`, or a unique prefix."""
    if name == "latest":
        if run_id := next(newest(store, page=1), None):
            return run_id
        raise UsageError(f"there is no run yet in {store.backend.url}; start one: pinfold run")
    found: set[str] = set()
    if re.fullmatch("[0-9a-f]{1,16}", name):
        for key in store.keys(f"runs/{name}"):
            found.add(key.split("/")[1])
            if len(found) > 1:
                raise UsageError(f'"{name}" begins {" and ".join(sorted(found))}; give more of it')
    if not found:
        raise UsageError(f'no run "{name}" in {store.backend.url}; list them with: pinfold runs')
    return found.pop()


def find(store: Store, name: str) -> Run:
    """The run that a person has named. They are told if it has been erased from."""
    run = load(store, resolve(store, name))
    run.warn_if_erased()
    return run
