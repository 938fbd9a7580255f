"""`pinfold checkout`: one run as a git and DVC project that needs nothing but itself."""

import shutil
from pathlib import Path

from pinfold import hashes
from pinfold.bundles import dvc_pipeline, git, transfer
from pinfold.environments import virtualenvs, wheels
from pinfold.errors import DamageError, UsageError
from pinfold.records.bundles import FROZEN, MANIFEST, Manifest
from pinfold.store import Address, Store, audit, runs
from pinfold.store.objects import in_parallel

_STORE = ".pinfold/store"
GIT_BYTES = 1 << 20
"""The largest file that a checkout adds to git."""
NOT_IN_GIT = f"{FROZEN}/not-in-git.txt"
"""On a branch, the bundle's files that only the store has. Those on disk may be any version."""

_PIPELINE = """\
stages:
  run:
    cmd: >-
      PINFOLD_STORE={store} pinfold replay {run} --sources . --out build/results.jsonl
    always_changed: true
    deps:
      - {store}
    outs:
      - build/results.jsonl
"""

_GUIDE = """\
# Run {run}

This folder holds all of one run of the flow `{plan.flow}`: its code, artifacts, input, every
answer that it got from outside, and its results.

| | |
|---|---|
| started | {start.started_at:%Y-%m-%d %H:%M:%S} UTC, by {start.started_by.user} |
| bundle | `{plan.bundle_id}` |
| commit | `{plan.commit}`{dirty} |
| Python | {start.environment.python} |

```sh
pip install --no-deps -r environment/requirements.txt   # in a new virtual environment
dvc repro                                                # replay, and write build/results.jsonl
pinfold show {run}
```

`dvc repro` executes the code here on the recorded answers. It calls no model and takes no action.
It fails if a file here is not the one that ran, or if the results differ from the recorded ones.
Hand over the whole folder: a git clone lacks `.dvc/cache`.
"""


def check_out(run: runs.Run, target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} is not an empty folder; name a new one")
    source = run.folder.store
    keys = audit.check_replayable(run)
    existed = target.exists()
    try:
        store = Store(Address(str(target / _STORE)))
        in_parallel(lambda key: hashes.save(source.backend.read(key), target / _STORE / key), keys)
        audit.check_replayable(runs.load(store, run.id))
        _write_project(run, store, target.absolute())
    except BaseException:
        shutil.rmtree(target, ignore_errors=True)
        if existed:
            target.mkdir()
        raise


def _write_project(run: runs.Run, store: Store, root: Path) -> None:
    manifest = store.manifest(run.plan.bundle_id)
    check_paths(manifest)
    transfer.materialise(store, manifest.id, root)
    recorded = run.start.environment
    recipe = virtualenvs.recipe(recorded)
    requirements = [*(f"# Cannot be rebuilt: {each}" for each in recipe.lost), *recipe.requirements]
    if recorded.pinfold:
        wheel = f"environment/{wheels.wheel_name(recorded.distributions['pinfold'].version)}"
        transfer.fetch(store, recorded.pinfold, root / wheel)
        requirements.append(f"./{wheel}")
    dirty = ", with uncommitted edits" if run.plan.dirty else ""
    for path, text in {
        "dvc.yaml": _PIPELINE.format(store=_STORE, run=run.id),
        "AUDIT.md": _GUIDE.format(run=run.id, plan=run.plan, start=run.start, dirty=dirty),
        "environment/requirements.txt": "\n".join([*requirements, ""]),
        ".gitattributes": "* -text\n",
        ".gitignore": "/build/results.jsonl\n__pycache__/\n",
    }.items():
        hashes.save([text.encode()], root / path)
    git.run(root, "init", "-q")
    dvc_pipeline.init_repository(root)
    large = [file.path for file in manifest.files if file.kind == "index" or file.size > GIT_BYTES]
    dvc_pipeline.run_dvc(root, "add", "--", _STORE, *large)
    git.commit_all(root, f"Run {run.id} of {run.plan.flow}")


def check_paths(manifest: Manifest) -> None:
    for file in manifest.files:
        if {".git", ".dvc", ".pinfold"} & set(file.path.casefold().split("/")):
            raise UsageError(f"the bundle holds {file.path}, which would take over the checkout")


def check_sources(manifest: Manifest, folder: Path) -> None:
    """Fail unless the files in `folder` are the ones that the replay executes."""
    listing = folder / NOT_IN_GIT
    left_out = listing.read_text("utf-8").splitlines() if listing.is_file() else []
    held = [(file.path, file.sha256) for file in manifest.files if file.path not in left_out]
    for path, sha256 in [(MANIFEST, manifest.id), *held]:
        file = folder / path
        if not file.is_file() or hashes.sha256_chunks(hashes.chunks(file)) != sha256:
            raise DamageError(
                f"{file} is not the file that ran; put it back: git restore . && dvc checkout"
            )
