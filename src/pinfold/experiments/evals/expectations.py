"""What an expectation sees of a result, and expectations in CEL and in Python."""

import copy
import inspect
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from pinfold.artifacts import code
from pinfold.artifacts.variables import Shape, shape_of
from pinfold.bundles.project import Project
from pinfold.errors import UsageError
from pinfold.experiments.trials import TrialCaseResult, TrialResults
from pinfold.gate.expressions import Condition, ConditionError
from pinfold.history.cases import CaseResult, ResultLine, outputs_of
from pinfold.items import Item, ItemPart
from pinfold.records.recording import Call, Reply, Usage

_USAGE = ("model_calls", "input_tokens", "output_tokens", "tokens", "cost")
RECORDED: dict[str, Shape] = {"calls": None, "retrieved": None, "usage": dict.fromkeys(_USAGE)}
"""The variables that come from the trial's recording."""
VARIABLES = ("case", "output", "outputs", *RECORDED)


@dataclass(frozen=True)
class AcceptedResult:
    """One accepted result of a case. Its properties are what expectations see."""

    case: dict[str, Any]
    line: ResultLine
    source: CaseResult

    def values(self, names: Iterable[str]) -> dict[str, Any]:
        """The recording is read only if one of these names needs it."""
        return {name: getattr(self, name) for name in names if name in VARIABLES}

    @property
    def trial(self) -> TrialResults:
        assert isinstance(self.source, TrialCaseResult)
        return self.source.trial

    @property
    def item(self) -> Item:
        if "parent" in self.line:
            return ItemPart(self.line["id"], self.case, self.outputs, parent_id=self.line["parent"])
        return Item(self.line["id"], self.case, self.outputs)

    @property
    def outputs(self) -> dict[str, Any]:
        return outputs_of(self.line)

    @property
    def output(self) -> Any:
        return self.item.output

    @property
    def calls(self) -> list[dict[str, Any]]:
        return [
            {"tool": each.name, "arguments": each.request, "result": each.response}
            for each in self._recorded
            if each.kind in ("tool", "action")
        ]

    @property
    def retrieved(self) -> list[Any]:
        found = (each.response for each in self._recorded if each.kind == "retrieval")
        return [hit for hits in found if isinstance(hits, list) for hit in hits]

    @property
    def usage(self) -> dict[str, Any]:
        answered = (each for each in self._recorded if each.kind == "model" and not each.failure)
        total = sum((Usage.of(Reply.model_validate(each.response)) for each in answered), Usage())
        # Tokens that were not reported are unknown, and must not pass for none.
        known = _USAGE[:1] if total.calls_without_usage else _USAGE
        return {name: getattr(total, name) if name in known else None for name in _USAGE}

    @cached_property
    def _recorded(self) -> list[Call]:
        """In step order, its own calls and those of its parts, its members and its parents."""
        tree = self.trial.tree
        node = tree.find(self.line["id"])
        nodes = node.with_descendants()
        while node.parent:
            nodes.append(node := node.parent)
            nodes += (each for member in node.members for each in member.with_descendants())
        steps = [entry for each in dict.fromkeys(nodes) for entry in tree.history(each)]
        steps.sort(key=lambda entry: tree.steps.index(entry[0]))
        return [call for _, _, calls in steps for call in calls]


class CompiledExpectation(Protocol):
    def values(self, answer: AcceptedResult) -> dict[str, Any]:
        """Fetch what it needs, which may take the store or a model."""

    def holds(self, values: dict[str, Any]) -> bool: ...


class Expression(Condition):
    """A suite's CEL, checked against `scope`. It may give any value."""

    def __init__(self, source: str, where: str, scope: Mapping[str, Shape]) -> None:
        super().__init__(source, where)
        self.check_names(scope)

    def value(self, values: Mapping[str, Any]) -> Any:
        try:
            return super().value(values)
        except ConditionError:
            # An output's fields are known only now. If one is misspelt, say so.
            self.check_names({name: shape_of(value) for name, value in values.items()})
            raise


class CelExpectation:
    def __init__(self, condition: Expression) -> None:
        self.condition = condition

    def values(self, answer: AcceptedResult) -> dict[str, Any]:
        return answer.values(self.condition.variables)

    def holds(self, values: dict[str, Any]) -> bool:
        return self.condition.holds(values)


class PythonExpectation:
    def __init__(self, project: Project, reference: str, where: str) -> None:
        if str(project.root) not in sys.path:
            sys.path.insert(0, str(project.root))
        self._function = code.resolve(reference, where)
        try:
            signature = inspect.signature(self._function)
            self._wanted = [name for name in list(signature.parameters)[2:] if name in RECORDED]
            signature.bind("case", "result", **dict.fromkeys(self._wanted))
        except (TypeError, ValueError):
            raise UsageError(
                f"{where}: {reference} must be a function of (case, result), and may also take "
                "calls, retrieved and usage"
            ) from None

    def values(self, answer: AcceptedResult) -> dict[str, Any]:
        return answer.values(["case", *self._wanted]) | {"result": answer.item}

    def holds(self, values: dict[str, Any]) -> bool:
        own = copy.deepcopy(values)
        said = self._function(own.pop("case"), own.pop("result"), **own)
        if not isinstance(said, bool | np.bool_):
            raise ConditionError(f"it gives {type(said).__name__}, and not True or False")
        return bool(said)
