"""A copy of Pinfold with an edit, as an earlier or a later version would be."""

import shutil

from harness.projects import REPOSITORY


def edited(folder, module, old, new):
    """The variables with which a command runs that copy."""
    file = shutil.copytree(REPOSITORY / "src/pinfold", folder / "pinfold") / module
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    return {"PYTHONPATH": folder}


def reworded(folder):
    """Every message that has a code says something else."""
    old, new = "CodedMessage(message)", 'CodedMessage(f"Reworded: {message[::-1]}")'
    return edited(folder, "records/recording.py", old, new)
