import pinfold
from tasks.queue import route_ticket


@pinfold.flow(retries=1)
def triage(tickets: pinfold.Items) -> pinfold.Results:
    """Label each support ticket, draft a reply from a help article, and queue it for a person."""
    labelled = pinfold.agent("classify").map(tickets)
    answered = pinfold.agent("reply").map(labelled)
    route_ticket.map(answered)
    return answered
