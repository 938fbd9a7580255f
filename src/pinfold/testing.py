"""Assertions for a project's own tests. `hunt` needs Pinfold's `testing` extra."""

import contextlib
import json
import operator
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pinfold import errors
from pinfold.agents.agent import Agent
from pinfold.artifacts.catalog import Catalog
from pinfold.bundles.project import Project
from pinfold.gate.draft import Draft
from pinfold.gate.verdict import Verdict
from pinfold.processes import commands
from pinfold.recording.json_values import to_json
from pinfold.records.encoding import dumps

__all__ = ["assert_pass_rate", "hunt", "judge"]


def assert_pass_rate(
    flow: str | None = None,
    *,
    project: str | Path = ".",
    cases: str | Path | None = None,
    threshold: float | None = None,
    target: float | None = None,
    all_cases: bool = False,
) -> dict[str, Any]:
    """Run the flow's eval, live, and fail unless it passes. Returns what `--json` gives.

    An outage or a mistake in the project raises `RuntimeError`, since it is no verdict.
    """
    __tracebackhide__ = True
    options = {"cases": cases and Path(cases).absolute(), "threshold": threshold, "target": target}
    arguments = filter(None, [flow, "--all" if all_cases else None])
    try:
        report = commands.run("eval", *arguments, options=options, cwd=Path(project))
    except commands.CommandFailed as failed:
        report = failed.answer
        if "verdict" not in report or failed.exit_status == errors.ServiceError.exit_status:
            raise RuntimeError(str(failed)) from None
    if unfilled := report["unfilled"]:
        warnings.warn(f"unfilled cases were left out: {', '.join(unfilled)}", stacklevel=2)
    if report["verdict"] != "pass":
        failures = (case for case in report["results"] if case["reasons"])
        missed = [f"{case['id']}: {'; '.join(case['reasons'])}" for case in failures]
        low, high = report["interval"]
        raise AssertionError(
            f"the eval's verdict is {report['verdict']} after {report['cases']} cases, with a pass "
            f"rate of {low:.0%} to {high:.0%}\n"
            + "\n".join(filter(None, [report["meaning"], *missed[:20]]))
        )
    return report


def hunt(
    agent: str,
    invariant: Callable[[dict[str, Any]], bool],
    *,
    project: str | Path = ".",
    item: Mapping[str, Any] | None = None,
    retrieved: Sequence[dict[str, Any]] = (),
    tools: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    values: Mapping[str, Sequence[Any]] | None = None,
    examples: int = 500,
) -> None:
    """Look for an output that passes the agent's gate and breaks `invariant`. No model is called.

    Hypothesis draws outputs from the agent's schema, and the smallest one found fails the test.
    `item`, `retrieved`, `tools` and `params` are what the gate sees beside them; `params` are by
    default those of the project's flow, where it has one. `values` adds, for an output field,
    likely values that chance would not hit. It also fails where no output passed at all, since it
    has then shown nothing.
    """
    __tracebackhide__ = True
    hypothesis = errors.require("hypothesis", extra="testing", purpose="hunt")
    schemas = errors.require("hypothesis_jsonschema", extra="testing", purpose="hunt")
    root, found, given, choices = _gate_of(agent, project, item, retrieved, tools, params)
    if empty := [name for name, allowed in choices.items() if not allowed]:
        raise AssertionError(
            f"the choices for {empty[0]} are empty, so no output can pass the gate of {agent}; "
            "give the `item` or `retrieved` that they come from"
        )
    st = hypothesis.strategies
    candidates = {**choices, **(values or {})}
    likely = {name: st.sampled_from([*each]) for name, each in candidates.items()}
    shaped = schemas.from_schema(found.output_model.model_json_schema())
    steered = st.one_of(st.fixed_dictionaries(likely), st.fixed_dictionaries({}, optional=likely))
    outputs = st.builds(operator.or_, shaped, steered)
    passed = 0

    def breaks(output: dict[str, Any]) -> bool:
        nonlocal passed
        accepted = found.gate.judge(json.dumps(output), given, choices).output
        passed += accepted is not None
        return accepted is not None and not invariant(accepted)

    settings = hypothesis.settings(max_examples=examples, derandomize=True, database=None)
    try:
        with contextlib.chdir(root):  # As in a run, where a check's paths are the project's.
            example = hypothesis.find(outputs, breaks, settings=settings)
    except hypothesis.errors.NoSuchExample:
        if not passed:
            raise AssertionError(
                f"no generated output passed the gate of {agent}, so nothing was shown; give "
                "likely `values`, and the `item` and `params` that its rules read"
            ) from None
        return
    raise AssertionError(f"this passes the gate of {agent} and breaks the invariant: {example!r}")


def judge(
    agent: str,
    output: Mapping[str, Any] | BaseModel,
    *,
    project: str | Path = ".",
    item: Mapping[str, Any] | None = None,
    retrieved: Sequence[dict[str, Any]] = (),
    tools: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
) -> Verdict:
    """What the agent's gate makes of this output: its `output`, `violations` and `corrections`.

    The options are those of `hunt`. Checks see the agent's instructions, rendered from them. No
    model is called, so a check that is a `judge` is left out.
    """
    root, found, given, choices = _gate_of(agent, project, item, retrieved, tools, params)
    if found.spec.instructions:
        given = replace(given, prompt=found.templates.prompt(found.spec.instructions, vars(given)))
    with contextlib.chdir(root):
        return found.gate.judge(dumps(to_json(output)), given, choices)


def _gate_of(
    agent: str,
    project: str | Path,
    item: Mapping[str, Any] | None,
    retrieved: Sequence[dict[str, Any]],
    tools: Mapping[str, Any] | None,
    params: Mapping[str, Any] | None,
) -> tuple[Path, Agent, Draft, Any]:
    """The project's folder, the agent, what its gate sees beside an output, and its choices."""
    root = Project.find(Path(project)).root
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    catalog = Catalog.read(root)
    catalog.agents.need(agent, "pinfold.testing")
    params = Project(root).default_params() if params is None else params
    found = Agent(root, catalog, agent, params)
    given = Draft({}, dict(item or {}), list(retrieved), dict(tools or {}), [], dict(params))
    return root, found, given, found.templates.value(dict(found.spec.choices), vars(given))
