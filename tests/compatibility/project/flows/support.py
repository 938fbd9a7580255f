import os

from tasks.world import archive

import pinfold


def count_words(ticket: pinfold.Item) -> int:
    # Impure on purpose, so that a test can make a replay diverge.
    return len(ticket["text"].split()) + int(os.environ.get("EXTRA_WORDS", 0))


@pinfold.flow
def support(tickets: pinfold.Items) -> pinfold.Results:
    pinfold.now()
    pinfold.random()
    counted = tickets.with_field("words", count_words)
    labelled = pinfold.agent("label").map(counted)
    if any(ticket["text"] == "flow-raises" for ticket in labelled):
        raise RuntimeError("the flow gave up")
    answered = pinfold.agent("reply").map(labelled)
    archive.map(answered)
    return answered
