"""An eval's criteria, labels and confusion matrix, as tables in the terminal."""

from typing import TYPE_CHECKING

from pinfold.cli import terminal
from pinfold.report.formatting import percent

if TYPE_CHECKING:
    from pinfold.history.evidence import EvalResult

_MOST_LABELS = 15
_MOST_COLUMNS = 6
"""With more labels than this, a matrix would be folded, so the commonest mistakes are listed."""


def print_criteria(result: "EvalResult") -> None:
    if not result.criteria:
        return
    terminal.heading("Criteria")
    rows = (
        [
            each.name,
            each.verdict,
            f"{each.cases:,} of {each.selected:,}",
            _share(each.pass_rate),
            "{:.0%} to {:.0%}".format(*each.interval) if each.cases and each.target else "",
            each.meaning,
        ]
        for each in result.criteria
    )
    terminal.table(["criterion", "verdict", "cases", "pass rate", "95% interval", "meaning"], rows)


def print_labels(result: "EvalResult") -> None:
    from pinfold.history.eval_scores import weakest_first

    if not (scores := result.labels):
        return
    many = len(scores) > _MOST_LABELS
    terminal.heading("Labels, weakest first" if many else "Labels")
    rows = (
        [name, _share(scores[name].precision), _share(scores[name].recall), scores[name].support]
        for name in (weakest_first(scores)[:_MOST_LABELS] if many else scores)
    )
    terminal.table(["label", "precision", "recall", "support"], rows, len(scores))
    (_print_matrix if len(scores) <= _MOST_COLUMNS else _print_mistakes)(result)
    if caveat := result.record.sample_caveat:
        terminal.line(caveat)


def _print_matrix(result: "EvalResult") -> None:
    from pinfold.history.eval_scores import NO_LABEL

    counts = {(cell.actual, cell.predicted): cell.count for cell in result.confusion}
    columns = [*result.labels, *{cell.predicted for cell in result.confusion} & {None}]
    terminal.heading("Confusion matrix")
    rows = (
        [actual, *(counts.get((actual, each), 0) for each in columns)]
        for actual, score in result.labels.items()
        if score.support
    )
    terminal.table(["actual \\ predicted", *(each or NO_LABEL for each in columns)], rows)


def _print_mistakes(result: "EvalResult") -> None:
    from pinfold.history.eval_scores import NO_LABEL

    if wrong := [cell for cell in result.confusion if cell.predicted != cell.actual]:
        terminal.heading("Most confused")
        rows = ([x.actual, x.predicted or NO_LABEL, x.count] for x in wrong[:_MOST_LABELS])
        terminal.table(["actual", "predicted", "count"], rows, len(wrong))


def _share(value: float | None) -> str:
    return "-" if value is None else percent(value)
