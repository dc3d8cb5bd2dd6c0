"""The CPU levels that Quantir generates code for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from quantir import extras
from quantir.errors import UsageError

CACHE_LINE = 64

_KIB = 1024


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
    return os.uname().machine


@functools.cache
def host_features() -> frozenset[str]:
    """The features of the targets that this CPU has, and that its operating system has enabled."""
    known = {feature for target in TARGETS.values() for feature in target.features}
    return frozenset(filter(extras.require("quantir.runtime._native").has_feature, known))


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


def find_targets(names: str | None) -> list[Target]:
    """The distinct targets in a list such as "x86-64-v3,x86-64-v4", those that need less of a CPU first."""
    found = {find_target(name.strip()) for name in ("host" if names is None else names).split(",")}
    return sorted(found, key=lambda target: (len(target.features), target.name))
