"""Reading and writing tables: CSV, TSV, JSON, JSON Lines, Parquet and Excel."""

from pinfold.tables.reader import from_records, read
from pinfold.tables.rows import Row, column_name
from pinfold.tables.writer import check_format, check_writable, write

__all__ = ["Row", "check_format", "check_writable", "column_name", "from_records", "read", "write"]
