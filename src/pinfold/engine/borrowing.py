"""Borrowing other runs' calls: which of them still fit the bundle that is running."""

import ast
from contextlib import suppress
from functools import cache, cached_property, lru_cache

from pinfold import yaml_reader
from pinfold.agents import source_scan
from pinfold.artifacts.import_guard import SRC
from pinfold.bundles.bundle import Bundle
from pinfold.engine.job import BorrowedRecording
from pinfold.recording import stand_ins
from pinfold.recording.reader import Recording
from pinfold.records.bundles import BundleFile
from pinfold.records.recording import Call, Outcome
from pinfold.records.variation import Variation
from pinfold.store import Store, runs
from pinfold.store.backend import Missing


class BundleChanges:
    """The files that differ between a lender's bundle and the running one.

    A model's request holds all that decides its answer. A tool's holds only its arguments.
    """

    def __init__(self, store: Store, lender: str, bundle: Bundle) -> None:
        self._store, self._bundle = store, bundle
        old, new = set(store.manifest(lender).files), set(bundle.manifest.files)
        self._replaced = old - new
        self._files = [file for file in old ^ new if not file.is_frozen]
        self.kinds = {file.kind for file in self._files}
        self.reach_tool = cache(self._reach_tool)

    def _reach_tool(self, name: str) -> bool:
        """Whether they may alter what a tool returns. Any tool may read a data file."""
        if self.kinds & {"lock", "data"}:
            return True
        if not (homes := self._homes.get(name)):  # It is an MCP server's, or a library's.
            return "code" in self.kinds or any(map(self._had_other_servers, self._replaced))
        if len(homes) > 1 and self.kinds & {"code", "agent", "policy"}:
            return True  # The name may now stand for another of them.
        root = self._bundle.root
        used = source_scan.imported_modules(source_scan.source_folders(root), homes, packages=True)
        return not {root / file.path for file in self._files}.isdisjoint(m.file for m in used)

    @cached_property
    def _homes(self) -> dict[str, list[str]]:
        """For the name of each function in the bundle, the modules that define one."""
        paths = (file.path for file in self._bundle.manifest.files if file.path.endswith(".py"))
        names = [p.removeprefix(f"{SRC}/").removesuffix(".py").replace("/", ".") for p in paths]
        homes: dict[str, list[str]] = {}
        folders = source_scan.source_folders(self._bundle.root)
        for module in source_scan.imported_modules(folders, names):
            for node in ast.walk(module.tree):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    homes.setdefault(node.name, []).append(module.name)
        return homes

    def _had_other_servers(self, old: BundleFile) -> bool:
        def servers(content: bytes) -> object:
            spec = yaml_reader.parse(yaml_reader.decode(content, old.path), old.path).data
            return spec.get("mcp") if isinstance(spec, dict) else None

        if old.kind != "agent" or not (path := self._bundle.root / old.path).exists():
            return False
        return servers(self._store.get(old.key)) != servers(path.read_bytes())


class Borrower:
    """Gives a tape the calls of a job's lenders."""

    def __init__(
        self, store: Store, bundle: Bundle, terms: BorrowedRecording, variation: Variation
    ) -> None:
        self._terms, self._variation = terms, variation
        changes_since = cache(lambda bundle_id: BundleChanges(store, bundle_id, bundle))
        self.lenders: list[tuple[Recording, BundleChanges]] = []
        for run_id in terms.run_id, *terms.others:
            with suppress(Missing):  # `gc` may have taken it before the run was resumed.
                run = runs.load(store, run_id)
                self.lenders.append((recording_of(run), changes_since(run.plan.bundle_id)))

    def reusable(self, step: str, item: str) -> tuple[list[Call], Outcome | None]:
        """The calls that fit, and the first lender's outcome. Of equal calls, the last wins."""
        calls, outcome = list[Call](), None
        for recording, changes in reversed(self.lenders) if self._terms.covers(step) else ():
            lent, outcome = recording.reusable(step, item)
            calls += (_marked(call) for call in lent if self._fits(call, changes))
        return calls, outcome

    def _fits(self, call: Call, changes: BundleChanges) -> bool:
        if call.kind == "model":
            return self._terms.models
        if call.kind == "tool" and (
            call.step in self._terms.live_tools_in or changes.reach_tool(call.name)
        ):
            return False
        return stand_ins.may_borrow(self._variation, call)


def _marked(call: Call) -> Call:
    return call.model_copy(update={"borrowed": True}) if call.kind == "model" else call


def recording_of(run: runs.Run) -> Recording:
    """A recording that is only read, and so can be shared by the trials of one process."""
    if run.end is None:
        return Recording.of(run)
    return _shared_recording(run.folder.store, run.id, tuple(run.end.segments))


@lru_cache(maxsize=8)
def _shared_recording(store: Store, run_id: str, segments: tuple[str, ...]) -> Recording:
    return Recording(runs.RunFolder(store, run_id), segments)
