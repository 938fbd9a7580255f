"""Reads from outside. Each is recorded, so a replay gets the answer that the run got."""

import csv
from pathlib import Path

import pinfold


@pinfold.tool
def look_up_customer(customer_id: str) -> dict[str, str]:
    """The customer's plan. One that is not on file is a guest."""
    # This file stands in for a CRM. A run finds it because the bundle stage depends on it.
    with Path("data/customers.csv").open(newline="", encoding="utf-8-sig") as file:
        plans = {row["id"]: row["plan"] for row in csv.DictReader(file)}
    return {"id": customer_id, "plan": plans.get(customer_id, "guest")}
