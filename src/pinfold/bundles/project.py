"""A Pinfold project on disk: its root, its params, its DVC remote and its store."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pinfold import yaml_reader
from pinfold.bundles import dvc_internals, git
from pinfold.errors import UsageError
from pinfold.specs import FlowSection
from pinfold.store import Address

PARAMS = "params.yaml"
_LAYOUTS = ("version_aware", "worktree")


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def nearest(cls, folder: Path | None = None) -> "Project | None":
        start = (folder or Path.cwd()).resolve()
        roots = (start, *start.parents)
        return next((cls(root) for root in roots if (root / "dvc.yaml").is_file()), None)

    @classmethod
    def find(cls, folder: Path | None = None) -> "Project":
        if project := cls.nearest(folder):
            return project
        raise UsageError(
            f"there is no dvc.yaml in or above {folder or Path.cwd()}; go to a project, or make "
            "one: pinfold init DIR"
        )

    def default_params(self) -> dict[str, Any]:
        """For a test that names no flow: the params of the only one, if there is just one."""
        flows = self.sections()
        return self.section(*flows).params if len(flows) == 1 else {}

    def sections(self) -> list[str]:
        """The keys of params.yaml. Those of other tools may be among them."""
        path = self.root / PARAMS
        data = yaml_reader.load(path, PARAMS).data if path.exists() else None
        return list(data) if isinstance(data, dict) else []

    @cached_property
    def dvc_folder(self) -> Path:
        for folder in (self.root, *self.root.parents):
            if (folder / ".dvc").is_dir():
                return folder / ".dvc"
        raise UsageError(f"{self.root} is not in a DVC repository; run: dvc init")

    @cached_property
    def dvc_config(self) -> dict[str, Any]:
        return dvc_internals.read_config(self.dvc_folder)

    @property
    def remote(self) -> Address | None:
        """The default DVC remote."""
        name, remotes = self.dvc_config["core"].get("remote"), self.dvc_config["remote"]
        if name is None:
            return None
        if name not in remotes:
            raise UsageError(
                f'.dvc/config: the default remote "{name}" is not defined; add it: '
                f"dvc remote add {name} URL"
            )
        options = dict(remotes[name])
        return Address(str(options.pop("url")).rstrip("/"), options)

    @property
    def workspace(self) -> "Project":
        """Itself, or the project that `dvc exp run --temp` or `--queue` made it a copy of."""
        for exps in self.root.parents:
            if exps.match(".dvc/tmp/exps"):
                copy, top = git.repository_root(self.root), git.repository_root(exps.parents[2])
                if copy and top:
                    return Project(top / self.root.relative_to(copy))
        return self

    def section(self, flow: str) -> FlowSection:
        if not (self.root / PARAMS).exists():
            return FlowSection()
        return yaml_reader.load(self.root / PARAMS, PARAMS).validate(FlowSection, flow)


def store_address(project: Project | None) -> Address:
    """`PINFOLD_STORE`, else `pinfold/` in the default remote, else `.pinfold/store`."""
    if url := os.environ.get("PINFOLD_STORE"):
        if "://" not in url:
            return Address(str(Path(url).expanduser().absolute()))
        remote = project.remote if project else None
        options = remote.options if remote and remote.url.startswith("s3://") else {}
        # A store in another place has no part in how the remote lays out its own files.
        return Address.from_env(url, {k: v for k, v in options.items() if k not in _LAYOUTS})
    project = (project or Project.find()).workspace  # DVC deletes an experiment's copy.
    if remote := project.remote:
        make = Address.from_env if remote.url.startswith("s3://") else Address
        return make(f"{remote.url}/pinfold", remote.options)
    return Address(str(project.root / ".pinfold" / "store"))
