"""The native runtime, built from the C sources in the repository's runtime/ folder."""

from typing import Any

QUANTIR_ALIGNMENT: int
QUANTIR_NO_MEMORY: int
QUANTIR_BAD_SIZE: int
QUANTIR_BAD_BUFFER: int
QUANTIR_STATE_FULL: int
QUANTIR_STATE_MISFIT: int
MAX_RANK: int
MAX_THREADS: int
GUARD_NONE: int
GUARD_AFTER: int
GUARD_BEFORE: int

def has_feature(name: str, /) -> bool:
    """Whether this CPU has a feature of one of the targets, and its system has enabled it."""

def find_symbol(name: bytes, /) -> int:
    """The address of a function of the C or maths library, or 0."""

def make_executable(pages: Any, /) -> None:
    """Turn a mapping that has been written into code, which cannot be."""

def Block(size: int, guard: int, /) -> Any:
    """Uninitialized memory, with the buffer protocol."""

class Runner:
    """Calls the entry point at the address `entry`. `interface` is laid out as in runtime/interface.h."""

    def __init__(self, entry: int, weights: Any, slots: int, interface: bytes, guard: int, /) -> None: ...
    def run(self, inputs: list[Any], threads: int, nanoseconds: Any = ..., /) -> list[Any] | int:
        """Return each output's shape and Block, or the status of a call that failed.

        An output that updates state gives only the state's new shape. An input is a contiguous array, or a
        pair of a buffer or an address, and a shape. Each step's time is added to its element of the int64
        array `nanoseconds`. An exception from a signal handler, such as KeyboardInterrupt, stops the call.
        """
