"""Materialising a bundle of 1,000 files and 100 MB, beside `dvc pull` of the same folder."""

import os
import shutil
import sys
from functools import partial
from pathlib import Path

from rig import Table, alternating, rigged

FILES = 1000
_MATERIALISE = """
import sys
from pathlib import Path
from pinfold import gc_tuning
from pinfold.bundles import copies
from pinfold.store import Address, Store

gc_tuning.tune()
copies.materialise(Store(Address.parse(sys.argv[1], {})), sys.argv[2], Path(sys.argv[3]))
"""


def main():
    table = Table()
    with rigged() as rig:
        project = rig.project("bundles")
        for number in range(FILES):
            project.write(f"artifacts/prompts/{number}.md", f"Prompt {number}. " * 100)
        rig.ballast(project, megabytes=100)
        bundle_id = project.build().json("run", "--input", rig.items(1))["bundle_id"]
        project.commit()
        clone, target = project.clone(rig.folder / "clone"), rig.folder / "target"

        def measure(command, output, caches, cold):
            for folder in [output, *(caches if cold else ())]:
                shutil.rmtree(folder, ignore_errors=True)
            cost = rig.measure(command, clone.root)
            assert sum(path.is_file() for path in output.rglob("*")) > FILES
            return cost

        place = project.store.address.public_url
        ours = partial(
            measure,
            [sys.executable, "-c", _MATERIALISE, place, bundle_id, target],
            target,
            [Path(os.environ["PINFOLD_CACHE"])],
        )
        theirs = partial(
            measure,
            ["dvc", "pull", "bundle"],
            clone.root / "build/bundle",
            [clone.root / ".dvc/cache", clone.root / ".dvc/tmp", os.environ["DVC_SITE_CACHE_DIR"]],
        )
        for state, cold, target_ratio in ("cold", True, 1), ("warm", False, 0.5):
            costs = alternating({"Pinfold": partial(ours, cold), "DVC": partial(theirs, cold)})
            what = f"a bundle materialised {state}, against `dvc pull`"
            table.seconds(what, costs, at_most=target_ratio)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
