"""An eval as files for other tools: a row for each case, and metrics for DVC."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pinfold import files
from pinfold.experiments.evals.scoreboard import Scoreboard, ScoredCase
from pinfold.history.eval_scores import NO_LABEL
from pinfold.history.evidence import EvalResult
from pinfold.records.evals import Eval


def case_rows(record: Eval, board: Scoreboard) -> Iterator[dict[str, Any]]:
    """In the suite's order. The cases that an early verdict left uncounted have no row."""
    sample = {case.id for case in record.sample}
    order = {row: number for number, row in enumerate(board.judge.rows.by_id)}
    rows = [
        (order[each.results[0].case.rows[0].id], _case_row(each, board, each.record.id in sample))
        for each in board.scored.values()
    ]
    rows += [(order[x.rows[0].id], {"id": x.id, "verdict": "unfilled"}) for x in board.unfilled]
    return (row for _, row in sorted(rows, key=lambda each: each[0]))


def _case_row(scored: ScoredCase, board: Scoreboard, sampled: bool) -> dict[str, Any]:
    """Of several trials, it shows the first that missed."""
    case, judge = scored.record, board.judge
    shown = case.passed.index(False) if case.reasons else 0
    result = scored.results[shown]
    row = {
        "id": case.id,
        "verdict": "fail" if case.reasons else "pass",
        "status": result.status,
        "output": _one_or_all([line["output"] for line in result.lines]),
        "reasons": case.reasons,
        "passed": sum(case.passed),
        "trials": len(case.passed),
    }
    if case.passed_before:
        row["passed_before"] = sum(case.passed_before)
    if judge.criteria:
        row |= {"criteria": case.criteria, "sampled": sampled}
    if judge.labeller:
        pairs = judge.labeller.pairs(result)
        row["actual"] = _one_or_all([each.actual for each in pairs])
        row["predicted"] = _one_or_all([each.predicted for each in pairs])
    row |= {f"judge_{name}": _one_or_all(each) for name, each in judge.verdicts(result).items()}
    return row | {"run_id": case.runs[shown]}


def _one_or_all(values: list[Any]) -> Any:
    """A case that ends in parts has several results."""
    return values[0] if len(values) == 1 else values or None


def write_metrics(result: EvalResult, path: Path) -> None:
    """`dvc metrics` reads all but the list, and `dvc plots` reads only the list."""
    record = result.record
    metrics = {
        "verdict": record.verdict,
        "cases": len(record.sample),
        "pass_rate": _rounded(record.pass_rate),
        "difference" if record.against else "interval": _bounds(record.interval),
        "pass_all_trials": _rounded(record.pass_all_trials),
        "unfilled": len(record.unfilled) or None,
        "criteria": {
            x.name: {"verdict": x.verdict, "cases": x.cases, "pass_rate": _rounded(x.pass_rate)}
            for x in record.criteria
        },
        "labels": {
            name: {"precision": _rounded(x.precision), "recall": _rounded(x.recall)}
            for name, x in result.labels.items()
        },
        "judges": {x.expectation: {"agreement": _rounded(x.agreement)} for x in result.judges},
        **record.usage.model_dump(include={"model_calls", "input_tokens", "output_tokens", "cost"}),
        "judge_cost": record.judge_usage and record.judge_usage.cost,
        "plot": list(_points(record)),
    }
    with files.atomic_write(path) as draft:
        draft.write_text(json.dumps(_pruned(metrics), indent=2) + "\n")


def _points(record: Eval) -> Iterator[dict[str, Any]]:
    passed = 0.0
    for number, case in enumerate(record.sample, 1):
        passed += sum(case.passed) / len(case.passed)
        point = {"case": number, "pass_rate": _rounded(passed / number)}
        labels = [{"actual": x.actual, "predicted": x.predicted or NO_LABEL} for x in case.labels]
        yield from (point | each for each in labels or [{}])


def _bounds(interval: tuple[float, float]) -> dict[str, float | None]:
    return {"low": _rounded(interval[0]), "high": _rounded(interval[1])}


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)


def _pruned(values: dict[str, Any]) -> dict[str, Any]:
    inner = {key: _pruned(each) if isinstance(each, dict) else each for key, each in values.items()}
    return {key: each for key, each in inner.items() if each not in (None, {})}
