"""Adding rows to a table that a person keeps, in its own format and encoding."""

from pinfold.tables.appending.table import EditableTable

__all__ = ["EditableTable"]
