"""Statistical decisions, free of I/O and of the rest of Pinfold."""
