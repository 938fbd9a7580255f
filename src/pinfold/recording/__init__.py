"""All that a run gets from outside passes through here, to be written down or served again."""
