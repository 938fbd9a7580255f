"""What a run that restates past items has on record about them."""

from pinfold.records.encoding import Part


class Restatement(Part):
    run_id: str
    """The run whose items it brings in line with the channel's bundle."""
