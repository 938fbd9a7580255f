"""`pinfold gc --where`: erasing some items, and what was derived from them, from the store."""
