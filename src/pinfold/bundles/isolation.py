"""Checks that keep flows apart, in a project where a flow has a bundle stage of its own.

Such stages list single files, so it is easy to list too much or too little.
"""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from pinfold.bundles import dvc_pipeline
from pinfold.bundles.bundle_stages import owner_of
from pinfold.bundles.dvc_pipeline import Graph, containing_path
from pinfold.bundles.project import Project
from pinfold.errors import UsageError
from pinfold.log import logger
from pinfold.records.bundles import Flow
from pinfold.secrets import DECLARATION


def check_command(project: Project, output: str) -> None:
    """A stage that was copied from another flow's may still have that one's command."""
    if not dvc_pipeline.inside_stage():
        return
    stage = os.environ["DVC_STAGE"].rpartition(":")[2]
    names = dvc_pipeline.read_bundle_stages(project).names
    expected = [out for out, name in names.items() if name == stage]
    if expected and output not in expected:
        raise UsageError(
            f"dvc.yaml: the stage {stage} has the output {expected[0]}, so its command must be: "
            f"{dvc_pipeline.build_command(expected[0])}"
        )


def check_deps(root: Path, graph: Graph) -> None:
    if not graph.bundle_stages.owners:
        return
    if (root / DECLARATION).exists() and DECLARATION not in graph.files:
        raise UsageError(
            f"dvc.yaml: the secrets that {DECLARATION} names would be stored with this bundle's "
            f"runs; add it to the deps of the stage {graph.stage}"
        )
    for key in graph.params:
        if _is_foreign(graph, flow := key.partition(".")[0]):
            raise UsageError(
                f"dvc.yaml: the stage {graph.stage} does not build the flow {flow}; take {key} "
                "out of its params"
            )
    # Before any import, which would fail on whatever else that flow lacks here.
    for flow in [*graph.bundle_stages.owners, *graph.bundle_stages.sharing]:
        path = f"flows/{flow}.py"
        held = _is_foreign(graph, flow) and path in graph.files
        if held and f"def {flow}(".encode() in (root / path).read_bytes():
            raise _holds_foreign_flow(graph, flow, path)


def check_flows(graph: Graph, flows: Mapping[str, Flow], agents: Collection[str]) -> None:
    if (owner := owner_of(graph.output)) and owner not in flows:
        raise UsageError(
            f'dvc.yaml: no dep of the stage {graph.stage} defines a flow "{owner}"; list its file, '
            f"such as flows/{owner}.py"
        )
    for name in flows:
        if _is_foreign(graph, name):
            module = flows[name].entrypoint.partition(":")[0].replace(".", "/")
            path = next(filter(graph.files.__contains__, [f"{module}.py", f"{module}/__init__.py"]))
            raise _holds_foreign_flow(graph, name, path)
    used = {agent for flow in flows.values() for agent in flow.agents}
    if len(graph.bundle_stages.outputs) > 1 and (unused := sorted(set(agents) - used)):
        logger.warning(
            f"dvc.yaml: the stage {graph.stage} holds the agent {unused[0]}, which no flow of it "
            "uses, and an edit to that would change the bundle; in its deps, list only the "
            "artifacts that it needs"
        )


def _holds_foreign_flow(graph: Graph, flow: str, path: str) -> UsageError:
    dep = containing_path(path, graph.deps)
    fix = (
        "give each flow a file of its own, and list only this stage's"
        if dep == path
        else f"in its deps, replace {dep} with the files in it that this stage needs"
    )
    return UsageError(
        f"dvc.yaml: the stage {graph.stage} does not build the flow {flow}, but holds {path}, "
        f"which defines it; {fix}"
    )


def _is_foreign(graph: Graph, flow: str) -> bool:
    return graph.bundle_stages.find(flow) != graph.output and bool(graph.bundle_stages.owners)


def explain_unlisted(root: Path, graph: Graph, error: UsageError) -> UsageError:
    """The bundle lacks an artifact. Where the working tree has it, say what is really wrong."""
    found = re.search(r"there is no (artifacts/\S+);.*", str(error))
    if not (found and (root / found[1]).exists()) or containing_path(found[1], graph.deps):
        return error
    return UsageError(
        f"{str(error)[: found.start()]}{found[1]} is not in the bundle; add it to the deps of the "
        f"stage {graph.stage} in dvc.yaml"
    )
