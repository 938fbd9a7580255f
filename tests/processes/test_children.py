import threading
from contextlib import closing

import pytest

from pinfold.errors import PinfoldError
from pinfold.processes.children import Child


def test_a_reply_that_cannot_cross_fails_its_own_call_and_no_other():
    with closing(Child()) as child:
        # The class takes more arguments than its pickle gives it.
        unreadable = child.submit(
            eval, "__import__('urllib.error').error.ContentTooShortError('', '')"
        )
        unpicklable = child.submit(threading.Lock)
        abandoned = child.submit(abs, -1)
        abandoned.cancel()
        with pytest.raises(PinfoldError, match=r"cannot read .* reply \(TypeError"):
            unreadable.result(100)
        with pytest.raises(PinfoldError, match="cannot pickle"):
            unpicklable.result(100)
        assert child.submit(abs, -2).result(100) == 2
