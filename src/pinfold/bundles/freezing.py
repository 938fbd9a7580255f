"""The work of the `bundle` stage: copy what it depends on, check the copy, write its manifest."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue

from pinfold import hashes
from pinfold.artifacts.catalog import Catalog, identify, index_specs
from pinfold.bundles import pipeline
from pinfold.bundles.project import PARAMS, Project
from pinfold.errors import UsageError
from pinfold.records.bundles import BUNDLE_FOLDER, FROZEN, MANIFEST, File, Flow, Manifest
from pinfold.records.encoding import encode
from pinfold.secrets import Secrets

_KEY_FILE = re.compile(r"(.*/)?(\.env(\.(?!example|sample|template).+)?|\.netrc|id_(rsa|ed25519))")
_SEARCHED_BYTES = 8 << 20


class Findings(NamedTuple):
    """What only a look at the running code can tell."""

    flows: dict[str, Flow]
    schemas: dict[str, bytes]
    """The frozen files, by path."""


Inspect = Callable[[Path, Mapping[str, JsonValue]], Findings]


def freeze(project: Project, inspect: Inspect) -> Manifest:
    graph = pipeline.read(project)
    _check_graph(project, graph)
    params = pipeline.bundled_params(project, graph.params)
    folder = project.root / BUNDLE_FOLDER
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir(parents=True)
        for path in graph.files:
            hashes.save(hashes.chunks(project.root / path), folder / path)
        _refuse_secrets(folder, graph.files)
        findings = inspect(folder, params)
        _check_flow_params(project, findings.flows, params)
        for path, content in findings.schemas.items():
            hashes.save([content], folder / path)
        manifest = Manifest(
            flows=findings.flows,
            params=params,
            files=[describe(folder, path) for path in sorted([*graph.files, *findings.schemas])],
        )
        hashes.save([encode(manifest)], folder / MANIFEST)
    except BaseException:
        os.chdir(project.root)
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return manifest


def describe(folder: Path, path: str) -> File:
    kind, name = identify(path)
    return File(path=path, kind=kind, name=name, **hashes.of_file(folder / path)._asdict())


def _check_graph(project: Project, graph: pipeline.Graph) -> None:
    for dep in graph.deps:
        if dep.split("/")[0] in ("..", FROZEN):
            raise UsageError(
                f"dvc.yaml: the bundle stage cannot hold {dep}; move it to a folder of the project"
            )
        if not (project.root / dep).exists():
            raise UsageError(f"dvc.yaml: the bundle stage depends on {dep}, which does not exist")
    for key in graph.params:
        if not re.fullmatch(r"[^.]+\.params", key):
            raise UsageError(
                f'dvc.yaml: the bundle stage lists the param "{key}"; list '
                f'"{key.split(".")[0]}.params", since a flow\'s params are bundled whole, and its '
                "run settings never"
            )
    indexes = index_specs(project.root)
    for name, spec in indexes.items():
        if not pipeline.under(spec.source, [*graph.sources, *graph.made]):
            raise UsageError(
                f"{indexes.documents[name].where('source')}: DVC would not notice a change to "
                f"{spec.source}; add it to the deps of the index stage in dvc.yaml"
            )


def _check_flow_params(
    project: Project, flows: Mapping[str, Flow], bundled: Mapping[str, JsonValue]
) -> None:
    for flow in flows:
        if project.section(flow).params and f"{flow}.params" not in bundled:
            raise UsageError(
                f'{PARAMS}: the params of {flow} would not be pinned; add "{flow}.params" to the '
                "params of the bundle stage in dvc.yaml"
            )


def _refuse_secrets(folder: Path, paths: list[str]) -> None:
    secrets = Secrets.of(Catalog.read(folder).pointers.values())
    for path in paths:
        if _KEY_FILE.fullmatch(path):
            raise UsageError(f"{path} would be stored in the bundle; list it in .dvcignore")
        file = folder / path
        if file.stat().st_size <= _SEARCHED_BYTES and (
            variable := secrets.found_in(file.read_text(errors="replace"))
        ):
            raise UsageError(
                f"{path} holds the value of {variable}, and would be stored in the bundle; "
                "read it from the environment instead"
            )
