"""Child processes, for a bundle's code and for Pinfold's own commands."""
