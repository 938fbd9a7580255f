"""The work of the `bundle` stage: copy what it depends on, check the copy, write its manifest."""

import os
import re
import shutil
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue

from pinfold import hashes
from pinfold.artifacts.catalog import INDEXES, Catalog, identify, index_specs, path_of
from pinfold.bundles import dvc_pipeline, isolation, placeholders, secret_scan
from pinfold.bundles.project import PARAMS, Project
from pinfold.errors import UsageError
from pinfold.log import logger
from pinfold.records.bundles import FROZEN, MANIFEST, BundleFile, Flow, Manifest
from pinfold.records.encoding import dumps, encode
from pinfold.secrets import Secrets, declare


class Inspection(NamedTuple):
    """What importing a bundle's code reveals: its flows and their schemas."""

    flows: dict[str, Flow]
    schemas: dict[str, bytes]
    """The frozen files, by path."""


Inspect = Callable[[Path, Mapping[str, JsonValue]], Inspection]


def freeze(project: Project, inspect: Inspect, output: str) -> Manifest:
    isolation.check_command(project, output)
    graph = dvc_pipeline.read_graph(project, output)
    placeholders.refuse_placeholders(project.root, graph)
    _check_graph(project, graph)
    isolation.check_deps(project.root, graph)
    params = dvc_pipeline.bundled_params(project, graph.params)
    folder = project.root / output
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir(parents=True)
        for path in graph.files:
            hashes.save(hashes.chunks(project.root / path), folder / path)
        declare(folder)
        catalog = Catalog.read(folder)
        secrets = Secrets.from_env(catalog.pointers.values())
        secret_scan.check_files(secrets, folder, graph.files)
        secret_scan.check_derived(secrets, PARAMS, dumps(params), project.root / PARAMS)
        try:
            inspection = inspect(folder, params)
        except UsageError as error:
            # It may be about a param that params.yaml has, and that the stage does not list.
            _check_flow_params(project, re.findall(r"from (\w+)\.params\.", str(error)), params)
            raise isolation.explain_unlisted(project.root, graph, error) from None
        judges = {
            check.judge for each in catalog.policies.values() for check in each.judges.values()
        }
        isolation.check_flows(graph, inspection.flows, catalog.agents.keys() - judges)
        _check_flow_params(project, inspection.flows, params)
        for path, content in inspection.schemas.items():
            # A default such as `key: str = os.environ[…]` puts a key in a schema.
            name = "the {} schema of {}".format(*identify(path))
            secret_scan.check_derived(secrets, name, content.decode())
            hashes.save([content], folder / path)
        files = [describe(folder, path) for path in sorted([*graph.files, *inspection.schemas])]
        manifest = Manifest(flows=inspection.flows, params=params, files=files)
        hashes.save([encode(manifest)], folder / MANIFEST)
    except BaseException:
        os.chdir(project.root)
        shutil.rmtree(folder, ignore_errors=True)
        raise
    if problem := dvc_pipeline.input_dep_problem(project, manifest.flows):
        logger.warning(problem)
    return manifest


def describe(folder: Path, path: str) -> BundleFile:
    kind, name = identify(path)
    return BundleFile(path=path, kind=kind, name=name, **hashes.hash_file(folder / path)._asdict())


def _check_graph(project: Project, graph: dvc_pipeline.Graph) -> None:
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
    single = [out for out in graph.made if out.startswith(f"{INDEXES}/")]
    if single and INDEXES in graph.deps:
        raise UsageError(
            f"dvc.yaml: no one stage makes {INDEXES}; in the deps of the stage {graph.stage}, "
            f"list each index that it needs, such as {single[0]}"
        )
    indexes = index_specs(project.root, graph.indexes(project.root))
    for name, spec in indexes.items():
        if not dvc_pipeline.containing_path(spec.source, [*graph.sources, *graph.made]):
            raise UsageError(
                f"{indexes.documents[name].where('source')}: DVC would not notice a change to "
                f"{spec.source}; add it to the deps of the index stage in dvc.yaml"
            )
        if spec.model:
            _check_embedder_deps(graph, spec.model, indexes.documents[name].where("model"))


def _check_embedder_deps(graph: dvc_pipeline.Graph, pointer: str, where: str) -> None:
    path = next((each for each in graph.files if identify(each) == ("model", pointer)), None)
    if not (path and dvc_pipeline.containing_path(path, graph.earlier_deps)):
        raise UsageError(
            f"{where}: DVC would not notice a change to {path or path_of('model', pointer)}; add "
            f"it to the deps of the {'index' if path else 'bundle'} stage in dvc.yaml"
        )


def _check_flow_params(project: Project, flows: Iterable[str], bundled: Container[str]) -> None:
    for flow in flows:
        if project.section(flow).params and f"{flow}.params" not in bundled:
            raise UsageError(
                f'{PARAMS}: the params of {flow} would not be pinned; add "{flow}.params" to the '
                "params of the bundle stage in dvc.yaml"
            )
