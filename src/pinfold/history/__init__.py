"""Operations on stored runs, each returning a typed result for the command line to show."""
