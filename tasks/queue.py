"""The flow's one effect on the world. The ledger sees that it happens once for each ticket."""

import pinfold
from tasks import helpdesk


def is_queued(ticket: pinfold.Item) -> bool:
    with helpdesk.connect() as database:
        found = database.execute("SELECT 1 FROM queue WHERE ticket_id = ?", [ticket.id])
        return found.fetchone() is not None


def withdraw(ticket: pinfold.Item) -> None:
    with helpdesk.connect() as database:
        database.execute("DELETE FROM queue WHERE ticket_id = ?", [ticket.id])


@pinfold.action(key=lambda ticket: ticket.id, undo=withdraw, check=is_queued)
def route_ticket(ticket: pinfold.Item) -> None:
    """Put the ticket and its drafted reply in the queue of the team for its intent."""
    row = [ticket.id, ticket.outputs["classify"]["intent"], ticket.output["answer"]]
    with helpdesk.connect() as database:
        database.execute("INSERT INTO queue VALUES (?, ?, ?)", row)
