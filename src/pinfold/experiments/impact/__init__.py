"""`pinfold plan`: what a bundle would change among the items that a channel has handled."""
