"""Which factors carry a pass rate: adaptive Bayesian group testing, for ablate and bisect.

`hypotheses` defines the explanations and `rates` their likelihood. `posterior` samples them,
`design` picks the next trial, and `search` loops until there is a `conclusion`.
"""

from pinfold.stats.attribution.conclusion import Conclusion
from pinfold.stats.attribution.effects import EffectEstimate, paired_effect
from pinfold.stats.attribution.search import BayesianSearch, TrialSpec

__all__ = ["BayesianSearch", "Conclusion", "EffectEstimate", "TrialSpec", "paired_effect"]
