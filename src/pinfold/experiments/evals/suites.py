"""Loading an eval suite, and scoring results by its expectations."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold import cache, hashes, tables, yaml_reader
from pinfold.artifacts import code
from pinfold.artifacts.variables import Shape
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.project import Project
from pinfold.documents.file import files_in, is_absent
from pinfold.engine import inputs
from pinfold.errors import UsageError, suggest
from pinfold.experiments.evals import expectations, judge_sources, model_judges
from pinfold.experiments.evals.expectations import AcceptedResult, CompiledExpectation, Expression
from pinfold.experiments.evals.judge_bundles import JudgeFiles
from pinfold.experiments.evals.labels import Labeller
from pinfold.experiments.evals.model_judges import ModelExpectation, ModelJudge
from pinfold.experiments.evals.suite_rows import SuiteRows
from pinfold.experiments.trials import TrialRunner
from pinfold.gate.expressions import ConditionError
from pinfold.history.cases import CaseResult
from pinfold.history.flow_shape import shape_of_flow
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.evals import Judgement
from pinfold.secrets import Secrets
from pinfold.specs import Factors, Suite
from pinfold.specs.suites import TODO_COLUMN, Expectation, JudgedExpectation
from pinfold.store import Store
from pinfold.store.file_cache import FileCache

FOLDER = "evals"


@dataclass(frozen=True)
class Judge:
    """Scores results by a suite's expectations, the same for every bundle."""

    spec: Suite
    cases: list[tables.Row]
    """The rows to try, without their withheld columns. Grouping makes one case of several."""
    digest: str
    rows: SuiteRows
    criteria: Mapping[str, Expression]
    """The `where` of each."""
    labeller: Labeller | None
    sources: list[Path]
    """The suite's file, and the files of its Python and its model judges."""
    has_own_cases: bool
    _expectations: Mapping[str, CompiledExpectation]

    def faults(self, result: CaseResult) -> list[str]:
        """Why a case does not pass. It names no expected value. A judge's outage is raised."""
        if self.rows.is_unfilled(result.case.rows):
            return ["it is unfilled"]
        self.ask_models([result])
        return result.reasons or [
            result.about(answer.line, fault)
            for answer in self._answers(result)
            for name in self._expectations
            if (fault := self._fault(name, answer))
        ]

    def passes(self, result: CaseResult) -> bool:
        return not self.faults(result)

    @property
    def models(self) -> list[ModelJudge]:
        return list(dict.fromkeys(each.judge for each in self._judged.values()))

    def check_models(self, runner: TrialRunner) -> None:
        for each in self._judged.values():
            each.check(runner)

    def ask_models(self, results: Sequence[CaseResult]) -> None:
        """Have results of one trial judged together, which is quicker than one by one."""
        for model in self.models:
            model.ask([answer for result in results for answer in self._answers(result)])

    def judgements(self, result: CaseResult) -> list[Judgement]:
        """One for each model's expectation. Of a case's parts, a miss speaks for them all."""
        found = []
        for name, expectation in self._judged.items():
            each = [
                expectation.judgement(name, answer, holds=not self._fault(name, answer))
                for answer in self._answers(result)
            ]
            found += sorted(each, key=lambda judgement: judgement.holds)[:1]
        return found

    def verdicts(self, result: CaseResult) -> dict[str, list[Any]]:
        """By judge, its output for each result."""
        answers = self._answers(result)
        return {m.files.name: [m.ruling(each).verdict for each in answers] for m in self.models}

    @property
    def _judged(self) -> dict[str, ModelExpectation]:
        found = self._expectations.items()
        return {name: each for name, each in found if isinstance(each, ModelExpectation)}

    def _answers(self, result: CaseResult) -> list[AcceptedResult]:
        lines = [] if result.reasons else result.lines
        return [AcceptedResult(self.rows.of_line(line), line, result) for line in lines]

    def _fault(self, name: str, answer: AcceptedResult) -> str | None:
        expectation = self._expectations[name]
        values = expectation.values(answer)  # A failure of the store or a judge is not a miss.
        try:
            return None if expectation.holds(values) else f"{name} does not hold"
        except (ConditionError, UsageError) as error:
            return f"{name} could not be evaluated ({error})"
        except Exception as error:
            return f"{name} raised {Secrets.from_env().clean(code.describe_error(error))}"


def suite_path(project: Project, flow: str) -> Path | None:
    found = (project.root / FOLDER / f"{flow}{ending}" for ending in (".yaml", ".yml"))
    return next((path for path in found if path.exists()), None)


def read_suite(project: Project, flow: str) -> yaml_reader.Document:
    if (path := suite_path(project, flow)) is None:
        raise UsageError(
            f"there is no {FOLDER}/{flow}.yaml; write one with cases, expect, threshold and target"
        )
    return yaml_reader.load(path, f"{FOLDER}/{path.name}")


def declared_factors(project: Project | None, flow: str) -> Factors:
    if project and suite_path(project, flow):
        return read_suite(project, flow).validate(Suite).factors
    return Factors()


def load(
    project: Project, store: Store, flow: str, bundles: list[Bundle], overrides: Mapping[str, Any]
) -> Judge:
    """Load a flow's suite. An overriding `cases` path is relative to the working directory."""
    document = read_suite(project, flow)
    given = {name: value for name, value in overrides.items() if value is not None}
    spec = document.validate(Suite).model_copy(update=given)
    if not 0 < spec.threshold < spec.target < 1:
        raise UsageError("the threshold must be below the target, and both between 0 and 1")
    needs = [column for each in bundles for column in each.manifest.flows[flow].needs]
    base = Path.cwd() if "cases" in given else project.root
    with cache.scratch() as scratch:
        files = project.section(flow).run.files if spec.files is None else spec.files
        options: dict[str, Any] = {"needs": needs, "encoding": spec.encoding, "files": files}
        rows = list(inputs.table_rows(spec.cases, base, store, scratch, **options))
    if not rows:
        raise UsageError(f"{spec.cases} has no case; add some")
    for row in rows:
        # An empty or oversized file may be the point of a case. A wrong path never is.
        if absent_file := next(filter(is_absent, files_in(row.fields)), None):
            raise UsageError(
                f"{spec.cases}:{row.line}: {absent_file.name}: {absent_file['problem']}"
            )
    FileCache(store).serve()
    table = SuiteRows(rows, spec)
    _check_withheld(document, spec, table, needs)
    agents = dict.fromkeys(agent for each in bundles for agent in each.catalog.agents)
    shapes = [shape_of_flow(each, flow) for each in bundles]
    groups = any(each.groups for each in shapes)
    case = table.columns | ({"members": None} if groups else {})
    named = None if any(each.computes for each in shapes) else agents or None
    scope: dict[str, Shape] = {"case": case, "output": None, "outputs": named}
    scope |= expectations.RECORDED
    models = _load_models(project, document, spec, table, case)
    expect = dict(_expectations(project, document, spec, scope, models))
    python = _python_files(project, spec)
    judging = spec.model_dump(exclude={"cases", "files", "factors", "margin", "labels"})
    pinned = [hashes.hash_file(file).sha256 for file in python]
    pinned += [each.files.digest for each in models.values()]
    of_models = [project.root / path for each in models.values() for path in each.files.paths]
    return Judge(
        spec=spec,
        # One filled row is enough for a group, and only a run tells which rows are together.
        cases=table.visible if groups else _filled(table, spec),
        digest=hashes.digest([judging, table.by_id, pinned]),
        rows=table,
        criteria={
            name: Expression(each.where, document.where("criteria", name, "where"), {"case": case})
            for name, each in spec.criteria.items()
        },
        labeller=Labeller(spec.labels, document, scope, table) if spec.labels else None,
        sources=[*filter(None, [suite_path(project, flow)]), *python, *of_models],
        has_own_cases="cases" not in given,
        _expectations=expect,
    )


def _check_withheld(
    document: yaml_reader.Document, spec: Suite, table: SuiteRows, needs: Sequence[str]
) -> None:
    if column := next(filter(spec.withholds, needs), None):
        raise UsageError(
            f'{document.where("withheld")}: an agent sees "{column}", which is for the judge '
            'alone; take it out of "sees"'
        )
    absent = [each for each in spec.withheld if each not in table.columns]
    if absent and "withheld" in spec.model_fields_set:
        raise UsageError(
            f'{document.where("withheld")}: {spec.cases} has no column "{absent[0]}"; '
            f"{suggest(absent[0], table.columns)}"
        )


def _filled(table: SuiteRows, spec: Suite) -> list[tables.Row]:
    filled = [row for row in table.visible if not table.is_unfilled([row])]
    report_unfilled(
        spec, [row.id for row in table.visible if table.is_unfilled([row])], len(filled)
    )
    return filled


def report_unfilled(spec: Suite, unfilled: Sequence[str], filled: int) -> None:
    fix = f"fill in what is expected, or where that is nothing, clear {TODO_COLUMN}"
    if not filled:
        raise UsageError(f"every case of {spec.cases} is unfilled; {fix}")
    if unfilled:
        names = ", ".join(unfilled[:10]) + ", …" * (len(unfilled) > 10)
        left_out = counted(len(unfilled), "unfilled case")
        logger.warning(f"{spec.cases}: leaving out {left_out} ({names}); {fix}")


def _load_models(
    project: Project,
    document: yaml_reader.Document,
    spec: Suite,
    table: SuiteRows,
    columns: Mapping[str, Shape],
) -> dict[str, ModelJudge]:
    judged = {k: v for k, v in spec.expect.items() if isinstance(v, JudgedExpectation)}
    hidden = {each.human for each in judged.values() if each.human}
    models: dict[str, ModelJudge] = {}
    for name, each in judged.items():
        if each.human:
            model_judges.check_human(each.human, document.where("expect", name, "human"), table)
        if each.judge not in models:
            files = JudgeFiles(project.root, each.judge, document.where("expect", name, "judge"))
            models[each.judge] = ModelJudge(files, spec, hidden)
            models[each.judge].check_sees(columns)
            for path, own in files.shared():
                logger.warning(
                    f"the judge {each.judge} uses {path}, so an edit that is meant for the flow "
                    f"changes the judge too; give it a copy of its own, as {own}"
                )
    return models


def _expectations(
    project: Project,
    document: yaml_reader.Document,
    spec: Suite,
    scope: dict[str, Shape],
    models: Mapping[str, ModelJudge],
) -> Iterator[tuple[str, CompiledExpectation]]:
    for name, each in spec.expect.items():
        where = document.where("expect", name)
        match each:
            case str():
                yield name, expectations.CelExpectation(Expression(each, where, scope))
            case Expectation():
                yield name, expectations.PythonExpectation(project, each.python, where)
            case JudgedExpectation():
                where = document.where("expect", name, "require")
                require = Expression(each.require, where, scope | {"verdict": None})
                yield name, ModelExpectation(models[each.judge], require, scope, each.human)


def _python_files(project: Project, spec: Suite) -> list[Path]:
    """The expectations' modules, and then all else in the project that they import or name."""
    references = [each.python for each in spec.expect.values() if isinstance(each, Expectation)]
    names = [each.partition(":")[0] for each in references]
    own = [Path(file) for name in names if (file := sys.modules[name].__file__)]
    others = sorted(judge_sources.used_by(names, project.root, project.root / FOLDER) - set(own))
    return [*own, *(file for file in others if file.stat().st_size)]
