"""What `restate` has to do about one past run."""

from dataclasses import dataclass, field

from pinfold.databases.address import is_table
from pinfold.engine import inputs
from pinfold.experiments.impact.preview import ActionRequests, Preview
from pinfold.history.current_items import Source
from pinfold.store.runs import Run


@dataclass
class SourceWork:
    source: Source
    preview: Preview
    grouped: bool
    file: str | None
    """The output file that is still the run's own."""
    affected: set[str]
    held_back: set[str] = field(default_factory=set)
    """The items that are not run for now, for want of an answer or of an undo."""
    rehearsal: Run | None = None
    answers: dict[str, ActionRequests | None] = field(default_factory=dict)
    """What the items asked for in the rehearsal, or later in the run. None for an error."""

    @property
    def can_run(self) -> bool:
        return not self.preview.error and (self.source.is_whole or not self.grouped)

    @property
    def items(self) -> set[str]:
        """Those to run."""
        source, affected = self.source, self.affected & self.source.items
        if not self.can_run or (self.grouped and self.held_back):
            return set()
        return source.items if affected and self._needs_all else affected - self.held_back

    @property
    def _needs_all(self) -> bool:
        return self.grouped or bool(self.file and self.source.is_whole and not self.held_back)

    @property
    def output(self) -> str | None:
        written = inputs.output_of(self.source.run)
        return written if is_table(written) else self.file if self._needs_all else None

    @property
    def to_rehearse(self) -> set[str]:
        """The others only have an action to mend, or come along for the output's sake."""
        changed = self.items.intersection(self.preview.affected)
        return self.items if changed and self.grouped else changed
