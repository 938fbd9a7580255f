"""Python's garbage collector, set for a process of Pinfold's own. A library leaves it alone."""

import atexit
import gc


def tune() -> None:
    """The dependencies' imports make a million lasting objects.

    By default the collector searches them again and again as they are made, and once more at exit,
    which is a third of a short run.
    """
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
