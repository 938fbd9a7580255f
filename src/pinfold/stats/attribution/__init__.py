"""Which factors carry a pass rate: adaptive Bayesian group testing, for ablate and bisect.

`explanations` says what could be going on and `rates` how well each explanation fits. `belief`
keeps a sample of those that do, `design` picks the trial that tells them apart best, and `search`
runs that loop until there is a `conclusion`.
"""

from pinfold.stats.attribution.conclusion import Cause, Conclusion
from pinfold.stats.attribution.effects import Effect, paired_effect
from pinfold.stats.attribution.search import Probe, Search

__all__ = ["Cause", "Conclusion", "Effect", "Probe", "Search", "paired_effect"]
