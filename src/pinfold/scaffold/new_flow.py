"""`pinfold init --flow`: adding a flow that has a bundle stage of its own."""

import keyword
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pinfold.artifacts.catalog import SpecsByName, path_of, paths_by_name
from pinfold.bundles import dvc_pipeline, git, pipeline_edits
from pinfold.bundles.bundle_stages import output_of
from pinfold.bundles.dvc_pipeline import Graph, containing_path
from pinfold.bundles.project import PARAMS, Project
from pinfold.environments import lockfile
from pinfold.errors import UsageError
from pinfold.scaffold import merge
from pinfold.scaffold.new_project import read_existing, template_files
from pinfold.secrets import DECLARATION
from pinfold.specs import Pointer

_BUNDLED = {
    "artifacts/agents/classify.yaml": "artifacts/agents/{}.yaml",
    "artifacts/policies/classify.yaml": "artifacts/policies/{}.yaml",
    "artifacts/prompts/classify.md": "artifacts/prompts/{}.md",
    "flows/classify.py": "flows/{}.py",
    "tasks/schemas.py": "tasks/{}.py",
}
"""Each file of the minimal template that the new flow starts from, and where it goes."""
_OTHERS = {
    "data/cases.csv": "data/{}-cases.csv",
    "data/items.csv": "data/{}.csv",
    "evals/classify.yaml": "evals/{}.yaml",
    PARAMS: PARAMS,
}
_RESERVED = ("pinfold", "true", "false", "null", "id", "text")
"""Names that the new files, or YAML, give another meaning."""

_STAGES = """\
bundle-{flow}:
  cmd: pinfold build bundle {flow}
  deps:
{deps}
  params:
    - {flow}.params
  outs:
    - {output}

run-{flow}:
  cmd: pinfold run {flow} --reuse --out build/results-{flow}.jsonl --metrics build/metrics-{flow}.json
  deps:
    - {output}
    - data
  params:
    - {flow}.run.input
  outs:
    - build/results-{flow}.jsonl
  metrics:
    - build/metrics-{flow}.json
"""  # noqa: E501


class AddedFlow(NamedTuple):
    files: list[str]
    extended: list[str]
    narrowed: list[str]
    """The bundle stages that listed a folder which now has one of the new files."""
    committed: bool


def add_flow(root: Path, flow: str) -> AddedFlow:
    if not (root / "dvc.yaml").is_file():
        raise UsageError(f"{root} has no dvc.yaml; first make a project there, without --flow")
    project = Project(root.resolve())
    _check_name(project, flow)
    added = _sample_files(project, flow)
    section = added.pop(PARAMS)
    if taken := read_existing(root, added):
        raise UsageError(f"{min(taken)} exists already; give the flow another name")
    stages = dvc_pipeline.read_bundle_stages(project)
    graphs = [dvc_pipeline.read_graph(project, output) for output in stages.outputs]
    theirs = read_existing(root, ["dvc.yaml", PARAMS])
    pipeline, narrowed = theirs["dvc.yaml"].decode(), []
    for graph in graphs:
        pipeline, before = _leave_out(added, graph, pipeline), pipeline
        narrowed += [graph.stage] if pipeline != before else []
    deps = [*(path.format(flow) for path in _BUNDLED.values()), *_shared_files(project, graphs)]
    listed = "\n".join(f"    - {pipeline_edits.scalar(path)}" for path in sorted(deps))
    new_stages = _STAGES.format(flow=flow, deps=listed, output=output_of(flow))
    extended = {
        "dvc.yaml": merge.add_stages(pipeline.encode(), new_stages),
        PARAMS: (PARAMS in theirs and merge.merge_file(PARAMS, theirs[PARAMS], section)) or section,
    }
    # Edits that the user has not committed are not for Pinfold to commit.
    committed = bool(git.repository_root(root)) and not git.uncommitted(root, extended)
    for path, content in (added | extended).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content)
    if committed:
        git.commit_all(root, f"Add the flow {flow}", git.not_ignored(root, [*added, *extended]))
    return AddedFlow(sorted(added), sorted(extended), narrowed, committed)


def _check_name(project: Project, flow: str) -> None:
    if not re.fullmatch("[a-z][a-z0-9_]*", flow) or keyword.iskeyword(flow) or flow in _RESERVED:
        raise UsageError(
            f'"{flow}" cannot name a flow; give a Python function\'s name in lower case, such as '
            "sort_mail"
        )
    if flow in project.sections():
        raise UsageError(f'{PARAMS} has "{flow}" already; give the flow another name')
    for stage in dvc_pipeline.read_stages(project):
        if stage.name in (f"bundle-{flow}", f"run-{flow}") or output_of(flow) in stage.outs:
            raise UsageError(f"dvc.yaml has the stage {stage.name}; give the flow another name")
    for folder in "flows", "tasks":
        if (project.root / folder / flow).exists():
            raise UsageError(f"{folder}/{flow} exists already; give the flow another name")


def _sample_files(project: Project, flow: str) -> dict[str, bytes]:
    template = dict(template_files("minimal"))
    places = {old: new.format(flow) for old, new in (_BUNDLED | _OTHERS).items()}
    names = places | {"classify": flow, "tasks.schemas": f"tasks.{flow}"}
    pattern = re.compile("|".join(map(re.escape, names)))
    files = {}
    for old, new in places.items():
        text = template[old].decode()
        if not old.startswith("data/"):
            text = pattern.sub(lambda found: names[found[0]], text)
        if old.startswith("evals/"):
            text = text.replace("cases:", "# Model-written and model-labelled samples.\ncases:")
        files[new] = text.encode()
    if "default" not in paths_by_name(project.root, "model"):
        files[path_of("model", "default")] = template[path_of("model", "default")]
    return files


def _shared_files(project: Project, graphs: list[Graph]) -> Iterator[str]:
    """What the new flow has in common with the others."""
    root, pointers = project.root, paths_by_name(project.root, "model")
    names = ["default"]
    if "default" in pointers:
        names += SpecsByName(root, "model", Pointer, names)["default"].fallback
    yield from (pointers.get(name, path_of("model", name)) for name in dict.fromkeys(names))
    optional = ["flows/__init__.py", "tasks/__init__.py", DECLARATION]
    yield from (path for path in optional if (root / path).exists())
    yield from (name for name in lockfile.NAMES if any(name in each.files for each in graphs))


def _leave_out(new: Collection[str], graph: Graph, pipeline: str) -> str:
    """Replace each dep that would take in a new file with the files and folders that it has now."""
    # The new flow may well get a pointer or an index of its own next.
    new = [*new, path_of("model", "next"), path_of("index-spec", "next")]
    crowded = {folder.as_posix() for path in new for folder in PurePosixPath(path).parents}

    def widest(path: str) -> str:
        around = (each.as_posix() for each in reversed(PurePosixPath(path).parents))
        return next((each for each in around if each not in crowded), path)

    # What `dvc add` keeps belongs in the bundle even where it has not been pulled.
    held = [*graph.files, *graph.added_md5, *graph.made]
    for dep in filter(crowded.__contains__, graph.deps):
        paths = sorted({widest(path) for path in held if containing_path(path, [dep])} - {dep})
        edited = pipeline_edits.replace_dep(pipeline, graph.stage, dep, paths)
        if edited is None:
            raise UsageError(
                f"dvc.yaml: the stage {graph.stage} would take in the new flow's files; in its "
                f"deps, replace {dep} with: {', '.join(paths) or 'nothing'}"
            )
        pipeline = edited
    return pipeline
