"""Which pages a report has. Each is returned as a function that renders it."""

from collections.abc import Callable
from functools import partial

from pinfold.bundles.project import Project
from pinfold.errors import DamageError, UsageError
from pinfold.history import compare
from pinfold.log import logger
from pinfold.records.evals import Eval
from pinfold.records.experiments import Attribution
from pinfold.records.impacts import Impact
from pinfold.report.attribution import attribution_page
from pinfold.report.diff import diff_page, release_page
from pinfold.report.evals import eval_page
from pinfold.report.impact import impact_page
from pinfold.report.output import PageRenderer
from pinfold.report.overview import LISTED_RUNS, overview_page, read_overview
from pinfold.report.rendering import OVERVIEW, PageLinks, file_name, release_id, render
from pinfold.report.run import run_page
from pinfold.store import Store, evidence, runs

_LinkedRenderer = Callable[[PageLinks], str]


def single_page(store: Store, name: str | None) -> PageRenderer:
    """The page of the run, eval, plan or experiment with this id prefix, or the overview."""
    if name is None:
        return lambda: overview_page(read_overview(store, LISTED_RUNS), PageLinks())
    found: dict[str, _LinkedRenderer] = {}
    if name and name != "latest":
        for record in evidence.list_all(store, Eval):
            found[f"eval {record.id}"] = partial(eval_page, record)
        for each in evidence.list_all(store, Attribution):
            found[f"{each.kind} {each.id}"] = partial(attribution_page, each)
        for plan in evidence.list_all(store, Impact):
            found[f"plan {plan.id}"] = partial(impact_page, store, plan)
        found = {title: page for title, page in found.items() if title.split()[1].startswith(name)}
    # Where nothing has that name, it is the search for a run that says so.
    if not found or any(store.keys(f"runs/{name}", page=1)):
        run = runs.find(store, name)
        found[f"run {run.id}"] = partial(run_page, run)
    if len(found) > 1:
        raise UsageError(f'"{name}" begins {" and ".join(list(found)[:2])}; give more of it')
    return partial(found.popitem()[1], PageLinks())


def comparison(store: Store, a: str, b: str, flow: str | None) -> PageRenderer:
    return lambda: diff_page(compare.diff(store, Project.nearest(), a, b, flow), PageLinks())


def project_pages(store: Store, limit: int) -> dict[str, PageRenderer]:
    """The overview, and pages for the newest `limit` of each kind of thing, by file name."""
    history = read_overview(store, max(LISTED_RUNS, limit))
    pages: dict[str, _LinkedRenderer] = {OVERVIEW: partial(overview_page, history)}
    for run in history.runs[:limit]:
        pages[file_name("run", run.id)] = partial(run_page, run)
    for release in [each for each in history.releases if each.previous][:limit]:
        pages[file_name("release", release_id(release))] = partial(release_page, store, release)
    for record in history.evals[:limit]:
        pages[file_name("eval", record.id)] = partial(eval_page, record)
    for each in history.attributions[:limit]:
        pages[file_name("attribution", each.id)] = partial(attribution_page, each)
    for plan in evidence.list_all(store, Impact)[:limit]:
        pages[file_name("plan", plan.id)] = partial(impact_page, store, plan)
    return {
        name: partial(_render_unless_damaged, page, PageLinks(name, pages.keys()))
        for name, page in pages.items()
    }


def _render_unless_damaged(page: _LinkedRenderer, links: PageLinks) -> str:
    """One damaged run must not cost the whole report, nor leave a link that leads nowhere."""
    try:
        return page(links)
    except DamageError as error:
        logger.warning(f"{links.name}: {error}; see: pinfold verify")
        return render("damaged.html", links, problem=str(error))
