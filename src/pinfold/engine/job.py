"""A job: the bundle, input and settings to execute. And the result of an attempt at it."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pinfold.bundles.bundle import Bundle
from pinfold.errors import PinfoldError
from pinfold.recording.divergence import Divergence
from pinfold.records.runs import Distribution, End, Plan
from pinfold.specs import Pointer, RunSettings
from pinfold.store import Store

INPUT = "input.jsonl"


@dataclass(frozen=True)
class BorrowedRecording:
    """Another run, whose recording answers every request that it has, where its call still fits."""

    run_id: str
    steps: frozenset[str] | None = None
    """Only in these steps. None is all of them."""
    others: Sequence[str] = ()
    """Further runs, for the calls that it lacks."""
    models: bool = True
    """False asks every model again, and borrows only what else the run got from outside."""
    live_tools_in: Sequence[str] = ()
    """The steps whose tools are called again."""

    def covers(self, step: str) -> bool:
        return self.steps is None or step in self.steps


@dataclass(frozen=True)
class Job:
    """A run that the store already has is resumed, or with `replay`, replayed."""

    store: Store
    plan: Plan
    bundle: Bundle
    settings: RunSettings
    scratch: Path
    replay: int = 0
    """The attempt to replay, if any."""
    borrows: BorrowedRecording | None = None
    neighbour: str | None = None
    """The DVC remote, where the bundle has just been pushed there."""
    preflight: bool = True
    """Whether a missing key or model is an error before the run starts, not a failed run."""
    startup_error: PinfoldError | None = None
    """Why a scheduled run could not start. Its attempt only records that."""
    startup_packages: dict[str, Distribution] | None = None
    """The packages of the process in which it could not."""

    def __getstate__(self) -> dict[str, Any]:
        """For another process: the store's address, without this one's connections."""
        return vars(self) | {"store": self.store.address}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, store=_store_at(pickle.dumps(state["store"])))

    @property
    def borrowed(self) -> BorrowedRecording | None:
        """A restatement's lenders are in its plan, so that any process can resume it."""
        if self.borrows or self.replay or not (past := self.plan.restates):
            return self.borrows
        return BorrowedRecording(past.run_id, others=past.lenders, live_tools_in=past.after_actions)

    @property
    def on_workers(self) -> bool:
        """Replays and experiments stay in one process, and so outlive their run's cluster."""
        alone = self.replay or self.plan.purpose in ("trial", "fork")
        return self.settings.task_runner != "threads" and not alone

    @property
    def in_batches(self) -> bool:
        """An eval or an experiment decides from each answer what to ask next, so it asks live."""
        return self.settings.batch and not (self.replay or self.plan.purpose in ("trial", "fork"))

    @property
    def on_other_machines(self) -> bool:
        settings = self.settings
        return self.on_workers and settings.task_runner == "dask" and bool(settings.scheduler)

    @property
    def fallbacks(self) -> Mapping[str, Pointer]:
        """The pointers that may stand in. An experiment's evidence is about one model alone."""
        return {} if self.plan.purpose in ("trial", "fork") else self.bundle.catalog.pointers

    @property
    def input(self) -> Path:
        """The snapshot that `plan.input` describes."""
        return self.scratch / INPUT

    @property
    def results(self) -> Path:
        return self.scratch / "results.jsonl"


@cache
def _store_at(address: bytes) -> Store:
    return Store(pickle.loads(address))


@dataclass(frozen=True)
class AttemptResult:
    end: End
    """In a replay, what the end record would have been."""
    divergence: Divergence | None = None
    on_stored_wheel: bool = False
    """Whether it took the Pinfold that made the run to replay it."""
