"""`--env`: choosing a command's packages, and starting the command again to have them."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pinfold.cli.command import Reexec
from pinfold.log import logger

if TYPE_CHECKING:
    from pinfold.environments.lockfile import Lock
    from pinfold.store.runs import Run


def choose(env: str | None) -> None:
    """Make the choice known to the trials and the DVC stages that this command starts."""
    from pinfold.environments import overlays

    os.environ[overlays.CHOICE] = env or ("locked" if overlays.enabled() else "current")


def enter_bundle(root: Path, lock: "Lock | None" = None) -> None:
    """Return only in a process that has the packages of the bundle in `root`."""
    from pinfold.environments import overlays

    if variables := overlays.variables(overlays.for_bundle(root, lock)):
        raise Reexec(Path(sys.executable), os.environ | variables)


def enter_run(run: "Run", env: str | None, *, replay: bool = False) -> list[str]:
    """Return only in a process with the packages for a past run, and list how they differ from it.

    For a replay, a lock that nobody asked for and that cannot be built is only a warning.
    """
    from pinfold.environments import lockfile, mismatches, overlays, snapshot, virtualenvs
    from pinfold.environments.installer import BuildFailed

    recorded, store = run.start.environment, run.folder.store
    if env == "recorded":
        python = virtualenvs.recorded_python(recorded, store)
        raise Reexec(python, virtualenvs.variables(python, sealed=replay), ("--env=current",))
    choose(env)
    with overlays.stored_lock(store, run.plan.bundle_id) as folder:
        try:
            if env or not mismatches.shortfall(lockfile.read(folder), recorded.distributions):
                enter_bundle(folder)
        except BuildFailed as error:
            if env or not replay:
                raise BuildFailed(f"{error}. For the installed ones, add: --env current") from None
            logger.warning(f"the installed packages are used, since {error}")
    if changes := snapshot.changes_since(recorded):
        logger.info(
            f"The environment differs from the run's: {snapshot.summarise(changes)}. "
            "For the run's own, add: --env recorded"
        )
    return changes


def enter_stage(root: Path, flow: str | None = None) -> None:
    """Build a bundle on its lock, where the command that started DVC is going to run it so."""
    from pinfold.bundles import bundle_stages, dvc_pipeline
    from pinfold.bundles.project import Project
    from pinfold.environments import lockfile, overlays
    from pinfold.environments.installer import BuildFailed

    if os.environ.get(overlays.CHOICE) != "locked":
        return
    present = [name for name in lockfile.NAMES if (root / name).exists()]
    bundled = present
    if len(present) > 1:
        stages = dvc_pipeline.read_bundle_stages(project := Project(root))
        output = bundle_stages.output_of(flow)
        # An index stage is of no one flow, and may be in a project with no shared stage.
        output = output if output in stages.outputs else stages.outputs[0]
        bundled = dvc_pipeline.read_graph(project, output).deps
    try:
        enter_bundle(root, lockfile.read(root, bundled))
    except BuildFailed as error:
        logger.warning(f"the bundle is built on the installed packages, since {error}")
