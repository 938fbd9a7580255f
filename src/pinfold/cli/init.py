"""`pinfold init`, `build` and `doctor`: create, build and check a project."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from pinfold.cli import environment, terminal
from pinfold.cli.command import Output, command
from pinfold.errors import UsageError
from pinfold.log import logger
from pinfold.progress import counted


@command()
def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where the project goes.")],
    template: Annotated[
        Literal["triage", "minimal"], Option(help="Two agents with retrieval, or just one agent.")
    ] = "triage",
    remote: Annotated[
        str | None, Option(metavar="URL", help="The DVC remote: s3://… or a folder.")
    ] = None,
    endpoint_url: Annotated[
        str | None, Option(metavar="URL", help="The remote's endpoint, where it is not AWS.")
    ] = None,
    flow: Annotated[
        str | None,
        Option(metavar="NAME", help="Add a flow, with a bundle of its own, to the project in DIR."),
    ] = None,
) -> Output:
    """Create a project, or add its files to a repository, and commit."""
    from pinfold import scaffold

    if flow:
        if remote or endpoint_url:
            raise UsageError("--flow adds to a project and leaves its remote; drop the other flags")
        return _add_flow(folder, flow)
    created = scaffold.create(folder, template, remote, endpoint_url)
    if created.lacking:
        logger.warning(
            "the template's local model needs packages that are not installed; name a hosted "
            "model in artifacts/models/default.yaml, or run: "
            f"pip install {shlex.quote(created.requirement)}"
        )

    def render() -> None:
        if not (created.files or created.extended):
            return terminal.line(f"{folder} has all of the {template} template already.")
        done = "and committed them" if created.committed else "and left them for you to commit"
        added = counted(len(created.files), "file")
        terminal.line(f"Added {added} of the {template} template to {folder}, {done}.")
        for verb, paths in ("Added lines to", created.extended), ("Kept your own", created.kept):
            terminal.indented(f"{verb}: {', '.join(paths)}" if paths else "")
        if "pyproject.toml" in created.kept:
            terminal.indented(f"Add to your dependencies: {created.requirement}")
        return terminal.next_steps(
            (f"cd {shlex.quote(str(folder))}", "artifacts/models/default.yaml names the model"),
            ("pinfold run", "build the bundle, run the flow and record it"),
        )

    return Output({"path": folder.absolute(), "template": template, **created._asdict()}, render)


def _add_flow(folder: Path, flow: str) -> Output:
    from pinfold import scaffold

    added = scaffold.add_flow(folder, flow)

    def render() -> None:
        done = "and committed it" if added.committed else "and left it for you to commit"
        terminal.line(f"Added the flow {flow}, with a bundle stage of its own, {done}.")
        terminal.indented("\n".join(added.files))
        terminal.indented(f"Added lines to: {', '.join(added.extended)}")
        for stage in added.narrowed:
            terminal.indented(
                f"The stage {stage} now lists its files by name, so its bundle keeps its id. "
                "List each new one there too."
            )
        terminal.next_steps(
            (f"pinfold run {flow}", "build its bundle, run it and record it"),
            (f"pinfold eval {flow}", f"judge it on evals/{flow}.yaml"),
        )

    return Output({"path": folder.absolute(), "flow": flow, **added._asdict()}, render)


@command()
def build(
    what: Annotated[Literal["indexes", "bundle"], Argument(help="The stage's output.")],
    names: Annotated[
        list[str] | None,
        Argument(metavar="[NAME]...", help="Only these indexes, or one flow's own bundle."),
    ] = None,
) -> Output:
    """Build one stage of dvc.yaml. `run` and `dvc repro` call this."""
    from pinfold.bundles.project import Project
    from pinfold.stages import builds

    project = Project.find()
    if what == "indexes":
        environment.enter_stage(project.root)
        return Output(builds.build_indexes(project, names or ()))
    if names and len(names) > 1:
        raise UsageError(
            "a stage builds one flow's own bundle, or the shared one; name one flow, or none"
        )
    flow = names[0] if names else None
    environment.enter_stage(project.root, flow)
    manifest = builds.build_bundle(project, flow)
    return Output({"bundle_id": manifest.id}, lambda: terminal.line(f"Bundle {manifest.id}"))


@command()
def doctor() -> Output:
    """Check git, DVC, the bundle, store, Prefect, packages and models."""
    from pinfold.bundles.project import Project
    from pinfold.doctor import run_checks

    findings = list(run_checks(Project.find()))
    status = next((each.exit_status for each in findings if each.exit_status), 0)
    checks = [{"subject": f.subject, "state": f.state, "detail": f.detail} for f in findings]
    rows = [[each.state, each.subject, each.detail] for each in findings]
    return Output({"ok": not status, "checks": checks}, lambda: terminal.table(None, rows), status)
