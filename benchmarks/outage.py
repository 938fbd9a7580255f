"""One agent whose provider answers 503 for three minutes, once a third of the items are sent."""

import sys

from contest import Scores, contested, figure, parser
from provider import Terms
from traffic import SETTLING_SECONDS


def main():
    arguments = parser(__doc__, items=6000, contenders=["pinfold"], deadline=480)
    arguments.add_argument("--seconds", type=float, default=180, help="of the outage")
    options, scores = arguments.parse_args(), Scores()
    terms = Terms(
        outage_after=options.items // 3, outage_seconds=options.seconds, seed=options.seed
    )
    measures = [f"requests in its first {SETTLING_SECONDS} s", "and after", "most probes a second"]
    scores.heading("", *measures, "full pace after", "items lost", "target")
    with contested(options, steps=1) as contest:
        entries = [(each, terms) for each in options.contenders]
        for (contender, _), outcome in zip(entries, contest.side_by_side(entries), strict=True):
            traffic = outcome.traffic
            probes, recovery = traffic.probes_a_second(), traffic.seconds_to_full_pace()
            scores.row(
                contender,
                f"{traffic.failed_while_settling():,}",
                f"{len(traffic.failed) - traffic.failed_while_settling():,}",
                figure(probes, ".1f"),
                figure(recovery, ".1f", " s"),
                outcome.losses,
                probes=probes <= 1,
                full_pace=recovery <= 30,
                items_lost=not outcome.lost,
            )
    return scores.exit_status


if __name__ == "__main__":
    sys.exit(main())
