"""The CPU levels that Quantir generates code for."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from quantir.errors import UsageError

CACHE_LINE = 64

_KIB = 1024
_LINUX_ARM_NAMES = {"asimd": "neon", "asimddp": "dotprod", "i8mm": "i8mm"}


@dataclass(frozen=True)
class Target:
    """A set of CPU features, in LLVM's spelling, and what the code generator needs to know about it."""

    name: str
    architecture: str
    features: tuple[str, ...]
    vector_bytes: int = 16
    vector_registers: int = 16
    l2_bytes: int = 512 * _KIB

    def has(self, *features: str) -> bool:
        return set(features) <= set(self.features)


_V2 = ("sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

TARGETS = {
    target.name: target
    for target in (  # Within an architecture, the better target comes later.
        Target("x86-64-v2", "x86_64", _V2, l2_bytes=256 * _KIB),
        Target("x86-64-v3", "x86_64", _V3, 32),
        Target("x86-64-v3-vnni", "x86_64", (*_V3, "avxvnni"), 32, l2_bytes=1024 * _KIB),
        Target("x86-64-v4", "x86_64", _V4, 64, 32, 1024 * _KIB),
        Target("x86-64-v4-vnni", "x86_64", (*_V4, "avx512vnni"), 64, 32, 1024 * _KIB),
        Target("armv8", "aarch64", ("neon",), 16, 32),
        Target("armv8-dotprod", "aarch64", ("neon", "dotprod"), 16, 32, 1024 * _KIB),
        Target("armv8-i8mm", "aarch64", ("neon", "dotprod", "i8mm"), 16, 32, 1024 * _KIB),
    )
}


def host_architecture() -> str:
    architecture: str = llvm.get_process_triple().split("-")[0]
    return "aarch64" if architecture == "arm64" else architecture


@functools.cache
def host_features() -> frozenset[str]:
    """The features that this CPU has and its operating system has enabled."""
    try:
        found = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot ask on every system.
        found = frozenset()
    return found | {"neon"} | _linux_arm_features() if host_architecture() == "aarch64" else found


def _linux_arm_features() -> set[str]:
    """Those that every core has. LLVM reads the same file, but knows only some of its names."""
    try:
        cores = re.findall(r"^Features\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:  # Not Linux.
        return set()
    return {
        ours
        for name, ours in _LINUX_ARM_NAMES.items()
        if cores and all(name in core.split() for core in cores)
    }


def runs_here(target: Target) -> bool:
    return target.architecture == host_architecture() and host_features().issuperset(target.features)


def host_target() -> Target:
    """The best target that runs here. A CPU that matches none gets portable vector code."""
    usable = [target for target in TARGETS.values() if runs_here(target)]
    return usable[-1] if usable else Target("portable", host_architecture(), ())


def find_target(name: str | None) -> Target:
    """The target called `name`. None and "host" mean the best one that runs here."""
    if name in (None, "host"):
        return host_target()
    if name == "portable":
        return Target("portable", host_architecture(), ())
    if name not in TARGETS:
        raise UsageError(
            f"There is no CPU target {name!r}. Choose from: host, portable, {', '.join(TARGETS)}."
        )
    return TARGETS[name]
