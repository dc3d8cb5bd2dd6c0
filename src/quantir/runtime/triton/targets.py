"""The GPUs that the Triton back end generates code for."""

from __future__ import annotations

from dataclasses import dataclass

from quantir.errors import UsageError

_KIB = 1024
_OCP, _FNUZ = ("float8e4nv", "float8e5"), ("float8e4b8", "float8e5b16")


@dataclass(frozen=True)
class TritonTarget:
    """`shared_bytes` is the most shared memory that one block of threads may ask for.

    `float8` has Triton's names for the float8 types that its matrix instructions take.
    """

    name: str
    shared_bytes: int
    float8: tuple[str, ...] = ()
    warp_size: int = 32

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def vendor(self) -> str:
        return "NVIDIA" if self.is_nvidia else "AMD"


TARGETS = {
    target.name: target
    for target in (
        TritonTarget("sm_80", 163 * _KIB),
        TritonTarget("sm_86", 99 * _KIB),
        TritonTarget("sm_87", 163 * _KIB),
        TritonTarget("sm_89", 99 * _KIB, _OCP),
        TritonTarget("sm_90", 227 * _KIB, _OCP),
        TritonTarget("sm_100", 227 * _KIB, _OCP),
        TritonTarget("sm_103", 227 * _KIB, _OCP),
        TritonTarget("sm_120", 99 * _KIB, _OCP),
        TritonTarget("sm_121", 99 * _KIB, _OCP),
        TritonTarget("gfx90a", 64 * _KIB, warp_size=64),
        TritonTarget("gfx942", 64 * _KIB, _FNUZ, warp_size=64),
        TritonTarget("gfx950", 160 * _KIB, _OCP, warp_size=64),
        TritonTarget("gfx1100", 64 * _KIB),
        TritonTarget("gfx1101", 64 * _KIB),
        TritonTarget("gfx1200", 64 * _KIB, _OCP),
        TritonTarget("gfx1201", 64 * _KIB, _OCP),
    )
}

DEFAULT = TARGETS["sm_80"]
"""For a machine without a GPU. Its programs run on every later NVIDIA GPU too."""


def find_target(name: str) -> TritonTarget:
    if name not in TARGETS:
        raise UsageError(f"The triton back end has no target {name!r}. Choose from: {', '.join(TARGETS)}.")
    return TARGETS[name]
