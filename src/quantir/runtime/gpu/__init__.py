"""Running a program on a GPU through IREE's runtime, which is imported only once a device is asked for."""

from quantir.runtime.gpu.devices import DRIVERS, Device, find_devices
from quantir.runtime.gpu.executable import GpuExecutable

__all__ = ["DRIVERS", "Device", "GpuExecutable", "find_devices"]
