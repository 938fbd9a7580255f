"""`pinfold checkout --branch`: one run as a commit in the project's own repository.

The commit has the files that ran. The input and the recording stay in the store, since git would
keep them beyond any erasure. Its one stage replays: a build could call an embedding model, and a
run would read today's input.
"""

import io
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from pinfold import cache, hashes, yaml_reader
from pinfold.bundles import git, pipeline_edits, transfer
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.bundle_stages import output_of
from pinfold.bundles.dvc_pipeline import containing_path
from pinfold.bundles.project import PARAMS, Project
from pinfold.errors import UsageError
from pinfold.history.checkout import GIT_BYTES, NOT_IN_GIT, check_paths
from pinfold.records.bundles import FROZEN, MANIFEST, Manifest
from pinfold.records.encoding import dumps
from pinfold.store import audit, runs

RESULTS = "build/results.jsonl"
_SCRIPT = f"{FROZEN}/replay.sh"

_PIPELINE = """\
# Run {run.id} of the flow {run.plan.flow}, on bundle {run.plan.bundle_id:.12}.
# `dvc repro` replays it from the store: no model call, no action, and no output but the stage's.
# It fails if a file here is not the one that ran, or if the results differ from the recorded ones.
stages:
  run:
    cmd: sh {script}
    always_changed: true
"""
_LOCK = """\
schema: '2.0'
stages:
  run:
    cmd: sh {script}
"""
_LOCKED_RESULTS = """\
    outs:
    - path: {path}
      hash: md5
      md5: {md5}
      size: {size}
"""
_REPLAY = """\
# Where the store is elsewhere on this machine, set PINFOLD_STORE.
[ -n "$PINFOLD_STORE" ] || PINFOLD_STORE={store}
export PINFOLD_STORE
exec pinfold replay {run} --sources .{out}
"""


class RunBranch(NamedTuple):
    branch: str
    commit: str
    parent: str | None
    """The run's commit where this repository has it, and otherwise HEAD."""
    not_in_git: list[str]


def create_branch(run: runs.Run, project: Project, name: str) -> RunBranch:
    root = project.root
    if (top := git.repository_root(root)) is None:
        raise UsageError(f"{root} is in no git repository; give a folder instead of --branch")
    _check_name(root, name)
    _check_replayable(run)
    own = git.commit_of(root, run.plan.commit) if run.plan.commit else None
    parent = own or git.commit_of(root)
    base = {each.path: each for each in git.tree_entries(root, parent)} if parent else {}

    def text_at(path: str) -> str:
        return (git.text_at(root, parent, path) if parent else None) or ""

    with cache.scratch() as scratch:
        bundle = transfer.materialise(run.folder.store, run.plan.bundle_id, scratch / "bundle")
        manifest = bundle.manifest
        check_paths(manifest)
        texts = _pipeline_files(run) | _dvc_files(project, parent)
        texts |= _with_params(text_at(PARAMS), manifest)
        if not {"/build/", "build/", "/build"} & set(text_at(".gitignore").splitlines()):
            texts[".gitignore"] = f"{text_at('.gitignore')}\n/{RESULTS}\n".lstrip()
        differing = _differing(root, bundle, base)
        left_out = _kept_from_git(root, manifest, differing, base)
        written = [path for path in differing if path not in left_out]
        texts[".gitattributes"] = _attributes(text_at(".gitattributes"), manifest)
        left_out |= {file.path for file in manifest.files if file.path in texts}
        texts[NOT_IN_GIT] = "".join(f"{path}\n" for path in sorted(left_out))

        gone = [RESULTS]
        if run.plan.dirty or not own:
            gone += left_out
            gone += _never_bundled(text_at("dvc.yaml"), run.plan.flow, manifest, base)
        changes: dict[str, Path | None] = {path: None for path in gone if path in base}
        changes |= {path: bundle.root / path for path in [*written, MANIFEST]}
        for number, (path, text) in enumerate(texts.items()):
            hashes.save([os.fsencode(text)], file := scratch / "texts" / str(number))
            changes[path] = file
        from_top = {os.path.relpath(root / path, top.resolve()): f for path, f in changes.items()}
        commit = git.commit_changes(top, parent, from_top, _message(run), scratch / "index")
    # With no old value, this refuses a branch that has been made meanwhile.
    git.run(
        root, "update-ref", "-m", f"pinfold checkout {run.id}", f"refs/heads/{name}", commit, ""
    )
    return RunBranch(name, commit, parent, sorted(left_out))


def _check_name(root: Path, name: str) -> None:
    reference = f"refs/heads/{name}"
    if git.try_run(root, "check-ref-format", "--branch", name) != name or name == "@":
        raise UsageError(f'"{name}" cannot name a git branch; give one such as runs/last-night')
    # The current branch of a new repository has no commit yet.
    if git.commit_of(root, reference) or git.try_run(root, "symbolic-ref", "HEAD") == reference:
        raise UsageError(f"the branch {name} exists already; name a new one")


def _check_replayable(run: runs.Run) -> None:
    audit.check_replayable(run, actions=False)
    assert run.end
    if run.end.waiting:
        run.check_over()
    if run.end.cut_short:
        raise UsageError(
            f"run {run.id} was cut short, so it has no ending to replay; finish it first: "
            f"pinfold run --resume {run.id}"
        )
    if run.end.unrecorded_connections:
        raise UsageError(
            f"run {run.id} made connections that are not recorded, so no commit could rebuild it; "
            f"see: pinfold replay {run.id}"
        )


def _pipeline_files(run: runs.Run) -> dict[str, str]:
    """The command is in a script, so that dvc.lock has no line that DVC might fold anew."""
    assert run.end
    store = run.folder.store
    pipeline, lock = _PIPELINE.format(run=run, script=_SCRIPT), _LOCK.format(script=_SCRIPT)
    if results := run.end.results:
        size = store.backend.size(run.folder.results_key(run.end.attempt))
        pipeline += f"    outs:\n      - {RESULTS}\n"
        lock += _LOCKED_RESULTS.format(path=RESULTS, md5=results.md5, size=size)
    url, out = shlex.quote(store.address.public_url), f" --out {RESULTS}" if results else ""
    script = _REPLAY.format(store=url, run=run.id, out=out)
    return {"dvc.yaml": pipeline, "dvc.lock": lock, _SCRIPT: script}


def _dvc_files(project: Project, parent: str | None) -> dict[str, str]:
    """What makes a clone a DVC repository, where the parent lacks it."""
    folder = os.path.relpath(project.dvc_folder, project.root)
    if parent and any(git.tree_entries(project.root, parent, [folder])):
        return {}
    return {f"{folder}/config": "", f"{folder}/.gitignore": "/config.local\n/tmp\n/cache\n"}


def _with_params(text: str, manifest: Manifest) -> dict[str, str]:
    """params.yaml with the params that ran, if it has others."""
    data: Any = {}
    with suppress(UsageError):
        data = yaml_reader.parse(text, PARAMS).data
    data = data if isinstance(data, dict) else {}
    before = dumps(data)
    for key, params in manifest.params.items():
        section = data.get(flow := key.partition(".")[0])
        data[flow] = (section if isinstance(section, dict) else {}) | {"params": params}
    if dumps(data) == before:
        return {}
    YAML().dump(data, written := io.StringIO())
    return {PARAMS: written.getvalue()}


def _differing(root: Path, bundle: Bundle, base: Mapping[str, git.GitEntry]) -> list[str]:
    """The bundle's files whose very bytes the parent does not have."""
    paths = [file.path for file in bundle.manifest.files]
    blobs = git.blob_ids(root, [bundle.root / path for path in paths])
    return [
        path
        for path, blob in zip(paths, blobs, strict=True)
        if path not in base or base[path].id != blob
    ]


def _kept_from_git(
    root: Path, manifest: Manifest, differing: list[str], base: Mapping[str, git.GitEntry]
) -> set[str]:
    """Indexes, large files, and what the team leaves to DVC, a submodule or a filter, or ignores.

    A filter may be one that encrypts. Git would overwrite an ignored file on a switch to the
    branch, and delete it on the way back.
    """
    elsewhere = [path.removesuffix(".dvc") for path in base if path.endswith(".dvc")]
    elsewhere += [path for path, entry in base.items() if entry.mode == git.SUBMODULE]
    new = set(differing)
    found = {
        file.path
        for file in manifest.files
        if file.path in new
        and (file.kind == "index" or file.size > GIT_BYTES or containing_path(file.path, elsewhere))
    }
    return found | git.filtered(root, differing) | git.ignored(root, new - found - base.keys())


def _attributes(theirs: str, manifest: Manifest) -> str:
    """No clone may change a line ending in a file that the replay will check."""
    tops = {file.path.partition("/")[0] for file in manifest.files} | {FROZEN}
    patterns = [f"/{top}{inside}" for top in sorted(tops) for inside in ("", "/**")]
    quoted = (pattern.replace("\\", "?").replace('"', "?") for pattern in patterns)
    ours = "".join(f'"{pattern}" -text -ident\n' for pattern in quoted)
    return f"{theirs}\n{ours}".lstrip()


def _never_bundled(
    pipeline: str, flow: str, manifest: Manifest, base: Mapping[str, git.GitEntry]
) -> Iterator[str]:
    """The parent's files that its bundle stage would take, and that the run did not have."""
    with suppress(UsageError, AttributeError, KeyError, TypeError):
        stages = pipeline_edits.parse(pipeline)["stages"].values()
        outputs = output_of(flow), output_of(None)
        found = [each for out in outputs for each in stages if out in each.get("outs", ())]
        deps = [dep.rstrip("/") for each in found[:1] for dep in each["deps"]]
        ran = {file.path for file in manifest.files}
        for path, entry in base.items():
            bookkeeping = path.endswith((".dvc", ".gitignore")) or entry.mode == git.SUBMODULE
            if containing_path(path, deps) and path not in ran and not bookkeeping:
                yield path


def _message(run: runs.Run) -> str:
    plan = run.plan
    edits = ", with uncommitted edits" if plan.dirty else ""
    return (
        f"Run {run.id} of {plan.flow}\n\n"
        f"Started: {run.start.started_at:%Y-%m-%d %H:%M:%S %Z}\n"
        f"Bundle: {plan.bundle_id}\n"
        f"Commit: {plan.commit or 'none'}{edits}\n"
    )
