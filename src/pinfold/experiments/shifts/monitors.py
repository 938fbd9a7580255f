"""Which fields of two bundles can be compared, and the limits that their policies set."""

from dataclasses import dataclass

from pinfold.bundles import output_fields
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.output_fields import EnumeratedFields
from pinfold.history.flow_shape import output_policies, shape_of_flow
from pinfold.history.shares import RESULTS, StepField
from pinfold.records.runs import base_name

COMPUTED = "(computed)"
"""Stands for any `with_output` step, whose name only a run tells."""


@dataclass(frozen=True)
class BundleMonitors:
    agents: dict[str, EnumeratedFields]
    """Every agent of the flow."""
    computes: bool
    limits: dict[StepField, float]
    """By agent, or `COMPUTED`, and field."""

    @classmethod
    def read(cls, bundle: Bundle, flow: str) -> "BundleMonitors":
        catalog = bundle.catalog
        names = bundle.manifest.flows[flow].agents or catalog.agents
        agents = {name: output_fields.of_step(bundle, name) for name in names}
        found = [
            (StepField(agent, field), monitor.max_shift)
            for agent, fields in agents.items()
            for field, monitor in catalog.policy_of(agent).monitor.items()
            if field in fields  # Agents with other outputs may share a policy.
        ]
        found += [
            (StepField(COMPUTED, field), monitor.max_shift)
            for name in output_policies(bundle, flow)
            for field, monitor in catalog.policies[name].monitor.items()
        ]
        limits = dict(sorted(found, key=lambda pair: -pair[1]))  # The least comes last, and wins.
        return cls(agents, shape_of_flow(bundle, flow).computes, limits)


@dataclass(frozen=True)
class ReleaseMonitors:
    """The stricter policy counts, so a release can add a monitor but not escape one."""

    live: BundleMonitors
    good: BundleMonitors

    @property
    def limits(self) -> list[tuple[StepField, float]]:
        return [*self.live.limits.items(), *self.good.limits.items()]

    def policy_key(self, key: StepField) -> StepField:
        agent = base_name(key.step)
        is_agent = agent in self.live.agents or agent in self.good.agents
        return key._replace(step=agent if is_agent else COMPUTED)

    def limit(self, key: StepField) -> float | None:
        """A field of the results has the least limit that any step has for its name."""
        found = (
            limit
            for each, limit in self.limits
            if each == self.policy_key(key) or (key.step, key.field) == (RESULTS, each.field)
        )
        return min(found, default=None)

    def is_comparable(self, key: StepField) -> bool:
        """Whether the known-good bundle may give this field of a live step too."""
        if key.step == RESULTS:
            return True
        if (step := self.policy_key(key).step) == COMPUTED:
            return self.good.computes
        return key.field in self.good.agents.get(step, ())

    @property
    def in_results(self) -> EnumeratedFields:
        """The monitored fields, where comparing step with step might miss a change in the results.

        That is where an agent is new or renamed, a field is no longer enumerated, or code computes
        an output.
        """
        live, good = ({k: set(v) for k, v in x.agents.items()} for x in (self.live, self.good))
        if live == good and not (self.live.computes or self.good.computes):
            return {}
        return {
            key.field: self.good.agents.get(key.step, {}).get(key.field, [])
            for key, _ in self.limits
        }
