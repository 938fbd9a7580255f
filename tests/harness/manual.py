"""Running the shell commands of a page of the manual, as its reader would."""

import re
import shlex
import subprocess

from harness.projects import REPOSITORY, Project


def follow(page, folder, endpoint, until=None):
    """The project that it makes, and what each of Pinfold's commands printed last."""
    identity = "GIT_AUTHOR_NAME=t GIT_COMMITTER_NAME=t EMAIL=t@localhost"
    setting = f"export {identity} CLONE={REPOSITORY} MODEL=scripted MODEL_URL={endpoint.url}/v1\n"
    text = (REPOSITORY / page).read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", text.split(until)[0] if until else text, re.S))
    project, printed = Project(folder), {}
    for command in re.findall(r"cat .*?\nEOF\n|[^\n]+\n", script, re.DOTALL):
        if command.startswith("pinfold "):
            arguments = shlex.split(command)[1:]
            printed[arguments[0]] = project.pinfold(*arguments).stdout
        elif command.startswith("cd "):
            project = Project(project.root / command.split()[1])
        else:
            subprocess.run(["sh", "-ec", setting + command], cwd=project.root, check=True)
    return project, printed
