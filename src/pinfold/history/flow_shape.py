"""What a flow's code says of its steps, read from a bundle without importing any of it."""

from dataclasses import dataclass

from pinfold.bundles.bundle import Bundle
from pinfold.engine import flow_scan


@dataclass(frozen=True)
class FlowShape:
    """It errs towards yes: a text's `split` or a match's `group` may look like a step."""

    splits: bool
    groups: bool
    escalates: bool
    merges: bool
    computes: bool
    """Whether it has outputs that are no agent's."""
    policies: list[str | None]
    """Those that `with_output` is given. None is one whose name only a run would tell."""


def shape_of_flow(bundle: Bundle, flow: str) -> FlowShape:
    steps = flow_scan.steps_in_bundle(bundle, flow)
    calls, known = {step.call for step in steps}, (None, *bundle.catalog.policies)
    named = dict.fromkeys(step.name for step in steps if step.call == "policy")
    policies = [name for name in named if name in known]
    return FlowShape(
        splits="split" in calls,
        groups="group" in calls,
        escalates="escalation" in calls,
        merges="merge" in calls,
        computes="output" in calls,
        policies=policies,
    )


def output_policies(bundle: Bundle, flow: str) -> list[str]:
    """Every policy that may judge an output that the flow computes."""
    steps = flow_scan.steps_in_bundle(bundle, flow)
    return flow_scan.output_policies(steps, bundle.catalog.policies)
