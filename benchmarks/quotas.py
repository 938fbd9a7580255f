"""One agent under a quota that nobody has told it of, and two runs that share one."""

import sys
from itertools import product
from math import nan

from contest import OURS, Scores, contested, figure, parser
from provider import KINDS, Terms

TOKENS_A_REQUEST = 650
"""A little over the mean, so that a quota of tokens is about as tight as one of requests."""


def scenarios(options):
    """Each is a contender, its provider's terms, and the number of runs that share them."""
    limits = {"requests": options.per_minute, "tokens": options.per_minute * TOKENS_A_REQUEST}
    for contender in options.contenders:
        if "alone" in options.rows:
            for unit, kind, headers in product(options.units, options.kinds, options.headers):
                yield (
                    contender,
                    Terms(unit, limits[unit], kind, headers == "with", seed=options.seed),
                    1,
                )
        if "shared" in options.rows and contender in OURS:
            for kind in options.kinds:
                limit = 3 * options.per_minute
                yield (
                    contender,
                    Terms("requests", limit, kind, False, retry_after=1, seed=options.seed),
                    2,
                )


def describe(terms, runs):
    told = "headers" if terms.headers else "`Retry-After`" if terms.retry_after else "no headers"
    shared = f", shared by {runs} runs" if runs > 1 else ""
    return f"{terms.limit:,} {terms.unit}, {terms.kind}, {told}{shared}"


def main():
    # The slowest start first.
    contenders = ["pixeltable", "inspect", "pinfold"]
    arguments = parser(__doc__, items=600, contenders=contenders, deadline=270)
    arguments.add_argument("--per-minute", type=int, default=200, help="two runs share thrice this")
    for name, choices in {
        "--rows": ["alone", "shared"],
        "--units": ["requests", "tokens"],
        "--kinds": list(KINDS),
        "--headers": ["with", "without"],
    }.items():
        arguments.add_argument(name, nargs="+", choices=choices, default=choices)
    options, scores = arguments.parse_args(), Scores()
    measures = ["first to last request", "quota used", "refused", "items lost"]
    scores.heading("", "quota a minute", *measures, "target")
    with contested(options, steps=1) as contest:
        entries = list(scenarios(options))
        outcomes = contest.side_by_side(entries)
        for (contender, terms, runs), outcome in zip(entries, outcomes, strict=True):
            traffic = outcome.traffic
            used, refused = nan if outcome.lost else traffic.quota_used(), traffic.share_refused()
            scores.row(
                contender,
                describe(terms, runs),
                figure(traffic.seconds(), ".0f", " s"),
                figure(used, ".1%"),
                figure(refused, ".1%"),
                outcome.losses,
                quota_used=runs > 1 or used >= 0.9,
                refused=not terms.headers or refused < 0.02,
                items_lost=not outcome.lost,
            )
    return scores.exit_status


if __name__ == "__main__":
    sys.exit(main())
