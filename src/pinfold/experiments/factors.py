"""Factors: the parts of a bundle that an experiment can switch off or swap."""

import fnmatch
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import JsonValue

from pinfold import hashes
from pinfold.errors import UsageError, suggest
from pinfold.experiments.variants import Variant
from pinfold.records.encoding import dumps
from pinfold.specs import Factors

_LONGEST_VALUE = 60

Edit = Callable[[Variant], None]


@dataclass(frozen=True)
class Factor:
    name: str
    how: str
    """What an ablation does to it. It is part of an experiment's identity."""
    perturb: Edit | None
    """Applies the perturbation. None if the factor has no alternative value."""
    agents: frozenset[str] | None = None
    """The agents whose requests or verdicts it can change. None means every step."""
    remove: Edit | None = None
    put: Callable[[Any, Variant], None] | None = None
    """Sets it to a value that the user gives."""
    tokens: int | None = None
    by_name_only: bool = False
    """No pattern selects it, since leaving it out would tell nothing."""
    reaches_judge: bool = False
    """Whether an agent that a policy uses as a check depends on it."""

    @property
    def loosens_gate(self) -> bool:
        """Whether it may weaken the gate: a skipped step rejects nothing, and rules read params."""
        reaches_all = self.name.startswith(("param:", "rule:")) and not self.agents
        return self.name.startswith("step:") or reaches_all or self.reaches_judge

    def set_to(self, value: JsonValue) -> "Factor":
        if self.put is None:
            raise UsageError(f"{self.name} takes no value; it can only be left out")
        shown = value if value and isinstance(value, str) else dumps(value)
        if len(shown) > _LONGEST_VALUE:
            shown = f"{shown[:_LONGEST_VALUE]}… ({hashes.digest(value)[:8]})"
        return replace(self, how=f"set to {shown}", perturb=partial(self.put, value))

    def removed(self) -> "Factor":
        if self.remove is None:
            raise UsageError(f"{self.name} cannot be left out; give it another value with --set")
        return replace(self, how="left out", perturb=self.remove)


def perturb_all(factors: Iterable[Factor], variant: Variant) -> None:
    for factor in factors:
        if factor.perturb is None:
            raise UsageError(factor.how)
        factor.perturb(variant)


def select(found: Sequence[Factor], declared: Factors, only: Sequence[str] = ()) -> list[Factor]:
    """Filter factors by pattern, and apply the declared alternative values."""
    by_name = {each.name: each for each in found}
    for name, value in declared.alternatives.items():
        by_name[name] = find(found, name).set_to(value)
    wanted = only or declared.only or ["*"]
    for pattern in [*wanted, *declared.skip]:
        if not fnmatch.filter(by_name, pattern) and pattern != "*":
            raise UsageError(f'no factor matches "{pattern}"; {suggest(pattern, by_name)}')

    def matches(name: str, patterns: Sequence[str]) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    skip = () if only else declared.skip
    named = {*wanted, *declared.alternatives}
    offered = (f for name, f in by_name.items() if name in named or not f.by_name_only)
    return [f for f in offered if matches(f.name, wanted) and not matches(f.name, skip)]


def find(found: Sequence[Factor], name: str) -> Factor:
    for factor in found:
        if factor.name == name:
            return factor
    raise UsageError(f'there is no factor "{name}"; {suggest(name, (each.name for each in found))}')
