"""Which prompts, indexes and models handled one input item in a run."""

import gzip
import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache as memoised
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import meta

from pinfold import cache, yaml_reader
from pinfold.errors import UsageError
from pinfold.history import cases
from pinfold.history.queries import ArtifactVersion
from pinfold.recording.item_tree import ItemNode, ItemTree
from pinfold.recording.reader import Recording
from pinfold.records.bundles import BundleFile, Kind, Manifest
from pinfold.records.encoding import Part
from pinfold.records.recording import Reply, Status, worst
from pinfold.records.runs import base_name
from pinfold.specs import AgentSpec, ParamError, Policy
from pinfold.store import Store
from pinfold.store.runs import Run, RunFolder

_Name = tuple[Kind, str]


class ItemVersions(Part):
    """What handled an item, its parts, and any group that it was a member of."""

    id: str
    status: Status | None
    """The worst among its results. None where the run has none for it."""
    steps: list[str]
    models: list[str]
    """Those that answered, as their providers name them."""
    artifacts: list[ArtifactVersion]
    """Its agents, with their prompts and model pointers, and the indexes that were searched."""


class VersionFinder:
    """Looks one item up in several runs. It is thread-safe."""

    def __init__(self, store: Store, item: str) -> None:
        self._store, self._item = store, item
        self._manifest, self._text = memoised(store.manifest), memoised(self._read_text)

    def in_run(self, run: Run) -> ItemVersions | None:
        """None where the run's input has no such item."""
        if not any(row["id"] == self._item for row in self._lines(run, results=False)):
            return None
        lines = self._lines(run, results=True) if run.end and run.end.results else []
        statuses = [line["status"] for line in lines if self._item in cases.rows_of(line)]
        tree, nodes = _tree_of(run, self._item)
        history = [each for node in nodes for each in tree.history(node)]
        calls = [call for _, _, made in history for call in made if not call.failure]
        replies = [Reply.model_validate(each.response) for each in calls if each.kind == "model"]
        touched = {step for step, _, _ in history}
        steps = [step for step in tree.steps if step in touched]
        manifest = self._manifest(run.plan.bundle_id)
        used: set[_Name] = {("index", each.name) for each in calls if each.kind == "retrieval"}
        used |= {("model", each.fallback) for each in replies if each.fallback}
        others = {step.name for step in (run.end.steps if run.end else ()) if step.kind != "agent"}
        for agent in {base_name(step) for step in touched - others}:
            used.update(self._names_of_agent(manifest, agent, run.plan.flow))
        return ItemVersions(
            id=self._item,
            status=worst(statuses) if statuses else None,
            steps=steps,
            models=list(dict.fromkeys(each.model for each in replies if each.model)),
            artifacts=[ArtifactVersion.of(f) for f in manifest.files if (f.kind, f.name) in used],
        )

    def _lines(self, run: Run, *, results: bool) -> list[dict[str, Any]]:
        """The lines of the input or the results in which the id occurs."""
        quoted = _quoted(self._item)
        with cache.scratch() as scratch:
            (run.download_results if results else run.download_input)(path := scratch / "lines")
            with path.open("rb") as file:
                return [json.loads(line) for line in file if quoted in line]

    def _names_of_agent(self, manifest: Manifest, agent: str, flow: str) -> Iterator[_Name]:
        files = {(each.kind, each.name): each for each in manifest.files}
        if not (file := files.get(("agent", agent))):
            return
        yield "agent", agent
        try:
            spec = yaml_reader.parse(self._text(file), file.path).validate(AgentSpec)
            spec = spec.with_params(manifest.flow_params(flow))
            prompts = self._prompts_of(spec, files)
            policy = files.get(("policy", spec.policy or ""))
            judges = self._policy(policy).judges.values() if policy else ()
        except (UsageError, ParamError, jinja2.TemplateError):  # It is another Pinfold's.
            spec, prompts, judges = None, None, ()
        for check in judges:
            yield from self._names_of_agent(manifest, check.judge, flow)
        if spec and prompts is not None:
            yield "model", spec.model
            yield from (("prompt", name) for name in prompts)
        else:
            yield from (name for name in files if name[0] in ("prompt", "model"))

    def _policy(self, file: BundleFile) -> Policy:
        return yaml_reader.parse(self._text(file), file.path).validate(Policy)

    def _prompts_of(self, spec: AgentSpec, files: dict[_Name, BundleFile]) -> set[str] | None:
        """With those that they include. None where code chooses, so that it may be any."""
        if spec.instructions is None:
            return None
        found: set[str] = set()
        waiting = [spec.instructions, *_included(spec.message or "")]
        while waiting:
            if (name := waiting.pop()) is None:
                return None
            if name not in found and (file := files.get(("prompt", name))):
                found.add(name)
                waiting += _included(self._text(file))
        return found

    def _read_text(self, file: BundleFile) -> str:
        with cache.scratch() as scratch:
            self._store.download(file.key, file.sha256, path := Path(scratch, "text"))
            return yaml_reader.read_text(path, file.path)


def _included(template: str) -> list[str | None]:
    names = meta.find_referenced_templates(jinja2.Environment().parse(template))
    return [name and name.removesuffix(".md") for name in names]


def _quoted(item: str) -> bytes:
    return json.dumps(item, ensure_ascii=False).encode(errors="surrogatepass")


def _tree_of(run: Run, item: str) -> tuple[ItemTree, list[ItemNode]]:
    """The item with its parts and its groups. A group's id is known only once it is read."""
    ids = {item}
    while True:
        tree = ItemTree(Recording.of(replace(run, folder=_Excerpt(run.folder, ids))))
        nodes = [tree.input(item)]
        seen = set(nodes)
        for node in nodes:
            nodes += (new := [each for each in (*node.parts, *node.groups) if each not in seen])
            seen.update(new)
        groups = {group.id for node in nodes for group in node.groups}
        if groups <= ids:
            return tree, nodes
        ids |= groups


class _Excerpt(RunFolder):
    """A run whose segments have only the lines that name these items or their parts.

    To index every line of a large run would take many times longer than to search its bytes.
    """

    def __init__(self, folder: RunFolder, items: Collection[str]) -> None:
        super().__init__(folder.store, folder.run_id)
        quoted = [_quoted(each) for each in items]
        self._wanted = [*quoted, *(each[:-1] + b"/" for each in quoted)]

    def segment(self, name: str) -> bytes:
        header, _, body = gzip.decompress(super().segment(name)).partition(b"\n")
        present = [each for each in self._wanted if each in body]
        lines = body.splitlines() if present else []
        kept = [line for line in lines if any(each in line for each in present)]
        return gzip.compress(b"\n".join([header, *kept]), compresslevel=0)
