"""The page that sets two bundles, or two runs, side by side."""

from typing import NamedTuple

from pinfold import cache
from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.diff import compare
from pinfold.history import compare as run_comparison
from pinfold.records.releases import Release
from pinfold.report import columns, pages
from pinfold.report.pages import Place
from pinfold.store import Store
from pinfold.store.runs import Run


class Side(NamedTuple):
    title: str
    bundle: Bundle
    run: Run | None = None


def page(a: Side, b: Side, place: Place, release: Release | None = None) -> str:
    drift = agreement = None
    if a.run and b.run:
        drift = run_comparison.drift(a.run, b.run, (a.bundle, b.bundle))
        with cache.scratch() as scratch:
            agreement = run_comparison.of_runs(a.run, b.run, scratch)
    return pages.render(
        "diff.html",
        place,
        a=a,
        b=b,
        release=release,
        changes=compare(a.bundle, b.bundle),
        drift=drift,
        agreement=agreement,
        side_by_side=columns.side_by_side,
    )


def release_page(store: Store, release: Release, place: Place) -> str:
    assert release.previous
    with cache.scratch() as scratch:
        before = transfer.materialise(store, release.previous, scratch / "before")
        after = transfer.materialise(store, release.bundle_id, scratch / "after")
        a, b = (Side(f"bundle {each.id[:12]}", each) for each in (before, after))
        return page(a, b, place, release)
