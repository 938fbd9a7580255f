"""The client, and the runs that it gives.

A run happens in a `pinfold run` process of its own. A bundle takes over its process's imports,
working directory and event loop, and may need other packages, so it cannot share the caller's.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Protocol

from pinfold import cache, credentials
from pinfold.bundles.project import Project, store_address
from pinfold.client import input_rows, results
from pinfold.engine import inputs
from pinfold.errors import PinfoldError, UsageError
from pinfold.history import listing, totals
from pinfold.history.approvals import (
    ApprovalReport,
    ApprovalRequest,
    Ballot,
    DecisionRequest,
    list_requests,
)
from pinfold.history.item_versions import ItemVersions
from pinfold.history.queries import RunSummary, run_summary
from pinfold.history.run_filter import RunFilter, Since, parse_since
from pinfold.log import logger
from pinfold.processes import commands
from pinfold.records.recording import Usage
from pinfold.records.runs import Counts, Purpose
from pinfold.store import Address, Store, runs
from pinfold.store.objects import IDENTITY
from pinfold.store.runs import RunStatus


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Place = str | os.PathLike[str]
Requests = ApprovalRequest | Iterable[ApprovalRequest] | str | int


class Client:
    """Runs a project's flows and reads its store. `place` is a project's folder, or a store.

    It may be shared between threads, and pickled.
    """

    def __init__(self, place: Place = ".") -> None:
        self._place, self._project = os.fspath(place), None
        if "://" in self._place:
            address = Address.from_env(self._place, {})
        else:
            folder = Path(place).expanduser().resolve()
            if not folder.is_dir():
                raise UsageError(f"{folder} is no folder; give a project's folder or a store's URL")
            self._place = str(folder)
            if (folder / IDENTITY).is_file() and not (folder / "dvc.yaml").is_file():
                address = Address(str(folder))
            else:
                store_alone = os.environ.get("PINFOLD_STORE")
                self._project = Project.nearest(folder) if store_alone else Project.find(folder)
                address = store_address(self._project)
        self._store = Store(address)

    def __repr__(self) -> str:
        return f"pinfold.Client({self._place!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the store's options, which may hold keys, since Prefect may persist a result."""
        return Client, (self._place,)

    def run(
        self,
        flow: str | None = None,
        input: Place | Iterable[Mapping[str, Any]] | ArrowStream | None = None,
        *,
        channel: str | None = None,
        rev: str | None = None,
        out: Place | None = None,
        limit: int | None = None,
        at: datetime | None = None,
        resume: str | None = None,
        dry_run: bool = False,
        incremental: bool | None = None,
        batch: bool | None = None,
        wait: bool = True,
        concurrency: int | None = None,
        env: Literal["locked", "current", "recorded"] | None = None,
    ) -> "RecordedRun":
        """Do what `pinfold run` does with these options, and wait for it.

        A run that fails is returned too, as is one that waits for a person, or without `wait` for
        a batch. `PinfoldError` is raised where none could start, or its results were not delivered.
        """
        if not (self._project or channel or resume):
            raise UsageError(f"{self!r} has no project to build a bundle from; give a channel")
        for name, number in {"limit": limit, "concurrency": concurrency}.items():
            if number is not None and not (isinstance(number, Integral) and number >= 1):
                raise UsageError(f"{name} must be a whole number from 1, not {number!r}")
        if env not in (None, "locked", "current", "recorded"):
            raise UsageError(f"env must be locked, current or recorded, not {env!r}")
        if flow is not None and not (isinstance(flow, str) and flow[:1] not in ("", "-")):
            raise UsageError('give the name of a flow first, as in client.run("triage", rows)')
        options: dict[str, object] = {"channel": channel, "rev": rev, "resume": resume, "at": at}
        options |= {
            "limit": limit,
            "concurrency": concurrency,
            "env": env,
            "dry_run": bool(dry_run),
        }
        options |= {"out": None if out is None else _from_here(out)}
        if incremental is not None:
            options["incremental" if incremental else "full"] = True
        if batch is not None:
            options["batch" if batch else "live"] = True
        options["no_wait"] = not wait
        variables = dict(os.environ) | _prefect_connection()
        root = self._project.root if self._project else None
        if root:
            variables["PINFOLD_PROJECT"] = str(root)
        with cache.scratch() as scratch:
            if isinstance(input, str | os.PathLike):
                options["input"] = _from_here(input)
            elif input is not None:
                input_rows.write(input, path := scratch / "rows.jsonl")
                options["input"], variables[input_rows.VARIABLE] = input_rows.SOURCE, str(path)
            answer = self._run_command(flow, options, root, variables)
        run = self.get_run(answer["run_id"])
        if run.status not in ("succeeded", "waiting"):
            logger.warning(f"run {run.id} {run.status}: {run.reason}")
        return run

    def _run_command(
        self, flow: str | None, options: dict[str, object], root: Path | None, env: dict[str, str]
    ) -> dict[str, Any]:
        words, address = filter(None, ["run", flow]), self._store.address
        try:
            return commands.run(*words, options=options, cwd=root, store=address, env=env)
        except commands.CommandFailed as failed:
            if "run_id" in failed.answer and "error" not in failed.answer:
                return failed.answer
            error = PinfoldError(str(failed))
            error.exit_status = failed.exit_status
            raise error from None

    def get_run(self, run: str = "latest") -> "RecordedRun":
        """The run with this id, or with an id that begins so."""
        return self._recorded(run_summary(runs.find(self._store, run)))

    def runs(
        self,
        *,
        flow: str | None = None,
        channel: str | None = None,
        since: Since | None = None,
        item: str | int | None = None,
        limit: int | None = None,
    ) -> list["RecordedRun"]:
        """The runs that match, newest first, as `pinfold runs` finds them."""
        if limit is not None and limit < 1:
            raise UsageError(f"limit must be a whole number from 1, not {limit!r}")
        only = RunFilter(flow, channel, parse_since(since))
        found = listing.list_runs(self._store, limit, only, None if item is None else str(item))
        return [self._recorded(each, each.item) for each in found]

    def approvals(self, run: str) -> list[ApprovalRequest]:
        """The run's actions that wait for a person, as `pinfold approve RUN` lists them."""
        return list_requests(runs.find(self._store, run)).pending

    def approve(
        self,
        run: str,
        what: Requests,
        *,
        set: Mapping[str, Any] | None = None,
        reason: str | None = None,
    ) -> ApprovalReport:
        """Approve requests as `approvals` gave them, or an item by its id. `set` corrects one.

        The run acts when it is resumed. `PinfoldError` is raised if another decision came first.
        """
        return self._decide(run, what, changes=set, reason=reason)

    def deny(self, run: str, what: Requests, *, reason: str | None = None) -> ApprovalReport:
        """Like `approve`. The item is rejected, and its actions are not taken."""
        return self._decide(run, what, deny=True, reason=reason)

    def _decide(self, run: str, what: Requests, **verdict: Any) -> ApprovalReport:
        found = runs.find(self._store, run)
        if isinstance(what, str | int):
            choice = DecisionRequest(item=str(what), **verdict)
        elif ids := {x.request_id for x in ([what] if isinstance(what, ApprovalRequest) else what)}:
            choice = DecisionRequest(requests=ids, **verdict)
        else:
            return ApprovalReport(run_id=found.id, pending=self.approvals(found.id))
        if (report := Ballot(found, choice).cast()).error:
            raise report.error
        return report

    def totals(
        self,
        by: str | Sequence[str] = (),
        *,
        flow: str | None = None,
        channel: str | None = None,
        since: Since | None = None,
    ) -> list[totals.Total]:
        """The cost of runs, evals and experiments, as `pinfold runs --by` adds it up."""
        only = RunFilter(flow, channel, parse_since(since))
        return totals.totals(self._store, totals.parse_keys(by), only)

    def _recorded(self, run: RunSummary, item: ItemVersions | None = None) -> "RecordedRun":
        return RecordedRun(
            id=run.run_id,
            flow=run.flow,
            status=run.status,
            reason=run.reason and credentials.redact(run.reason),
            counts=run.counts,
            skipped=run.input.skipped,
            usage=run.usage,
            purpose=run.purpose,
            channel=run.channel,
            bundle_id=run.bundle_id,
            commit=run.commit,
            started_at=run.started_at,
            ended_at=run.ended_at,
            started_by=run.started_by,
            undone=run.undone,
            item=item,
            _client=self,
            _attempt=run.attempt,
        )


@dataclass(frozen=True)
class RecordedRun:
    """A run as it was when the client read it."""

    id: str
    flow: str
    status: RunStatus
    reason: str | None
    counts: Counts
    skipped: int
    usage: Usage | None
    purpose: Purpose
    channel: str | None
    bundle_id: str
    commit: str | None
    started_at: datetime
    ended_at: datetime | None
    started_by: str
    undone: bool
    item: ItemVersions | None
    """From `runs(item=…)`: what handled that item."""
    _client: Client = field(repr=False, compare=False)
    _attempt: int = field(repr=False)

    def results(self) -> Iterator[results.ResultRow]:
        """Every item's result, accepted or not, in input order."""
        return results.read(self._stored())

    def to_arrow(self) -> Any:
        """The results as a `pyarrow.Table`."""
        return results.to_arrow(self._stored())

    def _stored(self) -> runs.Run:
        return runs.load(self._client._store, self.id, self._attempt)


def _from_here(place: Place) -> str:
    """A path is the caller's, and the run's process works in the project's folder."""
    if not isinstance(place, str):
        return str(Path(place).expanduser().absolute())
    return place and inputs.absolute(place, Path.cwd())


def _prefect_connection() -> dict[str, str]:
    """The caller may have chosen its server in code, or in a file in its own folder."""
    if "prefect" not in sys.modules:
        return {}
    from pinfold.prefect_api import server

    return server.connection_variables()
