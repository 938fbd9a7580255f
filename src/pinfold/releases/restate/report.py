"""What `pinfold restate` plans to do, and what came of it."""

from typing import Self

from pydantic import ConfigDict

from pinfold.history.serialization import IsoTime, NotInJson
from pinfold.records.encoding import Part
from pinfold.releases.restate.work import SourceWork


class ListedAction(Part):
    action: str
    key: str
    item: str
    run_id: str | None = None
    """The run that took it."""
    detail: str = ""


class RestatedRun(Part):
    restates: str
    items: int
    """How many it runs. A flow that groups, or a file that is rewritten, needs all of them."""
    output: str | None
    run_id: str | None = None
    status: str | None = None
    reason: str | None = None

    @classmethod
    def of(cls, work: SourceWork) -> Self:
        return cls(restates=work.source.run.id, items=len(work.items), output=work.output)


class ActionLists(Part):
    model_config = ConfigDict(frozen=False)

    to_undo: list[ListedAction] = []
    may_undo: list[ListedAction] = []
    """Those whose items need a new answer first, and that stay if it gives the same arguments."""
    to_take: list[ListedAction] = []
    """As far as the new answers are known."""
    irreversible: list[ListedAction] = []
    left: list[ListedAction] = []
    """Those that may be wrong, and that it does not undo."""


class RestateReport(ActionLists):
    flow: str
    channel: str
    bundle_id: str
    since: IsoTime | None
    has_older: bool
    items: int
    affected: int
    affected_items: list[str]
    live_calls: int
    cost: float | None
    """Both are estimates until it is `applied`, and then what it took."""
    runs: list[RestatedRun]
    stale_files: dict[str, str]
    """By run, an output file that may be wrong, and that is not rewritten."""
    notes: list[str]
    takes_actions: NotInJson[bool]
    applied: bool = False
    changed_items: list[str] = []
    """The affected items whose result is now another."""
    undone: list[ListedAction] = []
    taken: dict[str, int] = {}
    """For each action, how often it took effect."""
    errors: list[str] = []
    exit_status: NotInJson[int] = 0

    def add_error(self, message: str, exit_status: int = 1) -> None:
        self.errors.append(message)
        self.exit_status = self.exit_status or exit_status
