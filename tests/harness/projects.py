"""A project on disk, edited and driven as a user would."""

import json
import shutil
import subprocess
import tempfile
import textwrap
from pathlib import Path

from harness.commands import Started
from pinfold.bundles import dvc_pipeline, workspace
from pinfold.bundles import project as projects
from pinfold.store import Store

REPOSITORY = Path(__file__).parents[2]


class Project:
    def __init__(self, root):
        self.root = Path(root)
        self.env = {}
        """Given to every command."""

    @classmethod
    def init(cls, root, *options):
        root.parent.mkdir(parents=True, exist_ok=True)
        Started(["init", root, *options], root.parent).wait()
        return cls(root)

    def copy(self, root):
        shutil.copytree(self.root, root, symlinks=True)
        return Project(root)

    def clone(self, root, *options):
        self.git("clone", "-q", *options, f"file://{self.root}", root)
        return Project(root)

    def start(self, *arguments, env=None, program="pinfold"):
        return Started(arguments, self.root, self.env | (env or {}), program)

    def pinfold(self, *arguments, status=0, env=None):
        return self.start(*arguments, env=env).wait(status)

    def json(self, *arguments, status=0, env=None):
        return self.pinfold(*arguments, "--json", status=status, env=env).json

    def dvc(self, *arguments, status=0, env=None):
        return self.start(*arguments, env=env, program="dvc").wait(status)

    def git(self, *arguments):
        identity = ["-c", "user.name=Tests", "-c", "user.email=tests@localhost"]
        command = ["git", *identity, *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.root, text=True).strip()

    def commit(self, message="Edit"):
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def build(self):
        """Build the bundle through DVC, as `pinfold run` would, and commit."""
        with tempfile.TemporaryDirectory() as scratch:
            workspace.pin(projects.Project(self.root), Path(scratch), push=False)
        self.commit()
        return self

    def freeze(self):
        """Like `build`, but seconds faster, for a test that is not about DVC: it leaves DVC out."""
        self.pinfold("build", "bundle")
        self.commit()
        project = projects.Project(self.root)
        graph, remote = dvc_pipeline.read_graph(project), project.remote
        stamp = workspace._Stamp(
            graph=graph,
            fingerprint=workspace._fingerprint(project, graph),
            pushed_to=remote and remote.url,
        )
        workspace._save_stamp(project, stamp)
        return self

    def read(self, path):
        return (self.root / path).read_text()

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(textwrap.dedent(text).lstrip("\n"))

    def append(self, path, text):
        (self.root / path).write_text(self.read(path) + textwrap.dedent(text).lstrip("\n"))

    def edit(self, path, old, new):
        assert old in self.read(path)
        (self.root / path).write_text(self.read(path).replace(old, new))

    def lines(self, path):
        return [json.loads(line) for line in (self.root / path).read_bytes().splitlines()]

    def items(self, texts, path="data/items.csv"):
        """Items with the ids 1, 2, 3 and so on."""
        self.write(path, "id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(texts, 1)))

    def point_at(self, endpoint, **more):
        pointer = {"provider": "openai", "name": "scripted", "base_url": f"{endpoint.url}/v1"}
        lines = [f"{key}: {json.dumps(value)}\n" for key, value in (pointer | more).items()]
        self.write("artifacts/models/default.yaml", "".join(lines))

    def use(self, bucket):
        """Make the bucket the default DVC remote, and so the place of the store."""
        self.edit(".dvc/config", "[core]\n", "[core]\n    remote = storage\n")
        settings = f"url = {bucket.url}\nendpointurl = {bucket.endpoint_url}\n"
        self.append(".dvc/config", f"['remote \"storage\"']\n{settings}")
        return self

    @property
    def store(self):
        return Store(projects.store_address(projects.Project(self.root)))
