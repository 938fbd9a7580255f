"""Every use of DVC's private Python API. Imports are late, because DVC is slow to load."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pinfold.errors import UsageError


class DvcStage(NamedTuple):
    """A stage of dvc.yaml, or a .dvc file. Paths are relative to the project."""

    name: str
    file: str
    has_command: bool
    deps: list[str]
    params: list[list[str]]
    """For each params file, its listed keys. Another file than params.yaml counts as a dep."""
    outs: list[str]
    added_md5: dict[str, str]


def read_config(dvc_folder: Path) -> dict[str, Any]:
    from dvc.config import Config, ConfigError

    try:
        return dict(Config(str(dvc_folder)))
    except ConfigError as error:
        raise UsageError(f".dvc/config: {error}") from None


@contextmanager
def edit_config(dvc_folder: Path, level: str | None = None) -> Iterator[dict[str, Any]]:
    from dvc.config import Config

    with Config(str(dvc_folder)).edit(level) as config:
        yield config


@contextmanager
def open_repo(dvc_folder: Path, params_file: Path) -> Iterator["DvcRepo"]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.CRITICAL)
    try:
        with Repo(str(dvc_folder.parent)) as repo:
            yield DvcRepo(repo, params_file)
    except DvcException as error:
        raise UsageError(f"DVC cannot read the pipeline: {error}") from None


class DvcRepo:
    def __init__(self, repo: Any, params_file: Path) -> None:
        self._repo, self._root, self._params = repo, params_file.parent, params_file.name

    def upstream(self, output: str) -> list[DvcStage]:
        """The stage that makes `output`, then all that it depends on. Empty if none makes it."""
        stages = self._producers(output)[:1]
        for stage in stages:
            stages += [each for each in self._repo.index.graph[stage] if each not in stages]
        return list(map(self._describe, stages))

    def consumers(self, output: str) -> list[str]:
        """The stages of the same dvc.yaml that depend on the one that makes `output`."""
        stage = self._producers(output)[0]
        users = self._repo.index.graph.predecessors(stage)
        return sorted(each.name for each in users if each.path == stage.path)

    def files(self, path: str) -> list[str]:
        """The file itself, or those in the folder that .dvcignore does not list."""
        start = self._root / path
        if start.is_dir():
            return list(map(self._relative, self._repo.dvcignore.find(self._repo.fs, str(start))))
        return [path] if start.exists() else []

    def _producers(self, output: str) -> list[Any]:
        path = str(self._root / output)
        return [s for s in self._repo.index.stages if any(out.fs_path == path for out in s.outs)]

    def _describe(self, stage: Any) -> DvcStage:
        def keys(dep: Any) -> list[str]:
            return list(dep.params) if self._relative(dep.fs_path) == self._params else []

        deps = [d for d in stage.deps if d.is_in_repo and not (d in stage.params and keys(d))]
        return DvcStage(
            name=getattr(stage, "name", ""),
            file=self._relative(stage.path),
            has_command=bool(stage.cmd),
            deps=[self._relative(dep.fs_path) for dep in deps],
            params=list(map(keys, stage.params)),
            outs=[self._relative(out.fs_path) for out in stage.outs],
            added_md5={} if stage.cmd else dict(self._md5s(stage)),
        )

    def _md5s(self, stage: Any) -> Iterator[tuple[str, str]]:
        for out in (each for each in stage.outs if each.hash_info and each.hash_info.name == "md5"):
            if out.is_dir_checksum:
                for parts, _, hash_info in out.get_obj() or ():
                    yield "/".join([self._relative(out.fs_path), *parts]), hash_info.value
            else:
                yield self._relative(out.fs_path), out.hash_info.value

    def _relative(self, path: str) -> str:
        return Path(os.path.relpath(path, self._root)).as_posix()
