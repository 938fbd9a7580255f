"""The command that writes pages to look at."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pinfold.cli.frame import Answer, command, the_store
from pinfold.errors import UsageError

if TYPE_CHECKING:
    from pinfold.store import Store

_FOLDER = Path("pinfold-report")
_FILE = Path("pinfold-report.html")


@command()
def report(
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN]", help="A run, eval or ablation. Leave it out for the whole project."
        ),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="PATH", help=f"By default {_FILE}, or for the project {_FOLDER}/."),
    ] = None,
    diff: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="A B", help="Two runs, channels, bundles or commits, side by side."),
    ] = None,
    flow: Annotated[str | None, typer.Option(help="Whose channel --diff means.")] = None,
    limit: Annotated[
        int, typer.Option(min=0, help="How many runs, releases, evals and ablations get a page.")
    ] = 20,
) -> Answer:
    """Write static HTML pages, which need no server and no network."""
    from pinfold.progress import counted
    from pinfold.report import contents, pages, writing

    if run is not None and diff:
        raise UsageError("give RUN or --diff A B, not both")
    if out and "://" in out:
        raise UsageError(f"--out must be on this machine; write the report, then copy it to {out}")
    store, whole_project = the_store(), run is None and not diff
    path = Path(out).expanduser() if out else _FOLDER if whole_project else _FILE
    if whole_project and path.suffix.lower() != ".html":
        planned = contents.of_project(store, limit)
        writing.several(path, planned)
        first, written = path / pages.OVERVIEW, [path / name for name in planned]
    else:
        first = path = path / _FILE if path.is_dir() or (out or "").endswith("/") else path
        written = [path]
        if diff:
            writing.one(path, lambda: _diff_page(store, diff, flow))
        else:
            writing.one(
                path, contents.overview(store) if run is None else contents.about(store, run)
            )

    said = f"Wrote {counted(len(written), 'page')}. Open {first.absolute().as_uri()}"
    document = {
        "path": path.absolute(),
        "open": first.absolute(),
        "pages": [each.absolute() for each in written],
    }
    return Answer(document, lambda screen: screen.line(said))


def _diff_page(store: "Store", names: tuple[str, str], flow: str | None) -> str:
    from pinfold import cache
    from pinfold.bundles.project import Project
    from pinfold.history import references
    from pinfold.report import diff, pages

    with cache.scratch() as scratch:
        a, b = (
            diff.Side(named.title, named.pinned.bundle, named.run)
            for name, side in zip(names, "ab", strict=True)
            for named in [references.resolve(name, store, Project.around(), flow, scratch / side)]
        )
        return diff.page(a, b, pages.Place())
