"""The gate: the schema, then the checks, then the rules. What cannot be decided is a violation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from pydantic import BaseModel, JsonValue

from pinfold import hashes
from pinfold.artifacts.templates import Templates
from pinfold.artifacts.variables import Shape, TemplateChecker
from pinfold.gate import check_options, parsing
from pinfold.gate.approval import ApprovalConditions
from pinfold.gate.draft import CONTEXT, Draft
from pinfold.gate.expressions import Condition, ConditionError
from pinfold.records.approvals import Constraints
from pinfold.records.encoding import dumps
from pinfold.records.recording import Correction, Violation, coded
from pinfold.specs import Check, JudgeCheck, Policy, Rule

Locate = Callable[..., str]
"""From keys in a YAML file to their place in it, for a message."""


@dataclass(frozen=True)
class Verdict:
    output: dict[str, Any] | None = None
    violations: list[Violation] = field(default_factory=list)
    corrections: list[Correction] = field(default_factory=list)


class _Rules:
    def __init__(self, rules: Mapping[str, Rule], where: Locate, *keys: str) -> None:
        self._rules = rules
        self.conditions = {
            name: Condition(rule.require, where(*keys, name)) for name, rule in rules.items()
        }

    def violations(self, values: Mapping[str, Any]) -> list[Violation]:
        violations = []
        for name, condition in self.conditions.items():
            source = condition.source
            try:
                if condition.holds(values):
                    continue
                default = coded(f"false:{source}", f"this must hold: {source}")
                message = self._rules[name].message or default
            except ConditionError as error:
                message = f"this rule could not be evaluated ({error}): {source}"
                message = coded(f"error:{source}", message)
            violations.append(Violation.of(name, message))
        return violations


class JudgeRule:
    """What a policy's check requires of its judge's verdict."""

    def __init__(self, name: str, check: JudgeCheck, where: Locate, templates: Templates) -> None:
        self._name, self._check, self._templates = name, check, templates
        self._rules = _Rules({name: Rule(require=check.require)}, where, "checks")
        self.where = partial(where, "checks", name)

    def check_names(self, scope: Mapping[str, Shape], verdict: Shape) -> None:
        self._rules.conditions[self._name].check_names({**scope, "verdict": verdict})
        checker = TemplateChecker(self._templates, self._check.judge)
        checker.value(self._check.message, {"verdict": verdict}, self.where("message"))

    def violations(self, verdict: JsonValue, draft: Draft) -> list[Violation]:
        values = _values(draft) | {"output": draft.output, "verdict": verdict}
        if not (found := self._rules.violations(values)):
            return []
        if str(found[0].code).startswith("error:"):
            return found
        judge, source = self._check.judge, self._check.require
        message = ""
        with suppress(Exception):  # The verdict stands, even where its wording fails.
            message = self._templates.text(self._check.message or "", {"verdict": verdict}).strip()
        default = coded(f"judged:{source}", f"the judge {judge} found that this fails: {source}")
        return [Violation.of(self._name, message or default)]


class Gate:
    """Judges one agent's outputs. `outages` say nothing about an output, so they are re-raised.

    It calls no model. An output that it accepts has yet to pass the policy's judges.
    """

    def __init__(
        self,
        model: type[BaseModel],
        policy: Policy,
        where: Locate,
        outages: tuple[type[Exception], ...] = (),
    ) -> None:
        self._model, self._policy, self._outages = model, policy, outages
        self._rules = _Rules(policy.rules, where, "rules")
        self._tool_rules = {
            tool: _Rules(rules, where, "tool_rules", tool)
            for tool, rules in policy.tool_rules.items()
        }
        self.approvals = ApprovalConditions(policy, where)
        fields = parsing.field_names(model)
        self._checks = {
            name: check_options.bind_check(check, where("checks", name), fields)
            for name, check in policy.checks.items()
            if isinstance(check, Check)
        }

    def check_names(
        self, scope: Mapping[str, Shape], output: Shape, tools: Mapping[str, Shape]
    ) -> None:
        for condition in self._rules.conditions.values():
            condition.check_names({**scope, "output": output})
        for tool, arguments in tools.items():
            for condition in (
                self._tool_rules[tool].conditions.values() if tool in self._tool_rules else ()
            ):
                condition.check_names({**scope, "arguments": arguments})
        self.approvals.check_names(scope.get("params"), output, tools)

    def judge_call(self, tool: str, arguments: JsonValue, given: Draft) -> list[Violation]:
        rules = self._tool_rules.get(tool)
        return rules.violations(_values(given) | {"arguments": arguments}) if rules else []

    def judge(
        self, text: str, given: Draft, choices: Mapping[str, Sequence[JsonValue]] | None = None
    ) -> Verdict:
        try:
            output = self._parse(text)
            violations, corrections = self._run_checks(output, given)
            if corrections and not violations:
                # The earlier checks passed an output that is no longer the output.
                output = self._parse(dumps(parsing.as_written(output, self._model)))
                corrections = [
                    each.model_copy(update={"derived": output[each.field]}) for each in corrections
                ]
                violations, again = self._run_checks(output, given)
                violations += [Violation.of(each.check, _unstable(each.field)) for each in again]
        except parsing.SchemaError as error:
            return Verdict(violations=error.violations)
        violations += [
            Violation.of("choices", _not_a_choice(name, allowed))
            for name, allowed in (choices or {}).items()
            if not _is_allowed(output[name], allowed)
        ]
        violations += self._rules.violations(_values(given) | {"output": output})
        return Verdict(violations=violations) if violations else Verdict(output, [], corrections)

    def judge_correction(
        self, output: Any, given: Draft, choices: Mapping[str, Sequence[JsonValue]] | None = None
    ) -> Verdict:
        """A check may not replace a value here, since the person would never have seen it."""
        verdict = self.judge(dumps(parsing.as_written(output, self._model)), given, choices)
        violations = verdict.violations + [
            Violation.of(each.check, f"this check would set {each.field} to {dumps(each.derived)}")
            for each in verdict.corrections
        ]
        return Verdict(violations=violations) if violations else verdict

    def constraints(self, choices: Mapping[str, list[JsonValue]]) -> Constraints:
        """Those on an output that can be tested without the project's code."""
        rules = {name: rule.require for name, rule in self._policy.rules.items()}
        return Constraints(json_schema=self._schema, rules=rules, choices=dict(choices))

    @cached_property
    def _schema(self) -> dict[str, Any]:
        return self._model.model_json_schema(mode="serialization")

    def _parse(self, text: str) -> dict[str, Any]:
        return parsing.parse_output(text, self._model, self._policy.limits.output_bytes)

    def _run_checks(
        self, output: dict[str, Any], given: Draft
    ) -> tuple[list[Violation], list[Correction]]:
        violations, corrections = [], []
        for name, check in self._checks.items():
            draft = given._private(output)
            try:
                problem = check(draft)
                dumps(draft._derived).encode()
            except self._outages:
                raise
            except (Exception, SystemExit) as error:
                kind = type(error).__name__
                problem = coded(f"raised:{kind}", f"the check raised {kind}")
            if problem is not None and problem is not True:
                message = problem if isinstance(problem, str) else ""
                violations.append(Violation.of(name, message or "the check failed"))
                continue
            for key, value in draft._derived.items():
                corrections.append(
                    Correction(check=name, field=key, claimed=output[key], derived=value)
                )
                output[key] = value
        return violations, corrections


def _unstable(name: str) -> str:
    return coded(f"unstable:{name}", f"the checks keep correcting {name}")


def _not_a_choice(name: str, allowed: Sequence[JsonValue]) -> str:
    return coded(
        f"not_in-{hashes.digest(allowed)[:8]}:{name}", f"{name} must be one of {dumps(allowed)}"
    )


def _is_allowed(value: JsonValue, allowed: Sequence[JsonValue]) -> bool:
    """The choices for a list are those for each of its entries."""
    return all(each in allowed for each in (value if isinstance(value, list) else [value]))


def _values(given: Draft) -> dict[str, Any]:
    return {name: getattr(given, name) for name in CONTEXT}
