"""Two agents against a model with a realistic tail: Pinfold beside a plain pool, and the peers."""

import sys
from math import nan

from contest import Scores, contested, figure, parser
from provider import Terms

TARGETS = {"pinfold": 1.1, "dask": 1.25}


def main():
    contenders = ["pool-pipelined", "pinfold", "dask", "inspect", "pixeltable"]
    options = parser(__doc__, items=2000, contenders=contenders, deadline=180).parse_args()
    terms, scores, baseline = Terms(seed=options.seed), Scores(), nan
    # The pools need next to no CPU, so they run beside the first of the others.
    pools = list(dict.fromkeys(["pool", *(c for c in options.contenders if c.startswith("pool"))]))
    others = [each for each in options.contenders if each not in pools]
    turns = [pools + others[:1], *([each] for each in others[1:])]
    measures = ["first to last request", "against the pool", "in flight, mean and most"]
    scores.heading("", "steps", *measures, "items lost", "target")
    with contested(options, steps=2) as contest:
        for turn in turns:
            outcomes = contest.side_by_side([(each, terms) for each in turn])
            for contender, outcome in zip(turn, outcomes, strict=True):
                traffic = outcome.traffic
                seconds = nan if outcome.lost else traffic.seconds()
                baseline = seconds if contender == "pool" else baseline
                scores.row(
                    contender,
                    "overlap" if traffic.steps_overlap() else "in turn",
                    figure(seconds, ".1f", " s"),
                    figure(seconds / baseline, ".2f"),
                    f"{figure(traffic.mean_in_flight(), '.0f')}, {traffic.most_in_flight()}",
                    outcome.losses,
                    time=seconds / baseline <= TARGETS.get(contender, nan),
                    items_lost=not outcome.lost,
                )
    return scores.exit_status


if __name__ == "__main__":
    sys.exit(main())
