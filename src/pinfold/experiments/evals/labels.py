"""A suite's `labels`: the actual and the predicted label of each result."""

from collections.abc import Mapping
from typing import Any

from pinfold.artifacts.variables import Shape
from pinfold.errors import UsageError
from pinfold.experiments.evals.expectations import AcceptedResult, Expression
from pinfold.experiments.evals.suite_rows import SuiteRows
from pinfold.gate.expressions import ConditionError
from pinfold.history.cases import CaseResult
from pinfold.items import group_id
from pinfold.log import logger
from pinfold.records.evals import LabelPair
from pinfold.secrets import Secrets
from pinfold.specs.suites import Labels
from pinfold.yaml_reader import Document


class Labeller:
    """A label is text, so the output 3 and a CSV file's "3" are one label."""

    def __init__(
        self, spec: Labels, document: Document, scope: Mapping[str, Shape], rows: SuiteRows
    ) -> None:
        where, of_case = document.where, {"case": scope["case"]}
        self._predicted = Expression(spec.predicted, where("labels", "predicted"), scope)
        self._actual = Expression(spec.actual, where("labels", "actual"), of_case)
        self._rows, self._secrets, self._warned = rows, Secrets.from_env(), False

    def actual(self, case: dict[str, Any]) -> str:
        return self._text(self._rows.evaluate(self._actual, case))

    def pairs(self, result: CaseResult) -> list[LabelPair]:
        """A case that is not accepted has no prediction, and so counts against its recall."""
        if result.reasons:
            return [LabelPair(actual=self.actual(self._rows.of_case(result.case)), predicted=None)]
        answers = (AcceptedResult(self._rows.of_line(line), line, result) for line in result.lines)
        return [LabelPair(actual=self.actual(x.case), predicted=self._predict(x)) for x in answers]

    def _predict(self, answer: AcceptedResult) -> str | None:
        try:
            return self._text(self._predicted.value(answer.values(self._predicted.variables)))
        except (ConditionError, UsageError) as error:
            if not self._warned:
                self._warned = True
                where = "" if isinstance(error, UsageError) else f"{self._predicted.where}: "
                logger.warning(f"{answer.line['id']} counts as having no label: {where}{error}")
            return None

    def _text(self, value: object) -> str:
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        try:
            return str(self._secrets.clean(group_id(whole)))
        except (TypeError, ValueError):  # CEL has values that JSON lacks, such as a timestamp.
            return str(value)
