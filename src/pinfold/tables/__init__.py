"""Users' tables, read as they were really saved, and results written whole or not at all."""

from pinfold.tables.columns import column_name
from pinfold.tables.reading import from_records, read
from pinfold.tables.rows import Row
from pinfold.tables.writing import check_format, check_writable, write

__all__ = ["Row", "check_format", "check_writable", "column_name", "from_records", "read", "write"]
