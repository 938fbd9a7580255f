"""A private copy of a release's fixture, and commands on it."""

import json
import os
import shutil
from datetime import UTC, datetime

from compatibility import support_desk
from harness.projects import REPOSITORY, Project

FIXTURES = REPOSITORY / "tests/fixtures"
LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


class StoredRelease(Project):
    """A folder with no project in it, whose commands use the copy and the endpoint.

    `variables` go to every command. A PYTHONPATH among them may name another Pinfold.
    """

    def __init__(self, name, root, endpoint, variables=None):
        super().__init__(root)
        self.fixture = FIXTURES / name
        self.runs = json.loads((self.fixture / "runs.json").read_text())
        self.store_folder = shutil.copytree(self.fixture / "store", root / "store")
        # A checkout has made the segments new, which is how a run that still lives looks.
        for segment in self.store_folder.glob("runs/*/recording/*"):
            os.utime(segment, (LONG_AGO.timestamp(),) * 2)
        self.write("world.log", "")
        endpoint.script = support_desk.script
        self.env = support_desk.variables(self.store_folder, root / "world.log", endpoint)
        self.env |= {"PINFOLD_CACHE": root / "cache"} | (variables or {})

    def expected_results(self, run):
        """None for a run that wrote none."""
        path = self.fixture / f"results/{run}.jsonl"
        return path.read_bytes() if path.exists() else None

    def world_log(self):
        """Each use of a tool, an action or an undo since the copy was made."""
        return self.read("world.log").splitlines()
