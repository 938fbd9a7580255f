"""Running the shell commands of a page of the manual, as its reader would."""

import re
import shlex
import subprocess

from harness.projects import REPOSITORY, Project


def follow(page, folder, endpoint, until=None):
    """The project that it makes, and what each command or other program printed last."""
    identity = "GIT_AUTHOR_NAME=t GIT_COMMITTER_NAME=t EMAIL=t@localhost"
    setting = f"export {identity} CLONE={REPOSITORY} MODEL=scripted MODEL_URL={endpoint.url}/v1\n"
    text = (REPOSITORY / page).read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", text.split(until)[0] if until else text, re.S))
    project, printed, exported = Project(folder), {}, {}
    for command in re.findall(r"cat .*?\nEOF\n|[^\n]+\n", script, re.DOTALL):
        if command.startswith("pinfold "):
            arguments = shlex.split(command)[1:]
            printed[arguments[0]] = project.pinfold(*arguments).stdout
        elif command.startswith("cd "):
            project = Project(project.root / command.split()[1])
            project.env = exported
        elif name := re.match(r"export (\w+)=", command):
            exported[name[1]] = _shell(f'{command}printf %s "${name[1]}"', project)
        else:
            printed[command.split()[0]] = _shell(setting + command, project)
    return project, printed


def _shell(script, project):
    return subprocess.check_output(["sh", "-ec", script], cwd=project.root, text=True)
