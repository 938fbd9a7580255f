"""Commands that make, build and check a project."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from pinfold.cli.frame import Answer, command
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.cli.screen import Screen


@command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the project goes.")],
    template: Annotated[
        Literal["triage", "minimal"], typer.Option(help="Two agents with retrieval, or just one.")
    ] = "triage",
    remote: Annotated[
        str | None, typer.Option(metavar="URL", help="The DVC remote: s3://… or a folder.")
    ] = None,
    endpoint_url: Annotated[
        str | None, typer.Option(metavar="URL", help="The remote's endpoint, where it is not AWS.")
    ] = None,
) -> Answer:
    """Make a project from a template, or add to a repository what it lacks, and commit that."""
    from pinfold import scaffold
    from pinfold.log import logger

    created = scaffold.create(folder, template, remote, endpoint_url)
    if created.lacking:
        logger.warning(
            "the template's local model needs packages that are not installed; name a hosted "
            "model in artifacts/models/default.yaml, or run: "
            f"pip install {shlex.quote(created.requirement)}"
        )

    def show(screen: "Screen") -> None:
        if not (created.files or created.extended):
            return screen.line(f"{folder} has all of the {template} template already.")
        done = "and committed them" if created.committed else "and left them for you to commit"
        added = counted(len(created.files), "file")
        screen.line(f"Added {added} of the {template} template to {folder}, {done}.")
        for verb, paths in ("Added lines to", created.extended), ("Kept your own", created.kept):
            screen.block(f"{verb}: {', '.join(paths)}" if paths else "")
        if "pyproject.toml" in created.kept:
            screen.block(f"Add to your dependencies: {created.requirement}")
        return screen.next(
            (f"cd {shlex.quote(str(folder))}", "artifacts/models/default.yaml names the model"),
            ("pinfold run", "build the bundle, run the flow and record it"),
        )

    return Answer({"path": folder.absolute(), "template": template, **created._asdict()}, show)


@command()
def build(
    what: Annotated[Literal["indexes", "bundle"], typer.Argument(help="The stage's output.")],
) -> Answer:
    """Do the work of a stage in dvc.yaml. `pinfold run` and `dvc repro` call this for you."""
    from pinfold.bundles.project import Project
    from pinfold.stages import bundle_stage, index_stage

    project = Project.find()
    if what == "indexes":
        built = index_stage.build_indexes(project)
        return Answer({name: vars(each) for name, each in built.items()}, lambda _: None)
    manifest = bundle_stage.build_bundle(project)
    return Answer({"bundle_id": manifest.id}, lambda screen: screen.line(f"Bundle {manifest.id}"))


@command()
def doctor() -> Answer:
    """Check git, DVC, the bundle, the store, Prefect, the packages and each model's set-up."""
    from pinfold.bundles.project import Project
    from pinfold.doctor import examine

    findings = list(examine(Project.find()))
    status = next((each.exit_status for each in findings if each.exit_status), 0)
    checks = [{"subject": f.subject, "state": f.state, "detail": f.detail} for f in findings]
    return Answer(
        {"ok": not status, "checks": checks},
        lambda screen: screen.table(None, ([f.state, f.subject, f.detail] for f in findings)),
        status,
    )
