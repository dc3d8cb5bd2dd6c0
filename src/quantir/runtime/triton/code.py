"""What `Program.code` holds for the Triton back end: Python source, and what is needed to launch it, as JSON.

Triton compiles each kernel on the machine that runs it. `host` defines `main(call)`, which checks sizes,
steers and launches, through the methods of `call.Call`.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

NO_FAULT = 2**31 - 1
"""What the first word of a call's table holds until a kernel lowers it to an index into `Program.faults`."""

ALIGNMENT = 16
"""Of every tensor that a kernel is given, in bytes."""

BLOCKS = ("ROWS", "COLUMNS", "STEPS", "DEPTH")
"""The last parameters of every kernel. They are constants, which a `Tile` gives."""


class Tile(NamedTuple):
    """The lanes of one program along a result's rows and columns, and along two summed axes.

    `stages` is how many iterations of a sum have their operands in shared memory at once.
    """

    rows: int
    columns: int
    steps: int = 1
    depth: int = 1
    warps: int = 4
    stages: int = 1

    @property
    def blocks(self) -> dict[str, int]:
        return dict(zip(BLOCKS, self, strict=False))


class Array(NamedTuple):
    """`dtype` is torch's name for a type of the elements' width."""

    dtype: str
    shape: tuple[int, ...]
    offset: int = 0


@dataclass(frozen=True)
class KernelCode:
    """`source` defines the function `name`, given `jit`, `tl` and `libdevice`.

    `parameters` has each one's Triton type. The fastest of `tiles` is found on the device, and the first is
    for where nothing can be timed.
    """

    name: str
    source: str
    parameters: tuple[str, ...]
    tiles: tuple[Tile, ...]


@dataclass(frozen=True)
class TritonCode:
    """A program with `static_outputs` makes the same launches on every call, and can be replayed.

    Its kernels then find its inputs and outputs through a table of addresses.
    """

    host: str
    kernels: tuple[KernelCode, ...]
    weights: tuple[Array, ...]
    static_outputs: tuple[Array, ...] | None

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def from_bytes(code: bytes) -> TritonCode:
        fields = json.loads(code)
        kernels = tuple(
            KernelCode(k["name"], k["source"], tuple(k["parameters"]), tuple(map(Tile._make, k["tiles"])))
            for k in fields["kernels"]
        )
        outputs = fields["static_outputs"]
        return TritonCode(
            fields["host"], kernels, _arrays(fields["weights"]), None if outputs is None else _arrays(outputs)
        )


def _arrays(listed: list[Any]) -> tuple[Array, ...]:
    return tuple(Array(dtype, tuple(shape), offset) for dtype, shape, offset in listed)
