"""Actions: side effects that happen once for each business key, and can be undone."""
