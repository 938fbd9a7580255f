"""Each private part of DVC that Pinfold uses. A failure here means that a new DVC has moved it."""

import ast
import inspect
import pkgutil
from contextlib import chdir
from pathlib import Path

import dvc
import pytest

import pinfold
from pinfold.bundles import dvc_internals, dvc_pipeline

IMPORTED = [
    "dvc.config:Config",
    "dvc.config:ConfigError",
    "dvc.config:_pack_named",
    "dvc.exceptions:DvcException",
    "dvc.repo:Repo",
]
ATTRIBUTES = {
    "config": ["_save_config", "edit", "files"],
    "repo": ["__enter__", "cache", "dvcignore", "fs", "index"],
    "dvcignore": ["find", "is_ignored_dir"],
    "index": ["graph", "stages"],
    "graph": ["__getitem__", "predecessors"],
    "stage": ["always_changed", "cmd", "deps", "name", "outs", "params", "path"],
    "dep": ["def_path", "fs_path", "is_in_repo"],
    "params_dep": ["fs_path", "params"],
    "out": ["fs_path", "get_obj", "hash_info", "is_dir_checksum"],
    "hash_info": ["name", "value"],
}
STAGES = """
stages:
  first: {cmd: "true", deps: [data, one.txt], params: [{other.yaml: [b]}], outs: [a]}
  second: {cmd: "true", deps: [a], params: [size], outs: [b]}
  third: {cmd: "true", deps: [b]}
"""
MD5_OF_X = "9dd4e461268c8034f5c8564e155c67a6"


def gone(name):
    return f"DVC {dvc.__version__} has no {name}; update src/pinfold/bundles/dvc_internals.py"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("dvc")
    dvc_pipeline.init_repository(root)
    (root / "data").mkdir()
    contents = {"dvc.yaml": STAGES, "params.yaml": "size: 1", "other.yaml": "b: 2"}
    contents |= {".dvcignore": "*.tmp", "data/x.txt": "x", "data/y.tmp": "y", "one.txt": "x"}
    for path, text in contents.items():
        (root / path).write_text(text)
    dvc_pipeline.run_dvc(root, "add", "data", "one.txt")
    return root


def test_no_other_module_imports_dvc():
    found = set()
    for path in Path(pinfold.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}:" if isinstance(node, ast.ImportFrom) else ""
                found |= {(path.name, prefix + alias.name) for alias in node.names}
    of_dvc = {each for each in found if each[1].startswith(("dvc", "scmrepo"))}
    assert of_dvc == {("dvc_internals.py", name) for name in IMPORTED}


@pytest.mark.parametrize("name", IMPORTED)
def test_what_is_imported_exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(gone(name))


def test_the_attributes_that_are_used_exist(root):
    def checked(kind, value):
        for name in ATTRIBUTES[kind]:
            assert hasattr(value, name), gone(f"{type(value).__name__}.{name}")
        return value

    config = checked("config", pkgutil.resolve_name("dvc.config:Config")(str(root / ".dvc")))
    assert "level" in inspect.signature(config.edit).parameters, gone("Config.edit(level)")
    with chdir(root), checked("repo", pkgutil.resolve_name("dvc.repo:Repo")()) as repo:
        checked("dvcignore", repo.dvcignore)
        checked("graph", checked("index", repo.index).graph)
        stages = {stage.addressing: stage for stage in repo.index.stages}
        first = checked("stage", stages["first"])
        checked("dep", first.deps[0])
        checked("params_dep", first.params[0])
        checked("hash_info", checked("out", stages["data.dvc"].outs[0]).hash_info)


def test_stages_are_read_with_their_deps_params_and_hashes(root):
    with dvc_internals.open_repo(root / ".dvc", root / "params.yaml") as repo:
        second, first, *added = repo.upstream("b")
        assert second == ("second", "dvc.yaml", True, ["a"], [["size"]], ["b"], {})
        assert (sorted(first.deps), first.params) == (["data", "one.txt", "other.yaml"], [[]])
        assert {each.file: each.added_md5 for each in added if not each.has_command} == {
            "data.dvc": {"data/x.txt": MD5_OF_X},
            "one.txt.dvc": {"one.txt": MD5_OF_X},
        }
        assert repo.upstream("unknown") == []
        assert repo.consumers("b") == ["third"]
        assert repo.files("data") == ["data/x.txt"]


def test_the_local_config_overrides_the_shared_one(root):
    for level, url in ((None, "s3://shared"), ("local", "s3://local")):
        with dvc_internals.edit_config(root / ".dvc", level) as config:
            config["remote"]["storage"] = {"url": url}
        assert dvc_internals.read_config(root / ".dvc")["remote"]["storage"]["url"] == url
    assert "s3://local" not in (root / ".dvc/config").read_text()
