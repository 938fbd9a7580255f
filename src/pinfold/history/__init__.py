"""Past runs and releases: find, query, compare, check out, repair and undo them."""
