"""The stored record of `pinfold plan`: a bundle's impact on a channel's items. It names none."""

from datetime import datetime

from pinfold.records.encoding import Part, Sha256
from pinfold.records.evidence import Evidence


class ChangeImpact(Part):
    change: str
    """As `bisect` names it, such as `prompt:classify#caution`."""
    items: int | None
    """How many of the affected items it affects by itself. None where it was not tried alone."""
    diff: str = ""
    documents: dict[str, int] = {}
    """For an index, the changed documents that most items get or lose, with how many do."""


class Estimate(Part):
    estimate: float
    interval: tuple[float, float]
    """At 95%."""


class ExpectedShift(Part):
    field: str
    value: str
    recorded: float
    """The share of all cases that have this value on record."""
    shift: Estimate
    """How that share would move."""


class TrialPair(Part):
    run_id: str
    current: str
    candidate: str
    """The trials in which the run's own bundle, and the new one, were asked afresh."""


class ImpactSample(Part):
    size: int
    of: int
    """The affected cases that it was drawn from. A case is an item, or the items of a group."""
    fields: list[str]
    """Those that were compared, beside the status."""
    candidate_differs: int
    current_differs: int
    """On how many of the sample each bundle differs from the record."""
    changed: Estimate
    """How many of the affected cases change, beyond those that would by the model's noise."""
    shifts: list[ExpectedShift]
    cost_before: float | None
    cost_after: float | None
    """What the affected cases cost under each bundle, scaled up from the sample."""
    trials: list[TrialPair]


class Impact(Evidence):
    channel: str
    release: int
    live: Sha256
    """The channel's release and bundle at the time. `bundle_id` is the candidate."""
    since: datetime | None
    has_older: bool
    """Whether the channel has runs from before that."""
    runs: int
    items: int
    affected: int
    known: int
    """Those of the affected items whose new result needs no model call."""
    live_calls: int
    cost: float | None
    """Estimates of what redoing the affected items would take."""
    changes: list[ChangeImpact] = []
    together: int = 0
    """The affected items that no change affects by itself."""
    notes: list[str] = []
    sample: ImpactSample | None = None
