"""The `index` and `bundle` stages in this process, for tests that build often and run nothing."""

import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest

from pinfold.artifacts import code
from pinfold.bundles import workspace
from pinfold.bundles.project import Project
from pinfold.errors import UsageError
from pinfold.stages import builds

INDEX_STAGE = """\
stages:
  index:
    cmd: pinfold build indexes
    deps: [artifacts/indexes, data/examples.csv]
    outs: [build/indexes]
"""


def add_index(project):
    """Give the minimal template a lexical index, `examples`, which its agent searches."""
    project.write("data/examples.csv", "id,text,label\n1,lovely,positive\n2,dreadful,negative\n")
    project.write("artifacts/indexes/examples.yaml", "source: data/examples.csv\n")
    project.edit("dvc.yaml", "stages:\n", INDEX_STAGE)
    project.edit("dvc.yaml", "      - flows\n", "      - flows\n      - build/indexes\n")
    project.append(
        "artifacts/agents/classify.yaml", 'retrieve: {index: examples, query: "{{ item.text }}"}\n'
    )


def build(project, flow=None):
    """The manifest of the bundle. This process then forgets the project's code."""
    with (
        chdir(project.root),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.object(sys, "meta_path", list(sys.meta_path)),
        mock.patch.object(sys, "dont_write_bytecode", sys.dont_write_bytecode),
        mock.patch.object(code, "_root", code.active_root()),
    ):
        try:
            forget_project_modules()
            if "build indexes\n" in project.read("dvc.yaml"):
                builds.build_indexes(Project(project.root))
            return builds.build_bundle(Project(project.root), flow)
        finally:
            forget_project_modules()


def forget_project_modules():
    packages = ("evals", "flows", "shop", "tasks")
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def refusal(project):
    """The message of a build that must fail."""
    with pytest.raises(UsageError) as caught:
        build(project)
    return str(caught.value)


def origin(project):
    """The commit and dirtiness that a run would record."""
    build(project)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, DVC_STAGE="run"):
        return workspace.pin(Project(project.root), Path(folder))[1]


def edit_unseen(project, path, old, new):
    """An edit that keeps the file's size, time and inode, which is all that DVC looks at."""
    before = (project.root / path).stat()
    assert len(old) == len(new)
    project.edit(path, old, new)
    os.utime(project.root / path, ns=(before.st_atime_ns, before.st_mtime_ns))
