"""What `pinfold restate` plans to do, and what came of it."""

from pydantic import ConfigDict

from pinfold.history.serialization import IsoTime, NotInJson
from pinfold.records.encoding import Part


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


class RestateReport(Part):
    model_config = ConfigDict(frozen=False)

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
    to_undo: list[ListedAction]
    may_undo: list[ListedAction]
    """Those whose items need a new answer first, and that stay if it gives the same arguments."""
    irreversible: list[ListedAction]
    left: list[ListedAction]
    """Those that may be wrong, and that it does not undo."""
    notes: list[str]
    applied: bool = False
    changed_items: list[str] = []
    """The affected items whose result is now another."""
    undone: list[ListedAction] = []
    errors: list[str] = []
    exit_status: NotInJson[int] = 0

    def add_error(self, message: str, exit_status: int = 1) -> None:
        self.errors = [*self.errors, message]
        self.exit_status = self.exit_status or exit_status
