"""Several changes that are tried as one factor, by `bisect` and by `plan`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pinfold.errors import UsageError
from pinfold.experiments.factors import Factor, perturb_all
from pinfold.experiments.variant_trials import VariantRunner

SEPARATOR = " + "
"""Stands between the names of a group's factors."""


def group_dependent(variants: VariantRunner, factors: list[Factor]) -> list[Factor]:
    """Join changes that only make sense together, such as a new param and its first use."""
    possible = [each for each in factors if each.perturb]
    if error := variants.build_error(*possible):
        raise UsageError(f"the bad bundle cannot run at all here, which needs no search: {error}")
    groups = [[each] for each in possible]
    while stuck := next((each for each in groups if variants.build_error(*each)), None):
        others = [each for each in groups if each is not stuck]
        needed = list(others)
        for other in others:
            without = [each for each in needed if each is not other]
            if not variants.build_error(*stuck, *(f for group in without for f in group)):
                needed = without
        groups = [each for each in others if each not in needed]
        groups.append([*stuck, *(factor for group in needed for factor in group)])
    return [*map(merge_factors, groups), *(each for each in factors if not each.perturb)]


def merge_factors(group: Sequence[Factor]) -> Factor:
    name = SEPARATOR.join(each.name for each in group)
    return replace(group[0], name=name, perturb=partial(perturb_all, group))
