"""`pinfold restate`: bringing past items, and their actions, in line with a channel's bundle."""
