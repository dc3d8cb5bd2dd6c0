"""Finding the GPUs of this machine, and saying what to install where there are none."""

from __future__ import annotations

import functools
import os
import threading
from dataclasses import dataclass
from typing import Any

from quantir import extras
from quantir.errors import UnavailableError, UsageError


@dataclass(frozen=True)
class Driver:
    """IREE's name for a back end's driver, what it needs, and DLPack's code for its memory, or 0."""

    name: str
    needs: str
    dlpack_device: int = 0


DRIVERS = {
    "vulkan": Driver(
        "vulkan",
        "Install a Vulkan loader and driver, such as Debian's libvulkan1 and mesa-vulkan-drivers.",
    ),
    "cuda": Driver("cuda", "It needs an NVIDIA GPU and NVIDIA's driver (libcuda).", dlpack_device=2),
    "rocm": Driver("hip", "It needs an AMD GPU and ROCm's HIP runtime (libamdhip64).", dlpack_device=10),
    "metal": Driver("metal", "It needs macOS on Apple silicon."),
}

DEVICE_VARIABLE = "QUANTIR_DEVICE"
"""The environment variable that picks a device by its index. The default is the first."""

MESA_LOOP_LIMIT = 65535
"""Mesa's software device silently ends a thread's loops after this many iterations in all."""

_opening = threading.Lock()


@dataclass(frozen=True)
class Device:
    backend: str
    index: int
    name: str

    @property
    def loop_limit(self) -> int:
        return MESA_LOOP_LIMIT if "llvmpipe" in self.name else 2**63 - 1


def _query(backend: str) -> tuple[Any, list[dict[str, Any]]]:
    runtime, driver = extras.require("iree.runtime"), DRIVERS[backend]
    try:
        handle = runtime.get_driver(driver.name)
        found = handle.query_available_devices()
    except (RuntimeError, ValueError, IndexError) as error:
        raise UnavailableError(f"The {backend} driver cannot be loaded. {driver.needs}") from error
    if not found:
        raise UnavailableError(f"There is no {backend} device. {driver.needs}")
    return handle, found


def find_devices(backend: str) -> list[Device]:
    """The back end's devices. Where there are none, `UnavailableError` says what is missing."""
    return [Device(backend, index, info["name"]) for index, info in enumerate(_query(backend)[1])]


def chosen_index() -> int:
    text = os.environ.get(DEVICE_VARIABLE) or "0"
    if not text.isdecimal():
        raise UsageError(f"{DEVICE_VARIABLE} is {text!r}, but must be an index from `quantir devices`.")
    return int(text)


def open_device(backend: str, index: int) -> Any:
    """An IREE device, which every model of this process shares."""
    with _opening:
        owner, device = _open(backend, index)
    check_same_process(owner)
    return device


def check_same_process(owner: int) -> None:
    if owner != os.getpid():
        raise UnavailableError(
            "A GPU that was opened before a fork cannot be used after it. Start workers with `spawn`."
        )


@functools.cache
def _open(backend: str, index: int) -> tuple[int, Any]:
    handle, found = _query(backend)
    if index >= len(found):
        raise UnavailableError(f"There is no {backend} device {index}; `quantir devices` lists {len(found)}.")
    try:
        return os.getpid(), handle.create_device(found[index])
    except (RuntimeError, ValueError) as error:
        raise UnavailableError(
            f"The {backend} device {found[index]['name']} cannot be opened: {error}"
        ) from error
