"""How many threads a model runs on."""

from __future__ import annotations

import functools
import math
import numbers
import os
from collections.abc import Iterator

from quantir.errors import UsageError

MAX_THREADS = 256
"""The most that the native runtime's pool has."""


def resolve_threads(threads: int | None) -> int:
    """`threads` if it is given, else $QUANTIR_THREADS, else as many as this process may keep busy."""
    if threads is None:
        setting = os.environ.get("QUANTIR_THREADS")
        if not setting:
            return min(_usable_cpus(), _own_cpu_quota() or MAX_THREADS, MAX_THREADS)
        if not (setting.isdecimal() and 1 <= int(setting) <= MAX_THREADS):
            raise UsageError(f"QUANTIR_THREADS is {setting!r}. Set it to a number from 1 to {MAX_THREADS}.")
        return int(setting)
    if (
        isinstance(threads, bool)
        or not isinstance(threads, numbers.Integral)
        or not 1 <= threads <= MAX_THREADS
    ):
        raise UsageError(
            f"`threads` is {threads!r}. It must be a whole number from 1 to {MAX_THREADS}, or None."
        )
    return int(threads)


def cpu_quota(membership: str, hierarchy: str) -> int | None:
    """The tightest CPU quota, rounded up, of the control groups in `membership` and of their ancestors."""
    quotas = (_group_quota(folder) for folder in _cpu_groups(membership, hierarchy))
    return min(filter(None, quotas), default=None)


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _own_cpu_quota() -> int | None:
    return cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup")


def _cpu_groups(membership: str, hierarchy: str) -> Iterator[str]:
    """A container may see its own group as the root, whatever its path. Walking up covers that."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            root, names = f"{hierarchy}/cpu" if controllers else hierarchy, path.strip("/").split("/")
            yield from (os.path.join(root, *names[:depth]) for depth in range(len(names) + 1))


def _group_quota(folder: str) -> int | None:
    """cgroup v2 has the quota and the period in one file, and v1 in two. No limit reads "max" or -1."""
    both, *apart = (_read(f"{folder}/cpu.{name}") for name in ("max", "cfs_quota_us", "cfs_period_us"))
    match (both or " ".join(apart)).split():
        case [quota, period] if quota.isdecimal():
            return math.ceil(int(quota) / int(period))
    return None


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
