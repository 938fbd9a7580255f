import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from harness import triage
from harness.commands import Started
from harness.projects import REPOSITORY, Project
from pinfold import scaffold
from pinfold.errors import UsageError


def call(*command):
    return subprocess.check_output(list(map(str, command)), text=True).strip()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of Pinfold as it stands, uncommitted edits included."""
    copy = Project(tmp_path_factory.mktemp("source"))
    for path in Project(REPOSITORY).git("ls-files", "-co", "--exclude-standard").splitlines():
        if (REPOSITORY / path).is_file():
            (copy.root / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / path, copy.root / path)
    copy.git("init", "-q")
    copy.commit()
    return copy


def install(url, venv):
    """Only Pinfold is installed. It borrows its dependencies from the tests' own environment."""
    call("uv", "venv", "-q", "--python", sys.executable, venv)
    python = venv / "bin/python"
    call("uv", "pip", "install", "-q", "--no-deps", "--compile-bytecode", "-p", python, url)
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert Path(call(python, "-c", "import pinfold; print(pinfold.__file__)")).is_relative_to(venv)
    return str(venv / "bin/pinfold"), packages / "pinfold"


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.mark.usefixtures("prefect_server")
@pytest.mark.slow
def test_an_installed_pinfold_makes_projects_that_run_and_depend_on_it(source, endpoint, tmp_path):
    call("uv", "build", "-q", "--wheel", "--no-build-isolation", "--out-dir", tmp_path, source.root)
    [wheel] = tmp_path.glob("*.whl")
    commit = source.git("rev-parse", "HEAD")
    packages = []
    for template, url, script in [
        ("minimal", wheel.as_uri(), endpoint.script),
        ("triage", f"git+{source.root.as_uri()}@{commit}", triage.answer),
    ]:
        program, package = install(url, tmp_path / f"{template}-venv")
        packages.append(contents(package))
        Started(["init", template, "--template", template], tmp_path, program=program).wait()
        project = Project(tmp_path / template)
        assert project.git("status", "--porcelain") == ""
        requirement = f"pinfold[local] @ {url}"
        metadata = tomllib.loads(project.read("pyproject.toml"))
        assert metadata["project"]["dependencies"] == [requirement]
        assert requirement in project.read("requirements.lock").splitlines()
        project.point_at(endpoint)
        endpoint.script = script
        # The installed program starts cold, which is slow, so it runs only the larger project.
        runner = program if template == "triage" else "pinfold"
        run = project.start("run", "--json", program=runner).wait().json
        assert run["status"] == "succeeded"
        assert run["counts"]["accepted"] == {"minimal": 5, "triage": 6}[template]
    # So each template works from either.
    assert packages[0] == packages[1]


def test_inside_a_repository_only_the_new_projects_files_are_committed(tmp_path):
    outer = Project(tmp_path)
    outer.git("init", "-q")
    outer.write("staged.txt", "")
    outer.git("add", "staged.txt")
    outer.write("inner/notes.txt", "")
    scaffold.create(tmp_path / "inner", "minimal", str(tmp_path / "remote"))
    assert outer.git("status", "--porcelain").splitlines() == [
        "A  staged.txt",
        "?? inner/notes.txt",
    ]
    assert f"url = {tmp_path}/remote" in outer.git("show", "HEAD:inner/.dvc/config")


def test_a_folder_that_its_repository_ignores_gets_one_of_its_own(tmp_path):
    outer = Project(tmp_path)
    outer.git("init", "-q")
    outer.write(".gitignore", "inner/\n")
    scaffold.create(tmp_path / "inner", "minimal")
    assert Project(tmp_path / "inner").git("rev-parse", "--show-toplevel") == f"{tmp_path}/inner"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new", "minimla"], 'did you mean "minimal"'),
        (["new", "minimal", None, "http://127.0.0.1:9000"], "goes with --remote s3://"),
        (["new", "minimal", "s3://team", "127.0.0.1:9000"], "--endpoint-url must be a URL"),
        (["new", "minimal", "s3://me:key@team"], "a login in a URL would be committed"),
        (["new", "minimal", "s4://team"], "cannot hold a store"),
        (["README.md", "minimal"], "is a file; name a folder"),
        (["README.md/new", "minimal"], "something else is in the way"),
    ],
)
def test_a_refused_init_writes_nothing(tmp_path, arguments, message):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UsageError, match=message):
        scaffold.create(tmp_path / arguments[0], *arguments[1:])
    assert contents(tmp_path) == {Path("README.md"): b"mine"}


def test_help_imports_none_of_the_slow_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "pinfold", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"prefect", "dvc", "boto3", "botocore", "pydantic_ai"}
