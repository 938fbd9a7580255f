import subprocess
import sys

import pytest

from harness import packages
from pinfold.environments import lockfile, mismatches, snapshot
from pinfold.errors import UsageError
from pinfold.records.runs import Distribution

COMMIT = "a" * 40


def parse(*lines):
    return lockfile.parse("\n".join(lines), "requirements.lock")


def test_each_kind_of_line_is_a_pin_an_option_or_reported():
    lock = parse(
        "# A comment",
        "--extra-index-url https://index.invalid/simple",
        "Plain_Name==1.0 \\\r\n    --hash=sha256:00  # via something",
        "elsewhere==1 ; sys_platform == 'win32'",
        "./wheels/vendored-2.0-py3-none-any.whl",
        f"repository @ git+https://me:token@host.invalid/repository.git@{COMMIT}",
        "pinfold[local]==0.0.1",
        "-e .",
        "shop @ file:///home/someone/shop",
        "-r more.txt",
    )
    assert {pin.name: pin.wanted for pin in lock.pins} == {
        "plain-name": "1.0",
        "vendored": "2.0",
        "repository": f"repository.git@{COMMIT}",
    }
    assert lock.pins[0].line == "Plain_Name==1.0 --hash=sha256:00"
    assert (lock.options, lock.unread) == (
        ["--extra-index-url https://index.invalid/simple"],
        ["-r"],
    )


def test_a_package_from_a_repository_must_be_at_the_locks_commit():
    lock = parse(f"tool @ git+https://me:token@host.invalid/tool.git@{COMMIT}")
    for commit, unmet in (COMMIT, 0), ("b" * 40, 1):
        have = Distribution(version="1", url=f"git+https://host.invalid/tool.git@{commit}")
        assert len(mismatches.unmet(lock, {"tool": have})) == unmet
    assert mismatches.unmet(lock, {"tool": Distribution(version="1")})


def test_an_extra_of_pinfolds_may_be_absent_only_where_the_lock_names_no_version():
    lock = parse("gguf>=0.17", "pyarrow==18.0.0", "other>=1")
    assert [pin.name for pin in mismatches.unmet(lock, {})] == ["pyarrow", "other"]


def test_a_lock_from_an_earlier_pinfold_keeps_all_but_what_this_one_cannot_run_on():
    lock = parse(
        "pinfold==0.0.1",
        "pydantic==2.1.0",
        "pydantic-core==2.4.0",
        "tabulate==0.8.10",
        "rich==14.0",
        "mcp==1.0.0",
    )
    assert [pin.name for pin in mismatches.overruled(lock)] == ["mcp", "pydantic", "pydantic-core"]
    missing = mismatches.missing(lock, snapshot.installed())
    assert [pin.name for pin in missing] == ["tabulate", "rich"]


def test_uv_lock_gives_what_the_project_needs_on_this_machine(tmp_path):
    for name, version in ("stamper", "1.0"), ("stamper", "2.0"), ("windows", "1"), ("linter", "1"):
        packages.wheel(tmp_path, version, name)
    (tmp_path / "pyproject.toml").write_text(
        """
        [project]
        name = "shop"
        version = "0"
        requires-python = ">=3.11"
        dependencies = [
            "stamper==1.0 ; sys_platform != 'win32'",
            "stamper==2.0 ; sys_platform == 'win32'",
            "windows ; sys_platform == 'win32'",
        ]
        [dependency-groups]
        dev = ["linter"]
        """
    )
    command = ["uv", "lock", "-q", "--no-index", "--find-links=wheels", "--python", sys.executable]
    subprocess.run(command, cwd=tmp_path, check=True)
    lock = lockfile.read(tmp_path)
    assert (lock.name, lock.options) == ("uv.lock", ["--find-links wheels"])
    assert [(pin.name, pin.version) for pin in lock.pins] == [("stamper", "1.0")]

    (tmp_path / "uv.lock").write_text("<<<<<<< HEAD\n")
    with pytest.raises(UsageError, match=r"uv\.lock cannot be read .*: uv lock"):
        lockfile.read(tmp_path)


def test_uv_lock_follows_extras_and_keeps_indexes_hashes_and_commits():
    text = f"""
        version = 1
        [[package]]
        name = "shop"
        source = {{ editable = "." }}
        dependencies = [{{ name = "sdk", extra = ["fast"] }}]
        [[package]]
        name = "sdk"
        version = "1.0"
        source = {{ registry = "https://index.invalid/simple" }}
        wheels = [{{ hash = "sha256:00" }}]
        optional-dependencies = {{ fast = [{{ name = "turbo" }}], slow = [{{ name = "unused" }}] }}
        [[package]]
        name = "turbo"
        version = "2"
        source = {{ git = "https://host.invalid/turbo?subdirectory=lib&tag=v2#{COMMIT}" }}
    """
    lock = lockfile.parse(text, "uv.lock")
    assert lock.options == ["--extra-index-url https://index.invalid/simple"]
    assert [pin.line for pin in lock.pins] == [
        "sdk==1.0 --hash=sha256:00",
        f"turbo @ git+https://host.invalid/turbo@{COMMIT}#subdirectory=lib",
    ]
