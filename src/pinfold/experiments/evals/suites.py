"""An eval suite: its cases, split into what the flow gets and what only the judge does."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pinfold import hashes, tables, yaml_reader
from pinfold.artifacts import code
from pinfold.artifacts.variables import shape_of
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.project import Project
from pinfold.engine import inputs
from pinfold.engine.outputs import failure_reason
from pinfold.errors import UsageError, suggest
from pinfold.gate.expressions import Condition, Unanswerable
from pinfold.items import Item
from pinfold.secrets import Secrets
from pinfold.specs import Factors, Suite
from pinfold.store import Store

FOLDER = "evals"

Expect = Callable[[dict[str, Any], Item], bool]


@dataclass(frozen=True)
class Judge:
    """The same judge faces every bundle, so that only the bundle varies."""

    spec: Suite
    cases: list[tables.Row]
    """As the flow gets them."""
    digest: str
    _whole: dict[str, dict[str, Any]]
    _expectations: Mapping[str, Expect]

    def faults(self, line: Mapping[str, Any]) -> list[str]:
        """Why a line of a results file does not pass. It names no expected value."""
        if line["status"] != "accepted":
            return [failure_reason(line)]
        case = self._whole[line["id"]]
        outputs = dict(line["earlier"]) | ({line["agent"]: line["output"]} if line["agent"] else {})
        result = Item(line["id"], case, outputs)
        return [fault for name in self._expectations if (fault := self._fault(name, case, result))]

    def passes(self, line: Mapping[str, Any]) -> bool:
        return not self.faults(line)

    def _fault(self, name: str, case: dict[str, Any], result: Item) -> str | None:
        try:
            return None if self._expectations[name](case, result) else f"{name} does not hold"
        except (Unanswerable, UsageError) as error:
            return f"{name} could not be worked out ({error})"
        except Exception as error:
            return f"{name} raised {Secrets.of().clean(code.describe_error(error))}"


def path_of(project: Project, flow: str) -> Path | None:
    found = (project.root / FOLDER / f"{flow}{ending}" for ending in (".yaml", ".yml"))
    return next((path for path in found if path.exists()), None)


def document_of(project: Project, flow: str) -> yaml_reader.Document:
    if (path := path_of(project, flow)) is None:
        raise UsageError(
            f"there is no {FOLDER}/{flow}.yaml; write one with cases, expect, threshold and target"
        )
    return yaml_reader.load(path, f"{FOLDER}/{path.name}")


def declared_factors(project: Project | None, flow: str) -> Factors:
    if project and path_of(project, flow):
        return document_of(project, flow).validate(Suite).factors
    return Factors()


def load(
    project: Project,
    store: Store,
    flow: str,
    bundles: list[Bundle],
    scratch: Path,
    overrides: Mapping[str, Any],
) -> Judge:
    """`cases` in `overrides` is a path from here; in the suite, from the project."""
    document = document_of(project, flow)
    given = {name: value for name, value in overrides.items() if value is not None}
    spec = document.validate(Suite).model_copy(update=given)
    if not 0 < spec.threshold < spec.target < 1:
        raise UsageError("the threshold must be below the target, and both between 0 and 1")
    needs = [column for each in bundles for column in each.manifest.flows[flow].needs]
    base = Path.cwd() if "cases" in given else project.root
    rows = list(
        inputs.table_rows(spec.cases, base, store, scratch, needs=needs, encoding=spec.encoding)
    )
    if not rows:
        raise UsageError(f"{spec.cases} has no case; add some")

    def withheld(column: str) -> bool:
        return column in spec.withheld or column.lower().startswith("expected")

    for column in filter(withheld, needs):
        raise UsageError(
            f'{document.where("withheld")}: an agent sees "{column}", which is for the judge '
            'alone; take it out of "sees"'
        )
    columns = dict.fromkeys(["id", *(column for row in rows for column in row.fields)])
    if "withheld" in spec.model_fields_set:
        for column in (each for each in spec.withheld if each not in columns):
            raise UsageError(
                f'{document.where("withheld")}: {spec.cases} has no column "{column}"; '
                f"{suggest(column, columns)}"
            )
    agents = dict.fromkeys(agent for each in bundles for agent in each.catalog.agents)
    scope = {"case": columns, "output": None, "outputs": agents or None}
    expectations = {
        name: _condition(Condition(each, where), scope)
        if isinstance(each, str)
        else _function(project, each.python, where)
        for name, each in spec.expect.items()
        for where in [document.where("expect", name)]
    }
    whole = {row.id: {"id": row.id, **row.fields} for row in rows}
    judging = spec.model_dump(exclude={"cases", "factors", "margin"})
    return Judge(
        spec,
        [
            tables.Row(row.id, {k: v for k, v in row.fields.items() if not withheld(k)}, row.line)
            for row in rows
        ],
        hashes.digest([judging, whole, _own_code(project, spec)]),
        whole,
        expectations,
    )


def _condition(condition: Condition, scope: Mapping[str, Any]) -> Expect:
    condition.check_names(scope)

    def holds(case: dict[str, Any], result: Item) -> bool:
        values = {"case": case, "output": result.output, "outputs": result.outputs}
        try:
            return condition.holds(values)
        except Unanswerable:
            # An output's fields are known only now. If one is misspelt, say so.
            condition.check_names({name: shape_of(value) for name, value in values.items()})
            raise

    return holds


def _function(project: Project, reference: str, where: str) -> Expect:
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
            raise Unanswerable(f"it gives {type(answer).__name__}, and not True or False")
        return bool(answer)

    return holds


def _own_code(project: Project, spec: Suite) -> list[str]:
    """The hashes of the modules that hold its Python expectations."""
    names = [
        each.python.partition(":")[0] for each in spec.expect.values() if not isinstance(each, str)
    ]
    files = [sys.modules[name].__file__ for name in names]
    return [hashes.of_file(Path(file)).sha256 for file in files if file]
