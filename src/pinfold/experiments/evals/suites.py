"""Loading an eval suite: its cases, their withheld columns, and its expectations."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pinfold import cache, hashes, tables, yaml_reader
from pinfold.artifacts import code
from pinfold.artifacts.variables import shape_of
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.project import Project
from pinfold.documents.file import files_in, is_absent
from pinfold.engine import inputs
from pinfold.errors import UsageError, suggest
from pinfold.experiments.evals import judge_sources
from pinfold.gate.expressions import Condition, ConditionError
from pinfold.history.cases import CaseResult, ResultLine, is_of_group, rows_of
from pinfold.history.flow_shape import shape_of_flow
from pinfold.items import Item, ItemPart
from pinfold.secrets import Secrets
from pinfold.specs import Factors, Suite
from pinfold.store import Store
from pinfold.store.file_cache import FileCache

FOLDER = "evals"

Expect = Callable[[dict[str, Any], Item], bool]


@dataclass(frozen=True)
class Judge:
    """Scores results by a suite's expectations, the same for every bundle."""

    spec: Suite
    cases: list[tables.Row]
    """The suite's rows without their withheld columns. Grouping makes one case of several."""
    digest: str
    _full_cases: dict[str, dict[str, Any]]
    _expectations: Mapping[str, Expect]

    def faults(self, result: CaseResult) -> list[str]:
        """Why a case does not pass. It names no expected value."""
        return result.reasons or [
            result.about(line, fault) for line in result.lines for fault in self._line_faults(line)
        ]

    def passes(self, result: CaseResult) -> bool:
        return not self.faults(result)

    def _line_faults(self, line: ResultLine) -> list[str]:
        rows = [self._full_cases[row] for row in dict.fromkeys(rows_of(line))]
        case = _group_case(line, rows) if is_of_group(line) else rows[0]
        outputs = dict(line["earlier"]) | ({line["agent"]: line["output"]} if line["agent"] else {})
        result = Item(line["id"], case, outputs)
        if "parent" in line:
            result = ItemPart(line["id"], case, outputs, parent_id=line["parent"])
        return [fault for name in self._expectations if (fault := self._fault(name, case, result))]

    def _fault(self, name: str, case: dict[str, Any], result: Item) -> str | None:
        try:
            return None if self._expectations[name](case, result) else f"{name} does not hold"
        except (ConditionError, UsageError) as error:
            return f"{name} could not be evaluated ({error})"
        except Exception as error:
            return f"{name} raised {Secrets.from_env().clean(code.describe_error(error))}"


def _group_case(line: ResultLine, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Each column on which the rows agree, so that an expected value need be in only one."""
    agreed = {}
    for column in dict.fromkeys(column for row in rows for column in row):
        values = [row[column] for row in rows if column in row]
        first, *others = [each for each in values if each not in (None, "")] or values[:1]
        if all(each == first for each in others):
            agreed[column] = first
    return agreed | {"id": line.get("parent", line["id"]), "members": rows}


def suite_path(project: Project, flow: str) -> Path | None:
    found = (project.root / FOLDER / f"{flow}{ending}" for ending in (".yaml", ".yml"))
    return next((path for path in found if path.exists()), None)


def _read_suite(project: Project, flow: str) -> yaml_reader.Document:
    if (path := suite_path(project, flow)) is None:
        raise UsageError(
            f"there is no {FOLDER}/{flow}.yaml; write one with cases, expect, threshold and target"
        )
    return yaml_reader.load(path, f"{FOLDER}/{path.name}")


def declared_factors(project: Project | None, flow: str) -> Factors:
    if project and suite_path(project, flow):
        return _read_suite(project, flow).validate(Suite).factors
    return Factors()


def load(
    project: Project, store: Store, flow: str, bundles: list[Bundle], overrides: Mapping[str, Any]
) -> Judge:
    """Load a flow's suite. An overriding `cases` path is relative to the working directory."""
    document = _read_suite(project, flow)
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

    def withheld(column: str) -> bool:
        return column in spec.withheld or column.lower().startswith("expected")

    if column := next(filter(withheld, needs), None):
        raise UsageError(
            f'{document.where("withheld")}: an agent sees "{column}", which is for the judge '
            'alone; take it out of "sees"'
        )
    columns = dict.fromkeys(["id", *(column for row in rows for column in row.fields)])
    absent = [each for each in spec.withheld if each not in columns]
    if absent and "withheld" in spec.model_fields_set:
        raise UsageError(
            f'{document.where("withheld")}: {spec.cases} has no column "{absent[0]}"; '
            f"{suggest(absent[0], columns)}"
        )
    agents = dict.fromkeys(agent for each in bundles for agent in each.catalog.agents)
    shapes = [shape_of_flow(each, flow) for each in bundles]
    case = columns | ({"members": None} if any(each.groups for each in shapes) else {})
    named = None if any(each.computes for each in shapes) else agents or None
    scope = {"case": case, "output": None, "outputs": named}
    expectations = {
        name: _cel_expectation(Condition(each, where), scope)
        if isinstance(each, str)
        else _python_expectation(project, each.python, where)
        for name, each in spec.expect.items()
        for where in [document.where("expect", name)]
    }
    full_cases = {row.id: {"id": row.id, **row.fields} for row in rows}
    judging = spec.model_dump(exclude={"cases", "files", "factors", "margin"})
    digest = hashes.digest([judging, full_cases, _code_hashes(project, spec)])
    cases = [
        tables.Row(row.id, {k: v for k, v in row.fields.items() if not withheld(k)}, row.line)
        for row in rows
    ]
    return Judge(spec, cases, digest, full_cases, expectations)


def _cel_expectation(condition: Condition, scope: Mapping[str, Any]) -> Expect:
    condition.check_names(scope)

    def holds(case: dict[str, Any], result: Item) -> bool:
        values = {"case": case, "output": result.output, "outputs": result.outputs}
        try:
            return condition.holds(values)
        except ConditionError:
            # An output's fields are known only now. If one is misspelt, say so.
            condition.check_names({name: shape_of(value) for name, value in values.items()})
            raise

    return holds


def _python_expectation(project: Project, reference: str, where: str) -> Expect:
    if str(project.root) not in sys.path:
        sys.path.insert(0, str(project.root))
    function = code.resolve(reference, where)
    try:
        inspect.signature(function).bind("case", "result")
    except (TypeError, ValueError):
        raise UsageError(f"{where}: {reference} must be a function of (case, result)") from None

    def holds(case: dict[str, Any], result: Item) -> bool:
        answer = function(*copy.deepcopy((case, result)))
        if not isinstance(answer, bool | np.bool_):
            raise ConditionError(f"it gives {type(answer).__name__}, and not True or False")
        return bool(answer)

    return holds


def _code_hashes(project: Project, spec: Suite) -> list[str]:
    """Of the judges' modules, and then of all else in the project that they import or name."""
    references = [each.python for each in spec.expect.values() if not isinstance(each, str)]
    names = [each.partition(":")[0] for each in references]
    own = [Path(file) for name in names if (file := sys.modules[name].__file__)]
    others = sorted(judge_sources.used_by(names, project.root, project.root / FOLDER) - set(own))
    files = [*own, *(file for file in others if file.stat().st_size)]
    return [hashes.hash_file(file).sha256 for file in files]
