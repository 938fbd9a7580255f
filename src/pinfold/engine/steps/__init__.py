"""The kinds of step: each applies something to the items of a flow, or changes their shape."""
