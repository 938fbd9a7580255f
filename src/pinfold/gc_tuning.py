"""Python's garbage collector: its settings in a process of Pinfold's own, and large files."""

import atexit
import gc

_COLLECT_AFTER_BYTES = 128 << 20
_handed_out = 0


def tune() -> None:
    """The dependencies' imports make a million lasting objects.

    By default the collector searches them again and again as they are made, and once more at exit,
    which is a third of a short run.
    """
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def note_buffer(size: int) -> None:
    """Collect once enough large buffers have been handed out.

    The collector counts objects, not bytes. Parsers and HTTP clients leave a file's bytes in
    reference cycles, which would otherwise pile up with the number of files.
    """
    global _handed_out
    _handed_out += size
    if _handed_out > _COLLECT_AFTER_BYTES:
        _handed_out = 0
        gc.collect()
