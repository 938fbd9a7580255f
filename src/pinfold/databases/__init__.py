"""Tables in SQL databases, as inputs and outputs. All but `address` import SQLAlchemy."""
