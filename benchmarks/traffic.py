"""What a provider's log says about a contender. A measure that the log cannot give is NaN."""

from bisect import bisect_left
from itertools import accumulate
from math import nan

from provider import KINDS

SETTLING_SECONDS = 5
_PROBE_STRETCH, _PACE_STRETCH, _USUAL_STRETCH = 10, 5, 15


class Traffic:
    def __init__(self, terms, requests):
        self.terms, self.requests = terms, requests
        self.admitted = [each for each in requests if each.status == 200]
        self.failed = [each for each in requests if each.status == 503]

    def seconds(self):
        """From the first request's arrival to the last one's end, so start-up is left out."""
        if not self.requests:
            return nan
        return max(each.ended for each in self.requests) - self.requests[0].arrived

    def mean_in_flight(self):
        """Over all of `seconds`, the wait for each step's last stragglers included."""
        return sum(each.ended - each.arrived for each in self.admitted) / self.seconds()

    def most_in_flight(self):
        changes = [(each.arrived, 1) for each in self.admitted]
        changes += [(each.ended, -1) for each in self.admitted]
        return max(accumulate(change for _, change in sorted(changes)), default=0)

    def steps_overlap(self):
        """Whether any item began its second step before all had ended their first."""
        ended = max((each.ended for each in self.admitted if each.step == 1), default=0)
        return any(each.arrived < ended for each in self.admitted if each.step > 1)

    def share_refused(self):
        refused = sum(each.status == 429 for each in self.requests)
        return refused / len(self.requests) if self.requests else nan

    def quota_used(self):
        """The shortest time in which the quota could have admitted the work, over the time taken.

        The time taken is from the first admitted request's arrival to the last one's. The shortest
        is that of a caller who knows the quota, spends the first minute's worth at once and meets
        no latency. So 600 requests at 200 a minute need 120 s, and an even pace scores 67%. A
        request that was admitted twice counts as work once. Work that fits in the first minute's
        worth has no score.
        """
        terms = self.terms
        tokens = {(each.item, each.step): each.tokens for each in self.admitted}
        work = sum(tokens.values()) if terms.unit == "tokens" else len(tokens)
        if work <= terms.limit:
            return nan
        taken = self.admitted[-1].arrived - self.admitted[0].arrived
        return KINDS[terms.kind].shortest_time(work, terms.limit) / taken

    def failed_while_settling(self):
        """Requests in an outage's first seconds, in which every slot finds out for itself."""
        return len(self.failed) - len(self._probes())

    def _probes(self):
        times = [each.arrived for each in self.failed]
        return [each for each in times if each >= times[0] + SETTLING_SECONDS]

    def probes_a_second(self):
        """In the busiest ten seconds of the outage, once it has settled."""
        times = self._probes()
        counts = (_count(times, start, start + _PROBE_STRETCH) for start in times)
        return max(counts, default=0) / _PROBE_STRETCH if self.failed else nan

    def seconds_to_full_pace(self):
        """From the outage's end to the end of the first five seconds at 90% of the usual pace.

        The usual pace is that of admitted requests in the 15 seconds before the outage.
        """
        if not self.failed:
            return nan
        times, began = [each.arrived for each in self.admitted], self.failed[0].arrived
        before, ended = min(_USUAL_STRETCH, began - times[0]), began + self.terms.outage_seconds
        enough = 0.9 * _PACE_STRETCH * _count(times, began - before, began) / before
        later = (each for each in times if each >= ended)
        at_pace = (each for each in later if _count(times, each - _PACE_STRETCH, each) >= enough)
        return next(at_pace, nan) - ended


def _count(times, start, end):
    return bisect_left(times, end) - bisect_left(times, start)
