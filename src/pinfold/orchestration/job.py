"""What to execute, and what came of it."""

from dataclasses import dataclass
from pathlib import Path

from pinfold.bundles.copies import Bundle
from pinfold.recording.tape import Divergence
from pinfold.records.runs import End, Plan
from pinfold.specs import RunSettings
from pinfold.store import Store


@dataclass(frozen=True)
class Job:
    """A run that the store already has is resumed, or with `replay`, replayed."""

    store: Store
    plan: Plan
    bundle: Bundle
    input: Path
    """The snapshot that `plan.input` describes."""
    settings: RunSettings
    scratch: Path
    replay: bool = False
    borrows: str | None = None
    """Another run, whose recording answers every request that it has."""
    neighbour: str | None = None
    """The DVC remote, where the bundle has just been pushed there."""

    @property
    def results(self) -> Path:
        return self.scratch / "results.jsonl"


@dataclass(frozen=True)
class Finish:
    end: End
    """Of a replay: what the end record would have been."""
    divergence: Divergence | None = None
