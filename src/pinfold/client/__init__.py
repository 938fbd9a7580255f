"""`pinfold.Client`: running flows and reading their history from Python."""

from pinfold.client.api import Client, RecordedRun
from pinfold.client.input_rows import rows

__all__ = ["Client", "RecordedRun", "rows"]
