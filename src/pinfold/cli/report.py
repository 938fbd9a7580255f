"""`pinfold report`: write static HTML pages."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command
from pinfold.errors import UsageError
from pinfold.progress import counted

_FOLDER = Path("pinfold-report")
_FILE = Path("pinfold-report.html")


@command()
def report(
    run: Annotated[
        str | None,
        Argument(metavar="[RUN]", help="A run, eval, plan or ablation. By default, all of them."),
    ] = None,
    out: Annotated[
        str | None, Option(metavar="PATH", help=f"By default {_FILE}, or for a project {_FOLDER}/.")
    ] = None,
    diff: Annotated[
        tuple[str, str] | None,
        Option(metavar="A B", help="Two runs, channels, bundles or commits, side by side."),
    ] = None,
    flow: Annotated[str | None, Option(help="The flow, where A or B is a channel.")] = None,
    limit: Annotated[
        int, Option(min=0, help="How many runs, releases, evals and ablations get a page.")
    ] = 20,
) -> Output:
    """Write static HTML pages, which need no server and no network."""
    from pinfold.report import output, rendering, site

    if run is not None and diff:
        raise UsageError("give RUN or --diff A B, not both")
    if out and "://" in out:
        raise UsageError(f"--out must be on this machine; write the report, then copy it to {out}")
    store, whole_project = options.open_store(), run is None and not diff
    path = Path(out).expanduser() if out else _FOLDER if whole_project else _FILE
    if whole_project and path.suffix.lower() != ".html":
        renderers = site.project_pages(store, limit)
        output.write_site(path, renderers)
        first, written = path / rendering.OVERVIEW, [path / name for name in renderers]
    else:
        first = path = path / _FILE if path.is_dir() or (out or "").endswith("/") else path
        page = site.comparison(store, *diff, flow) if diff else site.single_page(store, run)
        output.write_page(path, page)
        written = [path]

    message = f"Wrote {counted(len(written), 'page')}. Open {first.absolute().as_uri()}"
    pages = [each.absolute() for each in written]
    value = {"path": path.absolute(), "open": first.absolute(), "pages": pages}
    return Output(value, lambda: terminal.line(message))
