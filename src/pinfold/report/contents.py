"""Which pages a report has, each ready to be made when its turn comes."""

from collections.abc import Callable
from functools import partial

from pinfold.errors import DamageError, UsageError
from pinfold.log import logger
from pinfold.records.experiments import Attribution, Eval
from pinfold.report import diff, evidence, pages, project, run
from pinfold.report.pages import OVERVIEW, Place, name_of
from pinfold.report.writing import Page
from pinfold.store import Store, runs
from pinfold.store import evidence as stored

_Maker = Callable[[Place], str]


def about(store: Store, name: str) -> Page:
    """The page of the run, eval, ablation or bisection whose id begins with `name`."""
    found: dict[str, _Maker] = {}
    if name and name != "latest":
        for judged in stored.every(store, Eval):
            found[f"eval {judged.id}"] = partial(evidence.eval_page, judged)
        for varied in stored.every(store, Attribution):
            found[f"{varied.kind} {varied.id}"] = partial(evidence.attribution_page, varied)
        found = {title: make for title, make in found.items() if title.split()[1].startswith(name)}
    # Where nothing has that name, it is the search for a run that says so.
    if not found or any(store.keys(f"runs/{name}", page=1)):
        recorded = runs.find(store, name)
        found[f"run {recorded.id}"] = partial(run.page, recorded)
    if len(found) > 1:
        raise UsageError(f'"{name}" begins {" and ".join(list(found)[:2])}; give more of it')
    return partial(found.popitem()[1], Place())


def overview(store: Store) -> Page:
    return lambda: project.page(project.History.read(store, project.LISTED_RUNS), Place())


def of_project(store: Store, limit: int) -> dict[str, Page]:
    """The overview, and pages for the newest `limit` of each kind of thing, by file name."""
    history = project.History.read(store, max(project.LISTED_RUNS, limit))
    makers: dict[str, _Maker] = {OVERVIEW: partial(project.page, history)}
    for each in history.runs[:limit]:
        makers[name_of("run", each.id)] = partial(run.page, each)
    for release in [each for each in history.releases if each.previous][:limit]:
        name = name_of("release", pages.release_id(release))
        makers[name] = partial(diff.release_page, store, release)
    for judged in history.evals[:limit]:
        makers[name_of("eval", judged.id)] = partial(evidence.eval_page, judged)
    for varied in history.attributions[:limit]:
        makers[name_of("attribution", varied.id)] = partial(evidence.attribution_page, varied)
    return {
        name: partial(_unless_damaged, make, Place(name, makers.keys()))
        for name, make in makers.items()
    }


def _unless_damaged(make: _Maker, place: Place) -> str:
    """One damaged run must not cost the whole report, nor leave a link that leads nowhere."""
    try:
        return make(place)
    except DamageError as error:
        logger.warning(f"{place.name}: {error}; see: pinfold verify")
        return pages.render("damaged.html", place, problem=str(error))
