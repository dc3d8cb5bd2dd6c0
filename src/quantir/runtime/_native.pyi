"""The native runtime, built from the C sources in the repository's runtime/ folder."""

from typing import Any

QUANTIR_ALIGNMENT: int
QUANTIR_NO_MEMORY: int
MAX_THREADS: int
GUARD_NONE: int
GUARD_AFTER: int
GUARD_BEFORE: int

def Block(size: int, guard: int, /) -> Any:
    """Uninitialized memory, with the buffer protocol."""

class Runner:
    """Calls the `quantir_main` at `entry`. `output_types` is an int64 array of (rank, element size) rows."""

    def __init__(self, entry: int, weights: Any, slots: int, output_types: Any, guard: int, /) -> None: ...
    def run(
        self, inputs: list[Any], dims: bytes, threads: int, nanoseconds: Any = ..., /
    ) -> list[tuple[tuple[int, ...], Any]] | int:
        """Return each output's shape and Block, or the status of a call that failed.

        An input is a contiguous buffer or an address, and `dims` holds their sizes as int64. Neither is
        checked. Each step's time is added to its element of the int64 array `nanoseconds`.
        """
