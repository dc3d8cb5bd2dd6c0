"""Keeping Python's garbage collector out of the way while a model is compiled."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_PER_COLLECTION = 200_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Most of the objects that compiling makes stay alive, and Python would search them again and again."""
    thresholds = gc.get_threshold()
    is_raised = 0 < thresholds[0] < _OBJECTS_PER_COLLECTION
    if is_raised:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(*thresholds)
