"""Tools and actions. Each use adds a line to the file that WORLD_LOG names."""

import os
from pathlib import Path

import pinfold


def log(line: str) -> str:
    with Path(os.environ["WORLD_LOG"]).open("a") as file:
        file.write(f"{line}\n")
    return line


@pinfold.tool
def plan_of(ticket: str) -> str:
    """The customer's plan."""
    log(f"read plan_of {ticket}")
    return os.environ.get("CUSTOMER_PLAN", "standard")


@pinfold.tool
def track(ticket: str) -> dict[str, str]:
    """Where the ticket's parcel is."""
    log(f"read track {ticket}")
    return {"place": "depot"}


@pinfold.action(key=lambda ticket: ticket, undo=lambda ticket, receipt: log(f"undo {receipt}"))
def refund(ticket: str) -> str:
    """Give the money back."""
    return log(f"refund {ticket}")


@pinfold.action(key=lambda ticket: ticket.id, undo=lambda ticket: log(f"undo archive {ticket.id}"))
def archive(ticket: pinfold.Item) -> None:
    if ticket["text"] == "action-raises":
        raise OSError("the archive is down")
    log(f"archive {ticket.id}")
