"""What the stored record of every eval and experiment begins with."""

from datetime import datetime

from pinfold.records.encoding import Record, Sha256
from pinfold.records.recording import Usage


class Evidence(Record):
    id: str
    flow: str
    bundle_id: Sha256
    at: datetime
    by: str
    usage: Usage = Usage()
