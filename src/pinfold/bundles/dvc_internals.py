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
    """As DVC's commands take it in the project's folder, such as `other/dvc.yaml:prepare`."""
    file: str
    has_command: bool
    deps: list[str]
    params: list[list[str]]
    """For each params file, its listed keys. Another file than params.yaml counts as a dep."""
    outs: list[str]
    added_md5: dict[str, str]
    """By file, or for a folder whose listing is not in the cache, that listing's."""


def read_config(dvc_folder: Path) -> dict[str, Any]:
    from dvc.config import Config, ConfigError

    try:
        return dict(Config(str(dvc_folder)))
    except ConfigError as error:
        raise UsageError(f".dvc/config: {error}") from None


@contextmanager
def edit_config(dvc_folder: Path, level: str | None = None) -> Iterator[dict[str, Any]]:
    from configobj import ConfigObj
    from dvc.config import Config, _pack_named

    def save(level: str, values: dict[str, Any]) -> None:
        """DVC reads any text, but writes only ASCII, which a path need not be."""
        with Path(config.files[level]).open("wb") as file:
            ConfigObj(_pack_named(values), encoding="utf-8").write(file)

    config = Config(str(dvc_folder))
    config._save_config = save
    with config.edit(level) as values:
        yield values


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

    def stages(self) -> list[DvcStage]:
        """Those of the project's own dvc.yaml."""
        own = (each for each in self._repo.index.stages if self._relative(each.path) == "dvc.yaml")
        return list(map(self._describe, own))

    def holder(self, path: Path) -> DvcStage | None:
        """The stage or .dvc file that has this path, or a folder above it, as an output."""
        stages = self._repo.index.stages
        found = (s for s in stages if any(path.is_relative_to(out.fs_path) for out in s.outs))
        return next(map(self._describe, found), None)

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

    def skipped(self, path: str) -> Iterator[str]:
        """The folders in a dep that DVC does not enter: links, and other DVC repositories."""
        ignore, start = self._repo.dvcignore, self._root / path
        for folder, folders, _ in os.walk(start):
            folders[:] = [
                name
                for name in folders
                if not ignore.is_ignored_dir(str(Path(folder, name)), ignore_subrepos=False)
            ]
            for each in (Path(folder, name) for name in folders):
                if each.is_symlink() or (each / ".dvc").is_dir():
                    yield self._relative(str(each))

    def is_cached(self, md5: str) -> bool:
        return bool(self._repo.cache.local.exists(md5))

    def notices(self, name: str, place: str) -> bool:
        """Whether the project's stage of this name runs again when a path or URL changes."""
        for stage in self._repo.index.stages:
            if self._address(stage) == name.rpartition(":")[2] and not stage.always_changed:
                deps = (dep.fs_path if dep.is_in_repo else dep.def_path for dep in stage.deps)
                paths = (place, os.path.normpath(self._root / place))
                return any(f"{path}/".startswith(f"{dep}/") for dep in deps for path in paths)
        return True

    def _address(self, stage: Any) -> str:
        name, file = getattr(stage, "name", ""), self._relative(stage.path)
        return f"{file}:{name}" if name and file != "dvc.yaml" else name

    def _producers(self, output: str) -> list[Any]:
        path = str(self._root / output)
        return [s for s in self._repo.index.stages if any(out.fs_path == path for out in s.outs)]

    def _describe(self, stage: Any) -> DvcStage:
        def keys(dep: Any) -> list[str]:
            return list(dep.params) if self._relative(dep.fs_path) == self._params else []

        deps = [d for d in stage.deps if d.is_in_repo and not (d in stage.params and keys(d))]
        return DvcStage(
            name=self._address(stage),
            file=self._relative(stage.path),
            has_command=bool(stage.cmd),
            deps=[self._relative(dep.fs_path) for dep in deps],
            params=list(map(keys, stage.params)),
            outs=[self._relative(out.fs_path) for out in stage.outs],
            added_md5={} if stage.cmd else dict(self._md5s(stage)),
        )

    def _md5s(self, stage: Any) -> Iterator[tuple[str, str]]:
        for out in (each for each in stage.outs if each.hash_info and each.hash_info.name == "md5"):
            if out.is_dir_checksum and (listing := out.get_obj()) is not None:
                for parts, _, hash_info in listing:
                    yield "/".join([self._relative(out.fs_path), *parts]), hash_info.value
            else:
                yield self._relative(out.fs_path), out.hash_info.value

    def _relative(self, path: str) -> str:
        return Path(os.path.relpath(path, self._root)).as_posix()
