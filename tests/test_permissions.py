"""Caches and local stores are private, and a folder that is not Pinfold's keeps its mode."""

import stat

import pytest

from pinfold import cache
from pinfold.store.local import LocalBackend


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(params=["journals", "runs"])
def place(request, tmp_path, monkeypatch):
    """A cache's or a store's root, a folder in it, and a function that writes to that."""
    root = tmp_path / "root"
    monkeypatch.setenv("PINFOLD_CACHE", str(root))
    if request.param == "journals":
        return root, root / "journals", lambda: cache.folder("journals")
    return root, root / "runs", lambda: LocalBackend(root).create("runs/1/input.jsonl", b"{}")


@pytest.mark.parametrize("exists", [False, True])
def test_pinfolds_own_folder_becomes_private(place, exists):
    root, inner, write = place
    for each in (root, inner) if exists else ():
        each.mkdir()
        each.chmod(0o755)
    write()
    assert (mode(root), mode(inner)) == (0o700, 0o700)


def test_in_a_folder_with_other_files_only_pinfolds_part_does(place):
    root, inner, write = place
    (root / "photos").mkdir(parents=True)
    for each in root, root / "photos":
        each.chmod(0o755)
    write()
    assert (mode(root), mode(root / "photos"), mode(inner)) == (0o755, 0o755, 0o700)


def test_a_setgid_folder_stays_open_to_its_group_alone(place):
    root, inner, write = place
    root.mkdir()
    root.chmod(0o2775)
    write()
    assert (mode(root), mode(inner) & 0o057) == (0o2770, 0o050)
