"""Pauses Python's cycle collector while a graph is built or planned.

That makes a great many objects and no garbage, and looking through them takes a third of the time.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()


@contextmanager
def paused() -> Iterator[None]:
    """Only the call that turned it off turns it on, so calls that overlap cannot keep it off."""
    if not gc.isenabled():
        yield
        return
    _pauses.add(own := object())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(own)


def _resume_in_child() -> None:
    """It may not have the thread that would have."""
    if _pauses:
        gc.enable()
        _pauses.clear()


os.register_at_fork(after_in_child=_resume_in_child)
