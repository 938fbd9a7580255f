"""How many of its slots a long run keeps busy. A plain pool beside it shows what can be had."""

import sys

from contest import Scores, contested, figure, parser
from provider import Terms


def main():
    arguments = parser(__doc__, items=10_000, contenders=["pool", "pinfold"], deadline=500)
    arguments.add_argument("--steps", type=int, choices=[1, 2], default=2)
    options, scores = arguments.parse_args(), Scores()
    measures = ["first to last request", "mean in flight, of the concurrency", "most in flight"]
    scores.heading("", *measures, "items lost", "target")
    with contested(options, options.steps) as contest:
        entries = [(each, Terms(seed=options.seed)) for each in options.contenders]
        for (contender, _), outcome in zip(entries, contest.side_by_side(entries), strict=True):
            traffic = outcome.traffic
            busy = traffic.mean_in_flight() / options.concurrency
            scores.row(
                contender,
                figure(traffic.seconds(), ".1f", " s"),
                figure(busy, ".1%"),
                str(traffic.most_in_flight()),
                outcome.losses,
                in_flight=busy >= 0.85 and traffic.most_in_flight() <= options.concurrency,
                items_lost=not outcome.lost,
            )
    return scores.exit_status


if __name__ == "__main__":
    sys.exit(main())
